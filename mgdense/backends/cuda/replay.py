"""Repeats a step from a recording, which skips all choices of kernels, grids and arguments.

Those choices depend on the work, and on the inputs' signature: their shapes, strides, types,
alignment and memory space. The second run with a signature is recorded, and later runs replay it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from mgdense.backends.base import Block
from mgdense.backends.cuda.binding import on_device
from mgdense.backends.cuda.device import recording
from mgdense.backends.cuda.device.gpu import MAPPED_BYTES, SCRATCH_BYTES, Gpu
from mgdense.backends.cuda.device.recording import Allocate, Call, Recorder
from mgdense.backends.cuda.jit.parameters import Scalar
from mgdense.expr.dtypes import DType
from mgdense.layout import Shape

_ALIGNMENT = 16  # bytes: the widest load, and so the most that a kernel's choice depends on
POOL_ALIGNMENT = 256  # bytes, which cuBLAS's bits may depend on
_MOST_SIGNATURES = 32


class _Result(NamedTuple):
    slot: int
    offset: int
    shape: Shape
    dtype: DType
    strides: Shape


class ReplayedStep:
    """A function of a step's inputs. With `fetch`, it gives the result in NumPy."""

    def __init__(self, gpu: Gpu, run: Callable[[Sequence[Block]], Any], fetch: bool) -> None:
        self._gpu, self._run, self._fetch = gpu, run, fetch
        self._seen: set[tuple[Any, ...]] = set()
        self._replays: dict[tuple[Any, ...], Replay | None] = {}

    def _signature(self, inputs: Sequence[Block]) -> tuple[Any, ...]:
        pinned, parts = self._gpu.host.leases, []
        for x in inputs:
            memory = None
            if isinstance(x, cupy.ndarray):
                memory = x.data.ptr % _ALIGNMENT, x.data.mem.ptr in pinned
            parts.append((x.shape, x.strides, x.dtype, memory))
        return tuple(parts)

    def recorded(self, inputs: Sequence[Block]) -> Replay | None:
        return self._replays.get(self._signature(inputs))

    def __call__(self, inputs: Sequence[Block]) -> Any:
        replay = self._replays.get(signature := self._signature(inputs))
        # A replay writes addresses into its recorded arguments, so it serves one thread at a time.
        if replay and not replay.lock.locked():
            with replay.lock:
                return replay.run(inputs)
        if signature in self._seen and signature not in self._replays:
            result = self._record(signature, inputs)
        else:
            if len(self._seen) > _MOST_SIGNATURES:
                self._seen, self._replays = set(), {}
            self._seen.add(signature)
            result = self._run(inputs)
        return self._gpu.on_host(result) if self._fetch else result

    def _record(self, signature: tuple[Any, ...], inputs: Sequence[Block]) -> Any:
        """The handler gets no NumPy array, so it cannot depend on a value unnoticed."""
        blocks = [
            Scalar(x) if isinstance(x, np.ndarray) else x for x in on_device(self._gpu, inputs)
        ]
        token = recording.active.set(recorder := Recorder(blocks))
        try:
            result = self._run(blocks)
        finally:
            recording.active.reset(token)
        arrays = result if type(result) is tuple else (result,)
        replay = None
        if all(isinstance(x, cupy.ndarray) and x.size for x in arrays):
            results = [_Result(*recorder.locate(x), x.shape, x.dtype, x.strides) for x in arrays]
            if recorder.is_replayable and not any(type(x) is Scalar and x.was_read for x in blocks):
                replay = Replay(self._gpu, recorder, results, type(result) is tuple, self._fetch)
        self._replays[signature] = replay
        return result


class Replay:
    """One recording. It holds no array and no device memory."""

    def __init__(
        self, gpu: Gpu, recorder: Recorder, results: list[_Result], is_tuple: bool, fetch: bool
    ) -> None:
        self._gpu, self.results, self._is_tuple, self._fetch = gpu, results, is_tuple, fetch
        self.actions, self.sizes = list(recorder.actions), recorder.sizes
        self.n_slots = recorder.n_slots
        self._addresses = [0] * recorder.n_slots
        self._mapped: list[Any] = []
        self.lock = threading.Lock()
        if fetch:
            self._use_fixed_memory()

    def _use_fixed_memory(self) -> None:
        """Has kernels write small results straight to the host, if no other call uses those.

        The replay then waits while it holds the GPU's lock, so its scratch can be fixed too.
        """
        gpu, slots = self._gpu, {result.slot for result in self.results}
        calls = [x for x in self.actions if type(x) is Call]
        users = [call for call in calls for _, slot, _ in call.patches if slot in slots]
        used = {slot for call in users for _, slot, _ in call.patches} & slots
        fixed = self._place(slots & self.sizes.keys(), gpu.mapped.ptr, MAPPED_BYTES)
        by_kernels = all(call.target is not call.arguments for call in users)
        if not (by_kernels and len(users) == len(used) == len(fixed) == len(slots)):
            return
        for slot, offset, shape, dtype, strides in self.results:
            start = fixed[slot] - gpu.mapped.ptr + offset
            self._mapped.append(np.ndarray(shape, dtype, gpu.mapped, start, strides))
        fixed |= self._place(self.sizes.keys() - slots, gpu.scratch.ptr, SCRATCH_BYTES)
        for slot, address in fixed.items():
            self._addresses[slot] = address
        self.actions = [x for x in self.actions if isinstance(x, Call) or x.slot not in fixed]
        self.lock = gpu.fixed_memory_lock

    def _place(self, slots: set[int], start: int, room: int) -> dict[int, int]:
        """Addresses for those of the allocations that fit one after another."""
        addresses, end = {}, 0
        for slot in sorted(slots):
            if end + (nbytes := self.sizes[slot]) <= room:
                addresses[slot], end = start + end, end + nbytes + -nbytes % POOL_ALIGNMENT
        return addresses

    def run(self, inputs: Sequence[Block]) -> Any:
        gpu, addresses = self._gpu, self._addresses
        owners: dict[int, Any] = {}
        for slot, x in enumerate(inputs):
            if not isinstance(x, cupy.ndarray):
                if x.size == 1:  # its bits fill a word of the arguments, as an address does
                    addresses[slot] = int.from_bytes(x.tobytes(), "little")
                    continue
                x = gpu.upload(x, "C")
            owners[slot], addresses[slot] = x, x.data.ptr
        for action in self.actions:
            if isinstance(action, Call):
                function, arguments, target, patches = action
                for index, slot, offset in patches:
                    target[index] = addresses[slot] + offset
                function(*arguments)
            elif type(action) is Allocate:
                owners[action.slot] = gpu.allocate(self.sizes[action.slot])
                addresses[action.slot] = owners[action.slot].ptr
            else:
                del owners[action.slot]
        if self._mapped:
            gpu.wait()
            arrays = [*map(np.array, self._mapped)]
        else:
            arrays = [self._array(result, owners[result.slot]) for result in self.results]
            if self._fetch:
                arrays = [gpu.on_host(x) for x in arrays]
        return tuple(arrays) if self._is_tuple else arrays[0]

    def _array(self, result: _Result, owner: Any) -> Block:
        slot, offset, shape, dtype, strides = result
        if slot in self.sizes:
            pointer = self._gpu.pointer_to(owner, self.sizes[slot])
        elif (0, owner.shape, owner.strides) == (offset, shape, strides):
            return owner
        else:
            pointer = owner.data
        return cupy.ndarray(shape, dtype, pointer + offset if offset else pointer, strides)
