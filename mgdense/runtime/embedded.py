"""Runs plans in this process, with no cluster."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from mgdense.backends.base import Backend, Block, Device, WorkerInfo
from mgdense.backends.detect import importing_main
from mgdense.backends.factory import make_backend
from mgdense.plan.lower.pacing import panel_bytes
from mgdense.plan.routes import one_job
from mgdense.plan.steps import Plan, Value
from mgdense.runtime.base import Item, Runtime
from mgdense.runtime.jobs import run_each, run_job


class Held:
    """A block that the runtime can take back when it closes."""

    def __init__(self, block: Block) -> None:
        self.block = block


class Embedded(Runtime):
    def __init__(self, device: Device, threads: int | None, stream: Any) -> None:
        super().__init__(device, threads, n_workers=1)
        self._stream = stream
        self._held: weakref.WeakSet[Held] = weakref.WeakSet()
        if not importing_main():
            self.backend.info()  # now, so that the GPU is the current one, and a failure is prompt

    @cached_property
    def backend(self) -> Backend:
        backend = make_backend(self.device, self.cpu.threads, stream=self._stream)
        if self.device == "cuda":
            self.panel_bytes = panel_bytes(backend.info().memory)
        return backend

    def hold(self, block: Block) -> Held:
        held = Held(block)
        self._held.add(held)
        return held

    def run(self, plan: Plan, values: dict[Value, Any]) -> None:
        job = plan.derived(one_job)
        inputs = [values[x] if x.on_host else values[x].block for x in job.inputs]
        for output, result in zip(
            job.outputs, run_job(job, inputs, self.backend, self.cpu), strict=True
        ):
            values[output] = result if output.on_host else self.hold(result)

    def map(self, function: Callable[[Any], Item], items: Sequence[Any]) -> list[Item]:
        return run_each(self.cpu.threads, function, items)

    def route(self, plan: Plan) -> str:
        return "embedded"

    def holds(self, handle: Any) -> bool:
        return True

    def lost(self, handle: Any) -> bool:
        return False

    def spread(self) -> None:
        """There is one worker."""

    def misplaced(self, handles: Sequence[Any]) -> list[int]:
        return []

    def room(self, needed: int) -> int:
        return self.backend.room(needed)

    def cut_lineage(self, handles: Sequence[Any]) -> None:
        """No lineage is kept here."""

    def default_parts(self, nbytes: int) -> int:
        return 1

    def workers(self) -> tuple[WorkerInfo, ...]:
        return (self.backend.info(),)

    def close(self) -> None:
        self.closed = True
        for held in self._held:
            held.block = None
        if "backend" in vars(self):
            self.backend.close()
        self.backend = self.cpu  # the pool goes with the last reference to it
