"""Refuses a plan that cannot fit, before any of it runs."""

from __future__ import annotations

from typing import NamedTuple

import psutil

from mgdense.errors import OutOfMemoryError
from mgdense.expr import work
from mgdense.plan.routes import one_job
from mgdense.plan.steps import Plan, Step, Value
from mgdense.runtime.base import Runtime

_ALWAYS_FITS = 64 << 20


class Needs(NamedTuple):
    """Lower bounds, in bytes, that leave out results whose size the data decides."""

    largest: int
    kept: int
    at_once: int
    """Of a plan that reads files, in one process. A lookup's pieces count as evenly spread."""


def _sure_bytes(step: Step, sizes: dict[Value, int]) -> int:
    if step.output.on_host:
        return 0
    match step.work:
        case work.Load(lasting=False) | work.Select(count=None):
            return 0
        case work.Gather(ascending=True, picks=picks) if not sizes.get(step.inputs[picks]):
            return 0
        case work.Item() | work.Collect() | work.Join():
            return 0
        case work.Keep() | work.Reshape() | work.Pick() | work.Assemble(in_transit=True):
            return 0
    return step.output.nbytes


def _needs(plan: Plan) -> Needs:
    sizes: dict[Value, int] = {}
    for step in plan.steps:
        sizes[step.output] = _sure_bytes(step, sizes)
    largest, kept = max(sizes.values(), default=0), sum(sizes.get(x, 0) for x in plan.outputs)
    held = at_once = 0
    if any(isinstance(step.work, work.Load) for step in plan.steps):
        job = plan.derived(one_job)
        for step, finished in zip(job.steps, job.read_last, strict=True):
            if isinstance(step.work, work.Collect):
                sizes[step.output] = step.output.nbytes
            at_once = max(at_once, held := held + sizes[step.output])
            held -= sum(sizes[value] for value in finished)
    return Needs(largest, kept, at_once)


def check_workers(runtime: Runtime, plan: Plan) -> None:
    needs = plan.derived(_needs)
    # A cluster spills what it keeps, so only each single block has to fit.
    needed = max(needs) if runtime.client is None else needs.largest
    if needed > _ALWAYS_FITS and needed > (free := runtime.room(needed)):
        remedy = "use more parts"
        if runtime.client is None and needs.kept > free:
            remedy = "leave it lazy and reduce or write it, or use a cluster, which spills"
        elif needs.largest <= free:
            remedy = "work on slices, or on a cluster, which spills"
        raise OutOfMemoryError(
            f"this needs {needed:,} bytes of one worker's {runtime.device} memory, and {free:,} "
            f"are free; drop persisted arrays that are no longer needed, or {remedy}"
        )


def check_client(nbytes: int) -> None:
    if nbytes > _ALWAYS_FITS and nbytes > (free := psutil.virtual_memory().available):
        raise OutOfMemoryError(
            f"bringing this to the client needs {nbytes:,} bytes, and {free:,} are free; "
            "reduce or slice it first, or save it with mg.write"
        )
