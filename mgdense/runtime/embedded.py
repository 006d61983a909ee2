"""Runs plans in this process, with no cluster."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import psutil

from mgdense.backends.base import Backend, Block, Device, WorkerInfo
from mgdense.backends.detect import importing_main
from mgdense.backends.factory import make_backend
from mgdense.plan.lower.pacing import panel_bytes
from mgdense.plan.routes import one_job
from mgdense.plan.steps import Plan, Value
from mgdense.progress import tracked
from mgdense.runtime.base import MOST_BLOCK_BYTES, Item, Runtime
from mgdense.runtime.jobs import run_each, run_job

_HELD_SHARE = 0.8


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
            _ = self.worker_memory  # now, so that the GPU is the current one, and errors are prompt

    @cached_property
    def backend(self) -> Backend:
        backend = make_backend(self.device, self.cpu.threads, stream=self._stream)
        if self.device == "cuda":
            self.panel_bytes = panel_bytes(backend.info().memory)
        return backend

    @cached_property
    def worker_memory(self) -> int:  # type: ignore[override]
        return self.backend.info().memory

    def hold(self, block: Block) -> Held:
        held = Held(block)
        self._held.add(held)
        return held

    def run(self, plan: Plan, values: dict[Value, Any]) -> None:
        job = plan.derived(one_job)
        inputs = [values[x] if x.on_host else values[x].block for x in job.inputs]
        if self.progress:
            begun = list[None]()
            with tracked((x.label for x in job.steps), lambda: len(job.steps) - len(begun[1:])):
                results = run_job(job, inputs, self.backend, self.cpu, lambda: begun.append(None))
        else:
            results = run_job(job, inputs, self.backend, self.cpu)
        for output, result in zip(job.outputs, results, strict=True):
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

    def can_hold(self, nbytes: int) -> bool:
        needed, limit = int(nbytes / _HELD_SHARE), self._heed_container(nbytes)
        if limit < sys.maxsize:
            limit -= psutil.Process().memory_info().rss
        return needed <= min(self.worker_memory, self.room(needed), limit)

    def _heed_container(self, nbytes: int) -> int:
        """Its limit, which psutil does not see. Only a large array is worth the import."""
        if self.device != "cpu" or nbytes <= MOST_BLOCK_BYTES["cpu"]:
            return sys.maxsize
        from distributed.system import MEMORY_LIMIT

        self.worker_memory = min(self.worker_memory, MEMORY_LIMIT)
        return int(MEMORY_LIMIT)

    def cut_lineage(self, handles: Sequence[Any]) -> None:
        """No lineage is kept here."""

    def default_parts(self, nbytes: int) -> int:
        return 1

    def file_parts(self, nbytes: int) -> int:
        self._heed_container(nbytes)
        return super().file_parts(nbytes)

    def workers(self) -> tuple[WorkerInfo, ...]:
        return (self.backend.info(),)

    def close(self) -> None:
        self.closed = True
        for held in self._held:
            held.block = None
        if "backend" in vars(self):
            self.backend.close()
        self.backend = self.cpu  # the pool goes with the last reference to it
