"""Repeats a recorded step in fixed buffers, as a CUDA graph.

The state has two buffers, which the steps read and write in turn. So the host can start a step
before it knows whether the last one ended the loop: if it did, that step's state is still whole.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import cupy
import numpy as np

from mgdense.backends.base import Block, Repeated, is_contiguous
from mgdense.backends.cuda.binding import on_device
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.device.recording import Allocate, Call, StreamHandle
from mgdense.backends.cuda.jit.parameters import Pointer
from mgdense.backends.cuda.replay import POOL_ALIGNMENT, Replay, ReplayedStep

_MOST_UNRECORDED = 3
"""A step is recorded at its second run, or at its third if the first state has other strides."""
_STEPS_BEFORE_GRAPH = 16
"""Making a graph costs the host about as much as launching this many steps."""
_STEPS_IN_GRAPH = 4
"""The GPU idles briefly between two graphs, so a loop with no flag to read has longer ones."""
_APART = (POOL_ALIGNMENT,)  # the two flags
_SHORT_SECONDS = 1e-3
"""Shorter work is queued further ahead, since the GPU would spend much of its time waiting."""


def owning(gpu: Gpu, results: Sequence[Block], inputs: Sequence[Any]) -> tuple[Block, ...]:
    """The results, each at the start of an allocation of its own, which a buffer can replace."""
    taken, owned = {x.data.mem.ptr for x in inputs if isinstance(x, cupy.ndarray)}, []
    for result in results:
        if result.data.mem.ptr in taken or result.data.ptr != result.data.mem.ptr:
            order: Any = "C" if is_contiguous(result, "C") else "F"
            source, result = result, gpu.empty(result.shape, result.dtype, order)
            with nullcontext() if is_contiguous(source, order) else gpu.current():
                gpu.copy_block(Pointer(result), cupy.asarray(source, order=order))
        taken.add(result.data.mem.ptr)
        owned.append(result)
    return tuple(owned)


def repeat(
    gpu: Gpu,
    step: ReplayedStep,
    state: Sequence[Block],
    constants: Sequence[Any],
    steps: int,
    tick: Callable[[int], bool],
) -> Repeated:
    """`step` gives the next state, and perhaps a flag that ends the loop.

    It stops early if the step cannot be replayed, or if there is no room for the buffers.
    """
    constants, count, n_state = on_device(gpu, constants), 0, len(state)
    while not (replay := step.recorded([*state, *constants])) or not _is_steady(replay, state):
        if count == min(steps, _MOST_UNRECORDED):
            return Repeated(state, count)
        results = step([*state, *constants])
        state, count = results[:n_state], count + 1
        if results[n_state:] and gpu.on_host(results[-1]):
            return Repeated(state, count, is_done=True)
        if not tick(count):
            return Repeated(state, count, is_late=True)
    try:
        fixed = _FixedLoop(gpu, replay, state, constants, owns_state=count > 0)
    except MemoryError:
        return Repeated(state, count)
    try:
        return fixed.run(count, steps, tick)
    finally:
        gpu.wait()  # before its flags are freed


def _is_steady(replay: Replay, state: Sequence[Block]) -> bool:
    pairs = zip(replay.results, state, strict=False)
    fits = all(replay.sizes[flag.slot] <= POOL_ALIGNMENT for flag in replay.results[len(state) :])
    return fits and all(result.strides == block.strides for result, block in pairs)


class _FixedLoop:
    def __init__(
        self,
        gpu: Gpu,
        replay: Replay,
        state: Sequence[Block],
        constants: Sequence[Any],
        owns_state: bool,
    ) -> None:
        self._gpu, self._replay, self._first, self._constants = gpu, replay, state, constants
        self._calls = [action for action in replay.actions if type(action) is Call]
        self._results, flags = replay.results[: len(state)], replay.results[len(state) :]
        offsets, nbytes = _scratch_offsets(replay)
        self._scratch = gpu.on_card(nbytes or 1)
        self._buffers = [state if owns_state else self._new_state(), self._new_state()]
        """Step `n`, counting from 1, writes buffer `n % 2`."""
        self._flags = cupy.cuda.alloc_pinned_memory(2 * POOL_ALIGNMENT) if flags else None
        self._addresses = [0] * replay.n_slots
        for slot, x in enumerate(constants, len(state)):
            is_array = isinstance(x, cupy.ndarray)
            self._addresses[slot] = (
                x.data.ptr if is_array else int.from_bytes(x.tobytes(), "little")
            )
        for slot, offset in offsets.items():
            self._addresses[slot] = self._scratch.ptr + offset
        self._graphs: dict[int, Any] = {}
        """By the buffer that their first step writes."""

    def _new_state(self) -> list[Block]:
        sizes = self._replay.sizes
        return [
            cupy.ndarray(x.shape, x.dtype, self._gpu.on_card(sizes[x.slot]), x.strides)
            for x in self._results
        ]

    def run(self, before: int, most: int, tick: Callable[[int], bool]) -> Repeated:
        """Takes the steps that follow the first `before`, up to `most` in all."""
        stream, steps = self._gpu.stream, most - before
        flags = None if self._flags is None else np.ndarray(2, bool, self._flags, 0, _APART)
        queued: deque[tuple[Any, int]] = deque()
        launched, count, batch, depth, clock = 0, 0, 1, 1, time.perf_counter()
        is_done = is_late = False
        while not is_done and (queued or launched < steps):
            while len(queued) < depth and launched < steps:
                last = min(launched + batch, steps)
                while launched < last:
                    launched += self._launch(launched + 1, last - launched, steps, stream)
                queued.append((stream.record(cupy.cuda.Event(disable_timing=True)), launched))
            event, count = queued.popleft()
            event.synchronize()
            is_done = flags is not None and bool(flags[count % 2])
            if not tick(before + count):
                steps, is_late = launched, True
            started, clock = clock, time.perf_counter()
            is_short = clock - started < _SHORT_SECONDS
            depth = 2 if is_short or flags is None else 1
            batch *= 2 if is_short and flags is None else 1
        state = self._buffers[count % 2] if count else self._first
        return Repeated(state, before + count, is_done, is_late)

    def _launch(self, number: int, most: int, steps: int, stream: Any) -> int:
        """Starts step `number`, and perhaps more. Returns how many, of at `most` so many."""
        length = _STEPS_IN_GRAPH if self._flags is None else 1
        if number == _STEPS_BEFORE_GRAPH < steps - number:
            with suppress(cupy.cuda.runtime.CUDARuntimeError):  # the launches serve as well
                firsts = range(number, number + 1 + length % 2)
                self._graphs = {n % 2: self._captured(range(n, n + length)) for n in firsts}
        if most >= length and number % 2 in self._graphs:
            self._graphs[number % 2].launch(stream)
            return length
        with self._replay.lock:
            self._call(number, None)
        return 1

    def _call(self, number: int, other_stream: int | None) -> None:
        addresses, parity = self._addresses, number % 2
        for slot, block in enumerate(self._first if number == 1 else self._buffers[1 - parity]):
            addresses[slot] = block.data.ptr
        for result, block in zip(self._results, self._buffers[parity], strict=True):
            addresses[result.slot] = block.data.ptr
        if self._flags is not None:
            addresses[self._replay.results[-1].slot] = self._flags.ptr + parity * POOL_ALIGNMENT
        for function, arguments, target, patches in self._calls:
            for index, slot, offset in patches:
                target[index] = addresses[slot] + offset
            if other_stream is not None:
                arguments = [other_stream if type(x) is StreamHandle else x for x in arguments]
            function(*arguments)

    def _captured(self, numbers: range) -> Any:
        """A stream of its own keeps the work of other threads out of the graph."""
        stream, cublas = cupy.cuda.Stream(non_blocking=True), vars(self._gpu).get("cublas")
        with self._replay.lock, cublas.on_stream(stream.ptr) if cublas else nullcontext():
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
            try:
                for number in numbers:
                    self._call(number, stream.ptr)
            finally:
                graph = stream.end_capture()
        return graph


def _scratch_offsets(replay: Replay) -> tuple[dict[int, int], int]:
    """Places the allocations that are no results in one buffer. Returns its size too."""
    results, offsets, end = {x.slot for x in replay.results}, dict[int, int](), 0
    gaps: list[tuple[int, int]] = []  # sizes and offsets
    held: dict[int, tuple[int, int]] = {}
    for action in replay.actions:
        if isinstance(action, Call) or action.slot in results:
            continue
        if type(action) is not Allocate:
            gaps.append(held.pop(action.slot))
            continue
        nbytes = replay.sizes[action.slot] + -replay.sizes[action.slot] % POOL_ALIGNMENT
        if place := min((gap for gap in gaps if gap[0] >= nbytes), default=None):
            gaps.remove(place)
        else:
            place, end = (nbytes, end), end + nbytes
        held[action.slot], offsets[action.slot] = place, place[1]
    return offsets, end
