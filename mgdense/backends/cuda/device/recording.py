"""Records the allocations and CUDA calls of one step, with the source of every address in them.

A slot is the number of an input or, after the inputs, of an allocation. A step can be replayed only
if all its addresses lie in slots, and it has used its stream only through the recorded calls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from mgdense.backends.base import Block
from mgdense.backends.cuda.jit.parameters import Fields, Pointer, Scalar


class StreamHandle(int):
    """Marks the stream among a call's arguments, so that a graph's capture can replace it."""


class Allocate(NamedTuple):
    slot: int


class Free(NamedTuple):
    slot: int


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]
    target: Any
    """What holds the addresses: a list of the arguments, or the words of a kernel's struct."""
    patches: list[tuple[int, int, int]]
    """Each has an index into the target, a slot, and an offset from the slot's address."""


Action = Allocate | Free | Call


class _Watched:
    """Owns an allocation, and records the moment when its last array is dropped."""

    def __init__(self, owner: Any, slot: int, actions: list[Action]) -> None:
        self.ptr, self._owner, self._slot, self._actions = owner.ptr, owner, slot, actions

    def __del__(self) -> None:
        self._actions.append(Free(self._slot))


class Recorder:
    def __init__(self, inputs: Sequence[Block | Scalar]) -> None:
        """The caller keeps the inputs alive while it records."""
        self.actions: list[Action] = []
        self.sizes: dict[int, int] = {}
        """The bytes of each allocation, by its slot."""
        self.n_slots = len(inputs)
        self._inputs = {id(x): slot for slot, x in enumerate(inputs)}
        self.is_replayable = len(self._inputs) == len(inputs)
        # By the start of an allocation: its slot and address, or None if several inputs share it.
        self._memory: dict[int, tuple[int, int] | None] = {}
        for slot, x in enumerate(inputs):
            if not isinstance(x, Scalar):
                start = x.data.mem.ptr
                self._memory[start] = None if start in self._memory else (slot, x.data.ptr)

    def allocated(self, owner: Any, nbytes: int) -> _Watched:
        slot, self.n_slots = self.n_slots, self.n_slots + 1
        self.actions.append(Allocate(slot))
        self.sizes[slot] = nbytes
        self._memory[owner.ptr] = (slot, owner.ptr) if nbytes else None
        return _Watched(owner, slot, self.actions)

    def called(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        target: Any,
        variables: Iterable[tuple[int, Any]],
    ) -> None:
        patches = [(index, *self.locate(x)) for index, x in variables]
        self.actions.append(Call(function, arguments, target, patches))

    def locate(self, variable: Any) -> tuple[int, int]:
        """The slot and offset of an array, `Pointer` or `Scalar`. If none, there is no replay."""
        array, offset = variable if type(variable) is Pointer else (variable, 0)
        if id(array) in self._inputs:
            return self._inputs[id(array)], offset
        if isinstance(array, Scalar) or not (found := self._memory.get(array.data.mem.ptr)):
            self.is_replayable = False
            return 0, 0
        return found[0], array.data.ptr + offset - found[1]


class NeedsGpu(Exception):
    """Ends a step's dry run."""


class DryRun:
    """In place of a recorder, it keeps a step from the GPU, and notes only its kernels."""

    ptr = 1 << 12
    """It stands for the owner of every allocation, and this is aligned as a real address is."""

    def __init__(self) -> None:
        self.kernels: dict[Any, Fields] = {}


active: ContextVar[Recorder | DryRun | None] = ContextVar("recorder", default=None)


def forbid_replay() -> None:
    if isinstance(recorder := active.get(), DryRun):
        raise NeedsGpu
    if recorder:
        recorder.is_replayable = False


def call(function: Callable[..., Any], *arguments: Any) -> None:
    """Makes a call that only enqueues work. Every address among the arguments is a `Pointer`."""
    plain = [x.address if type(x) is Pointer else x for x in arguments]
    if isinstance(recorder := active.get(), DryRun):
        return
    if recorder:
        pointers = [(index, x) for index, x in enumerate(arguments) if type(x) is Pointer]
        recorder.called(function, plain, plain, pointers)
    function(*plain)
