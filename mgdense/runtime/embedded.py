"""Runs plans in this process, with no cluster."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, cast

from mgdense.backends.base import HELD_SHARE, Allowance, Backend, Block, Device, WorkerInfo
from mgdense.backends.factory import make_backend
from mgdense.backends.machine import host
from mgdense.backends.machine.detect import importing_main
from mgdense.expr.work import House
from mgdense.plan.costs import peak_bytes
from mgdense.plan.lower.pacing import panel_bytes
from mgdense.plan.programs.jobs import Job, one_job
from mgdense.plan.steps import Plan, Value
from mgdense.progress import tracked
from mgdense.runtime.base import IN_HOST, ON_GPU, Item, Runtime, Tier
from mgdense.runtime.execution import host_memory
from mgdense.runtime.execution.executor import run_each, run_job

if TYPE_CHECKING:
    from mgdense.backends.cuda.backend import CudaBackend

_ROOMY_SHARE = 0.8
"""Of the free memory, which leaves enough to work in."""
_WHOLE_SHARE = 0.95
"""Of a GPU. An array up to this size is one block."""


class Held:
    """A block that the runtime can move, and take back when it closes."""

    def __init__(self, block: Block, made: int | None) -> None:
        self.block = block
        self.made = made
        """When, or None if its memory is another library's."""


def _wanted_on_gpu(plan: Plan) -> list[Value]:
    return [step.inputs[0] for step in plan.steps if step.work == House("gpu")]


class Embedded(Runtime):
    def __init__(
        self,
        device: Device,
        threads: int | None,
        stream: Any,
        pool_size: Callable[[int], int | None],
    ) -> None:
        super().__init__(device, threads, n_workers=1)
        self._stream, self._allowance = stream, Allowance(host_memory.room, pool_size)
        self._held: weakref.WeakValueDictionary[int, Held] = weakref.WeakValueDictionary()
        self._clock = count()
        if not importing_main():
            _ = self.worker_memory  # now, so that the GPU is the current one, and errors are prompt

    @cached_property
    def backend(self) -> Backend:
        backend = make_backend(self.device, self.cpu.threads, self._allowance, stream=self._stream)
        if self.device == "cuda":
            self.panel_bytes = panel_bytes(backend.info().memory)
        return backend

    @property
    def _gpu(self) -> CudaBackend:
        return cast("CudaBackend", self.backend)

    @cached_property
    def worker_memory(self) -> int:  # type: ignore[override]
        return self.backend.info().memory

    @cached_property
    def host_memory(self) -> int:  # type: ignore[override]
        return host.total_bytes() if self.device == "cuda" else 0

    def hold(self, block: Block, made: int | None = None) -> Held:
        held = Held(block, made)
        self._held[id(held)] = held
        return held

    def _all_held(self) -> list[Held]:
        """Other threads may add to them meanwhile."""
        return [held for reference in self._held.valuerefs() if (held := reference())]

    def run(self, plan: Plan, values: dict[Value, Any]) -> None:
        job, on_gpu = plan.derived(one_job), self.device == "cuda"
        if on_gpu and self._gpu.uses_host:
            self._recall([values[x] for x in job.stored if x in job.scanned], plan)
        if on_gpu and (insisted := plan.derived(_wanted_on_gpu)):
            absent = (
                x for x in insisted if x not in job.stored or self._gpu.in_host(values[x].block)
            )
            if (needed := sum(x.nbytes for x in absent)) > self.room(needed):
                self._restore_room(needed)
        for output, result in zip(job.outputs, self._results(job, values), strict=True):
            values[output] = result if output.on_host else self.hold(result, next(self._clock))
        if on_gpu and self._gpu.uses_host and self._gpu.is_crowded:
            self._restore_room()

    def _results(self, job: Job, values: dict[Value, Any]) -> list[Any]:
        inputs = [values[x] if x.on_host else values[x].block for x in job.inputs]
        if not self.progress:
            return run_job(job, inputs, self.backend, self.cpu)
        done = -1

        def begin_step() -> None:
            nonlocal done
            done += 1

        with tracked((step.label for step in job.steps), lambda: len(job.steps) - max(done, 0)):
            return run_job(job, inputs, self.backend, self.cpu, begin_step)

    def _recall(self, handles: list[Held], plan: Plan) -> None:
        gpu = self._gpu
        limit, held = HELD_SHARE * gpu.limit, gpu.in_use + plan.derived(peak_bytes)
        for number, block in gpu.recalled([x.block for x in handles], limit, held, True).items():
            handles[number].block = block

    def _restore_room(self, coming: int = 0) -> None:
        """Blocks in host memory need room on the GPU to pass through. The oldest others make it."""
        gpu = self._gpu
        if (excess := gpu.excess() + coming) <= 0:
            return
        ours = [x for x in self._all_held() if x.made is not None and gpu.is_worth_moving(x.block)]
        with suppress(MemoryError):
            for held in sorted(ours, key=lambda x: x.made or 0):
                held.block = gpu.to_host(held.block)
                if (excess := excess - held.block.nbytes) <= 0:
                    return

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

    def host_room(self) -> int:
        return min(self.host_memory, self._gpu.host.room()) if self.host_memory else 0

    def room_to_keep(self, needed: int) -> int:
        room = self.room(needed)
        return room if room >= needed else room + self.host_room()

    def can_hold(self, nbytes: int) -> bool:
        needed = int(nbytes / _ROOMY_SHARE)
        room = min(self.worker_memory, self.room(needed))
        return needed <= room or needed <= room + self.host_room()

    def would_store(self, nbytes: int, scratch: int) -> bool:
        return self.can_hold(nbytes + scratch)

    def whereabouts(self, handles: Sequence[Held]) -> list[Tier | None]:
        return [IN_HOST if self._gpu.in_host(held.block) else ON_GPU for held in handles]

    def cut_lineage(self, handles: Sequence[Any]) -> None:
        """No lineage is kept here."""

    def default_parts(self, nbytes: int) -> int:
        """One, unless the array could be stored only with a part of it in host memory."""
        if self.device == "cpu" or nbytes <= _WHOLE_SHARE * self.worker_memory:
            return 1
        could_be_stored = nbytes <= self.worker_memory + self.host_memory
        return self.bounded_parts(nbytes, self.block_bytes) if could_be_stored else 1

    def file_parts(self, nbytes: int) -> int:
        parts = super().file_parts(nbytes)
        # One block is fastest, and host memory can take a filtered copy of it.
        fits = parts > 1 and nbytes <= min(_WHOLE_SHARE * self.worker_memory, self.host_memory / 2)
        return 1 if fits else parts

    def workers(self) -> tuple[WorkerInfo, ...]:
        return (self.backend.info(),)

    def close(self) -> None:
        self.closed = True
        for held in self._all_held():
            held.block = None
        if "backend" in vars(self):
            self.backend.close()
        self.backend = self.cpu  # the pool goes with the last reference to it
