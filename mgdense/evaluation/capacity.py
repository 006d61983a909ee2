"""Refuses a plan that cannot fit, before any of it runs."""

from __future__ import annotations

from typing import NamedTuple

import psutil

from mgdense.errors import OutOfMemoryError
from mgdense.expr import work
from mgdense.plan.steps import Plan, Step
from mgdense.runtime.base import Runtime

_ALWAYS_FITS = 64 << 20


class Needs(NamedTuple):
    """Lower bounds, in bytes, that leave out results whose size the data decides."""

    largest: int
    kept: int


def _sure_bytes(step: Step) -> int:
    if step.output.on_host:
        return 0
    match step.work:
        case work.Load(lasting=False) | work.Select() | work.Gather(ascending=True):
            return 0
        case work.Item() | work.Collect() | work.Join():
            return 0
        case work.Keep() | work.Reshape() | work.Pick() | work.Assemble(in_transit=True):
            return 0
    return step.output.nbytes


def _needs(plan: Plan) -> Needs:
    sizes = {step.output: _sure_bytes(step) for step in plan.steps}
    return Needs(max(sizes.values(), default=0), sum(sizes.get(x, 0) for x in plan.outputs))


def check_workers(runtime: Runtime, plan: Plan) -> None:
    needs = plan.derived(_needs)
    # A cluster spills what it keeps, so only each single block has to fit.
    needed = max(needs) if runtime.client is None else needs.largest
    if needed > _ALWAYS_FITS and needed > (free := runtime.room(needed)):
        remedy = (
            "use more parts" if runtime.client else "work on slices, or on a cluster, which spills"
        )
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
