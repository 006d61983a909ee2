"""Keeps a GPU fed through a job whose blocks do not all lie on it.

The next step's blocks cross the link, from host memory or a file, while this step runs. Once the
GPU has run full, the blocks that the job has made go to the host until there is room for that.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from mgdense.expr.work import Load
from mgdense.plan.programs.jobs import Job
from mgdense.plan.steps import Step, Value

if TYPE_CHECKING:
    from mgdense.backends.cuda.transfers.spill import Arrival, Residence


class Feed:
    def __init__(self, job: Job, values: dict[Value, Any], gpu: Residence) -> None:
        self._job, self._values, self._gpu = job, values, gpu
        self._copies: dict[Value, Arrival] = {}
        self._loads: dict[int, Arrival] = {}
        self._overflows = gpu.overflows
        self._unreviewed = 0
        """The first step whose result has not been considered for the host."""
        self._movable: list[Value] = []
        self._next_scan = 0
        self._refused = math.inf

    def made(self, number: int, run: Callable[[Step, Mapping[Value, Any]], Any]) -> Any:
        """A step's result, for which `run` is given the values to read."""
        job, gpu, step = self._job, self._gpu, self._job.steps[number]
        if gpu.overflows > self._overflows:
            self.relieve(number)
        if gpu.uses_host or self._copies:
            return self._reading_ahead(number, lambda: run(step, self._brought(number)))
        if number in job.next_loads or self._loads:
            return self._reading_ahead(number, lambda: run(step, self._values))
        return run(step, self._values)

    def close(self) -> None:
        """Memory that is being filled must not be freed."""
        for arrival in (*self._copies.values(), *self._loads.values()):
            with suppress(Exception):  # the job has failed already, or has no use for it
                arrival()
        self._copies.clear()
        self._loads.clear()

    def relieve(self, number: int) -> None:
        """Moves results of the steps before this one to the host, newest first, if it ran full."""
        job, gpu, values = self._job, self._gpu, self._values
        if gpu.overflows == self._overflows:
            return
        made = (step.output for step in job.steps[self._unreviewed : number])
        self._movable += [value for value in made if value in job.lasting]
        self._unreviewed = number
        excess = gpu.excess() - self._bytes_ahead()
        while excess > 0 and self._movable:
            if gpu.is_worth_moving(block := values.get(value := self._movable.pop())):
                gpu.wait()
                try:
                    values[value] = moved = gpu.to_host(block)
                except MemoryError:  # the room for work may still hold the rest
                    return
                excess, self._refused = excess - moved.nbytes, math.inf

    def _reading_ahead(self, number: int, run: Callable[[], Any]) -> Any:
        """A source that cannot seek is read one block at a time."""
        if (due := self._job.next_loads.get(number)) is None:
            return self._loads.pop(number)() if number in self._loads else run()
        spec = cast(Load, self._job.steps[due].work)
        if number in self._loads and spec.source.seekable:
            self._start_loading(number, due, spec)
        made = self._loads.pop(number)() if number in self._loads else run()
        if due not in self._loads:
            self._start_loading(number, due, spec)
        return made

    def _start_loading(self, number: int, due: int, spec: Load) -> None:
        start = partial(self._gpu.load_ahead, spec)
        if arrival := self._tried(start, self._job.steps[due].output, number + 1, due):
            self._loads[due] = arrival

    def _tried(
        self, start: Callable[[int], Arrival | None], value: Value, first: int, stop: int
    ) -> Arrival | None:
        """With room for the results of these steps. RMM logs each refusal, so none is repeated."""
        spare = max((step.output.nbytes for step in self._job.steps[first:stop]), default=0)
        if (wanted := self._bytes_ahead() + value.nbytes + spare) >= self._refused:
            return None
        if (arrival := start(spare)) is None:
            self._refused = wanted
        return arrival

    def _bytes_ahead(self) -> int:
        ahead = [*self._copies, *(self._job.steps[n].output for n in self._loads)]
        return sum(value.nbytes for value in ahead)

    def _brought(self, number: int) -> Mapping[Value, Any]:
        """The values, with copies on the GPU for the step's blocks where there is room."""
        steps, now = self._job.steps, self._in_host(number)
        self._next_scan = max(self._next_scan, number + 1)
        while self._next_scan < len(steps) and not {*self._in_host(self._next_scan)} - {*now}:
            self._next_scan += 1
        # Those of the steps in between are kept, or a block would cross once for each of them.
        between = range(number + 1, min(self._next_scan + 1, len(steps)))
        scans, later = self._job.scans, self._in_host(self._next_scan)
        for value in [*self._copies]:
            if value not in now + later and not any(value in scans.get(n, ()) for n in between):
                self._copies.pop(value)()
        for value in (*now, *later):
            if value not in self._copies:
                start = partial(self._gpu.copy_ahead, self._values[value])
                last = number if value in now else self._next_scan
                if arrival := self._tried(start, value, number, last + 1):
                    self._copies[value] = arrival
        return ChainMap({x: self._copies[x]() for x in now if x in self._copies}, self._values)

    def _in_host(self, number: int) -> list[Value]:
        scans = self._job.scans.get(number, ())
        return [value for value in scans if self._gpu.in_host(self._values.get(value))]
