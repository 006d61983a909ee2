"""Runs steps in this process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from mgdense.backends.base import Backend, Block
from mgdense.backends.checksums import checksum
from mgdense.backends.loading import readers
from mgdense.errors import DataLostError, InvalidDataError
from mgdense.expr.calls import call_of
from mgdense.expr.work import Select, UserFunction
from mgdense.plan.programs.jobs import Job
from mgdense.plan.steps import Step, Value
from mgdense.runtime.base import Item
from mgdense.runtime.execution.prefetch import Feed


def run_job(
    job: Job,
    inputs: Sequence[Block],
    backend: Backend,
    cpu: Backend,
    check: Callable[[], None] | None = None,
) -> list[Any]:
    """The job's outputs. All steps share one stream, so one wait at the end serves them all.

    `check` is called before each step, and raises to stop the job.
    """
    values = checked_inputs(job, job.inputs, inputs)
    run = partial(run_step, backend=backend, cpu=cpu)
    feed = Feed(job, values, cast(Any, backend)) if backend.device == "cuda" else None
    with cpu.active(), backend.active():
        try:
            for number, step in enumerate(job.steps):
                if check:
                    check()
                values[step.output] = feed.made(number, run) if feed else run(step, values)
                for value in job.read_last[number]:
                    del values[value]
        finally:
            if feed:
                feed.close()
        if feed:
            feed.relieve(len(job.steps))
    return [values[value] for value in job.outputs]


def checked_inputs(job: Job, given: Sequence[Value], inputs: Sequence[Block]) -> dict[Value, Any]:
    values = dict(zip(given, map(aligned, inputs), strict=True))
    for block in job.stored:
        if values[block].shape != block.shape:
            raise DataLostError(
                f"a block of shape {block.shape} was lost, and came back as {values[block].shape} "
                "when it was recomputed, so its source has changed; make the array again"
            )
    return values


def run_step(step: Step, values: Mapping[Value, Any], backend: Backend, cpu: Backend) -> Any:
    _, work, sources, output, on_host, _, _ = step
    made = (cpu if on_host else backend).run(work, [values[x] for x in sources])
    if type(work) is UserFunction and (call := call_of(work)) and call.verifier:
        call.verifier(call.index, checksum(backend, made))
    if type(work) is Select and work.count not in (None, len(made)):
        raise InvalidDataError(
            f"a mask that kept {work.count:,} entries of a block now keeps {len(made):,}; a "
            "filter on a file that is too large to store runs again for each pass, so the "
            "file must stay as it is; read it again"
        )
    return backend.on_host(made) if output.on_host and not on_host else made


def aligned(block: Block) -> Block:
    """A received array may start at any byte, and NumPy then takes loops that round otherwise."""
    return block.copy("K") if isinstance(block, np.ndarray) and not block.flags.aligned else block


def run_on_client(job: Job, values: dict[Value, Any], cpu: Backend) -> None:
    if job.steps:
        outputs = run_job(job, [values[x] for x in job.inputs], cpu, cpu)
        values.update(zip(job.outputs, outputs, strict=True))


def run_each(
    threads: int | None, function: Callable[[Any], Item], items: Sequence[Any]
) -> list[Item]:
    with readers(threads) as pool:
        return list(pool.map(function, items))
