"""Runs steps in this process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from mgdense.backends.base import Backend, Block
from mgdense.backends.loading import reader_count
from mgdense.errors import DataLostError
from mgdense.plan.routes import Call, Job
from mgdense.plan.steps import Value
from mgdense.runtime.base import Item


def run_job(job: Job, inputs: Sequence[Block], backend: Backend, cpu: Backend) -> list[Any]:
    """The job's outputs. All steps share one stream, so one wait at the end serves them all."""
    values = list(map(_aligned, inputs))
    for number, shape in job.stored:
        if values[number].shape != shape:
            raise DataLostError(
                f"a block of shape {shape} was lost, and came back as {values[number].shape} "
                "when it was recomputed: its mask is not the same each time; make the array again"
            )
    with cpu.active(), backend.active():
        for work, on_cpu, sources, finished in job.steps:
            values.append((cpu if on_cpu else backend).run(work, [values[n] for n in sources]))
            for number in finished:
                values[number] = None
    return [values[number] for number in job.outputs]


def _aligned(block: Block) -> Block:
    """A received array may start at any byte, and NumPy then takes loops that round otherwise."""
    return block.copy("K") if isinstance(block, np.ndarray) and not block.flags.aligned else block


def run_on_client(call: Call, values: dict[Value, Any], cpu: Backend) -> None:
    if call.job.steps:
        outputs = run_job(call.job, [values[x] for x in call.inputs], cpu, cpu)
        values.update(zip(call.outputs, outputs, strict=True))


def run_each(
    threads: int | None, function: Callable[[Any], Item], items: Sequence[Any]
) -> list[Item]:
    with ThreadPoolExecutor(reader_count(threads), "mgdense-read") as pool:
        return list(pool.map(function, items))
