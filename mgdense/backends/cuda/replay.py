"""Repeats a step from a recording, which skips all choices of kernels, grids and arguments.

Those choices depend on the work, and on the inputs' signature: their shapes, strides, types,
alignment and memory space. The second run with a signature is recorded, and later runs replay it.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from mgdense.backends.base import Block
from mgdense.backends.cuda.binding import on_device
from mgdense.backends.cuda.device import recording
from mgdense.backends.cuda.device.gpu import MAPPED_BYTES, Gpu
from mgdense.backends.cuda.device.recording import Allocate, Call, Free, Recorder
from mgdense.backends.cuda.jit.parameters import Pointer, Scalar
from mgdense.expr.dtypes import DType
from mgdense.layout import Shape

_ALIGNMENT = 16  # bytes: the widest load, and so the most that a kernel's choice depends on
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

    def __call__(self, inputs: Sequence[Block]) -> Any:
        pinned, parts = self._gpu.host.leases, []
        for x in inputs:
            memory = None
            if isinstance(x, cupy.ndarray):
                memory = x.data.ptr % _ALIGNMENT, x.data.mem.ptr in pinned
            parts.append((x.shape, x.strides, x.dtype, memory))
        replay = self._replays.get(signature := tuple(parts))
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
            results = [
                _Result(*recorder.locate(Pointer(x)), x.shape, x.dtype, x.strides) for x in arrays
            ]
            if recorder.is_replayable and not any(type(x) is Scalar and x.was_read for x in blocks):
                replay = Replay(self._gpu, recorder, results, type(result) is tuple, self._fetch)
        self._replays[signature] = replay
        return result


class Replay:
    """One recording. It holds no array and no device memory."""

    def __init__(
        self, gpu: Gpu, recorder: Recorder, results: list[_Result], is_tuple: bool, fetch: bool
    ) -> None:
        self._gpu, self._results, self._is_tuple, self._fetch = gpu, results, is_tuple, fetch
        self._actions = list(recorder.actions)
        self._sizes = {x.slot: x.nbytes for x in self._actions if type(x) is Allocate}
        self._addresses = [0] * recorder.n_slots
        self._mapped: list[Any] = []
        self.lock = threading.Lock()
        if fetch:
            self._map_results()

    def _map_results(self) -> None:
        """If kernels only write the results, and these are small, they go straight to the host."""
        calls = [x for x in self._actions if type(x) is Call]
        uses = Counter(slot for call in calls for _, slot, _ in call.patches)
        launches = (call for call in calls if type(call.target) is memoryview)
        in_kernels = {slot for call in launches for _, slot, _ in call.patches}
        starts, end = {}, 0
        for slot in {result.slot for result in self._results}:
            if slot not in self._sizes or uses[slot] != 1 or slot not in in_kernels:
                return
            starts[slot], end = end, end + self._sizes[slot] + -self._sizes[slot] % _ALIGNMENT
        if end > MAPPED_BYTES:
            return
        memory, self.lock = self._gpu.mapped, self._gpu.mapped_lock
        self._actions = [x for x in self._actions if isinstance(x, Call) or x.slot not in starts]
        for slot, offset, shape, dtype, strides in self._results:
            self._addresses[slot] = memory.ptr + starts[slot]
            self._mapped.append(np.ndarray(shape, dtype, memory, starts[slot] + offset, strides))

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
        for action in self._actions:
            if type(action) is Call:
                function, arguments, target, patches = action
                for index, slot, offset in patches:
                    target[index] = addresses[slot] + offset
                function(*arguments)
            elif type(action) is Allocate:
                owners[action.slot] = gpu.allocate(action.nbytes)
                addresses[action.slot] = owners[action.slot].ptr
            elif type(action) is Free:
                del owners[action.slot]
        if self._mapped:
            gpu.wait()
            arrays = [x.copy("K") for x in self._mapped]
        else:
            arrays = [self._array(result, owners[result.slot]) for result in self._results]
            if self._fetch:
                arrays = [gpu.on_host(x) for x in arrays]
        return tuple(arrays) if self._is_tuple else arrays[0]

    def _array(self, result: _Result, owner: Any) -> Block:
        slot, offset, shape, dtype, strides = result
        if slot in self._sizes:
            pointer = self._gpu.pointer_to(owner, self._sizes[slot])
        elif (0, owner.shape, owner.strides) == (offset, shape, strides):
            return owner
        else:
            pointer = owner.data
        return cupy.ndarray(shape, dtype, pointer + offset if offset else pointer, strides)
