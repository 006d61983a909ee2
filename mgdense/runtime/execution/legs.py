"""Runs a leg that exchanges values with others: each step as soon as what it needs is here.

The plan's tokens bound what is in flight, exactly as they do among tasks.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from mgdense.backends.base import Backend, Block
from mgdense.plan.programs.stages import Leg
from mgdense.plan.steps import Value
from mgdense.runtime.execution.executor import aligned, checked_inputs, run_step
from mgdense.runtime.worker.exchange import Desk

_URGENT, _AWAITED_ELSEWHERE, _OWN = range(3)


def run_leg(
    leg: Leg, given: Sequence[Block], backend: Backend, cpu: Backend, desk: Desk
) -> list[Any]:
    return _Flow(leg, checked_inputs(leg.job, leg.given, given), desk).run(backend, cpu)


class _Flow:
    def __init__(self, leg: Leg, values: dict[Value, Any], desk: Desk) -> None:
        self._leg, self._steps, self._values, self._desk = leg, leg.job.steps, values, desk
        self._waiters: dict[Value, list[int]] = defaultdict(list)
        self._missing = [0] * len(self._steps)
        self._ready: list[tuple[int, tuple[bool, int], int]] = []
        self._uses = Counter([*leg.job.outputs, *(x for step in self._steps for x in step.inputs)])
        for number, step in enumerate(self._steps):
            for value in set(step.awaited).difference(values):
                self._waiters[value].append(number)
                self._missing[number] += 1
            if not self._missing[number]:
                self._enqueue(number)

    def run(self, backend: Backend, cpu: Backend) -> list[Any]:
        steps, left = self._steps, len(self._steps)
        while left:
            for value, block in self._desk.arrivals(wait=not self._ready):
                self._have({value: aligned(block)})
            if not self._ready:
                continue
            kind, _, number = heapq.heappop(self._ready)
            batch = [steps[number]]
            while kind == _URGENT and self._ready and self._ready[0][0] == _URGENT:
                batch.append(steps[heapq.heappop(self._ready)[2]])
            if kind == _AWAITED_ELSEWHERE:
                self._desk.await_room()
            self._desk.steps_begun += len(batch)
            # Dask's comms know nothing of our stream, so it is waited for before anything is
            # offered, and before anything that they allocated is freed.
            with cpu.active(), backend.active():
                made = {step.output: run_step(step, self._values, backend, cpu) for step in batch}
            for value in (x for step in batch for x in step.inputs):
                self._uses[value] -= 1
                if not self._uses[value]:
                    del self._values[value]
            self._have(made)
            left -= len(batch)
            made = block = None  # type: ignore[assignment]
        return [self._values[value] for value in self._leg.job.outputs]

    def _have(self, blocks: dict[Value, Any]) -> None:
        readers = self._leg.readers
        if offered := [(*readers[x], block) for x, block in blocks.items() if x in readers]:
            self._desk.offer(offered)
        for value, block in blocks.items():
            if self._uses[value]:
                self._values[value] = block
            for number in self._waiters.pop(value, ()):
                self._missing[number] -= 1
                if not self._missing[number]:
                    self._enqueue(number)

    def _enqueue(self, number: int) -> None:
        step, kind, turn = self._steps[number], _OWN, (False, 0)
        if step.urgent:
            kind = _URGENT
        elif step.output in self._leg.readers:
            # In a ring from this worker on, so that no reader is served last by all.
            reader = self._leg.readers[step.output][1][0].worker
            kind, turn = _AWAITED_ELSEWHERE, (reader < self._leg.stop.worker, reader)
        heapq.heappush(self._ready, (kind, turn, number))
