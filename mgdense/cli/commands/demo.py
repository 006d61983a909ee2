"""`mgdense demo`: the main job on a generated matrix, with each step timed."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli.cluster import describe_workers, open_context
from mgdense.cli.commands import summarize
from mgdense.cli.report import Steps, gigabytes, table

_MOST_BYTES_PER_WORKER = {"cuda": 8_192_000_000, "cpu": 128_000_000}
_MEMORY_SHARE = 0.2  # the matrix and its kept rows both have to fit
_BAD_ROWS = 0.001


def run(args: argparse.Namespace) -> dict[str, Any]:
    with open_context(args) as ctx:
        most = _MOST_BYTES_PER_WORKER[ctx.device]
        nbytes = sum(min(most, _MEMORY_SHARE * worker.memory) for worker in ctx.workers())
        shape = (args.rows or max(1, int(nbytes) // (4 * args.cols)), args.cols)
        if ctx.device == "cuda":
            _timed(ctx, shape)  # compiles the kernels and grows the pool
        return {"ran_on": describe_workers(ctx), **_timed(ctx, shape)}


def _timed(ctx: mg.Context, shape: tuple[int, int]) -> dict[str, Any]:
    seconds = Steps(summarize.STEPS)
    with seconds.step("generate"):
        values = ctx.random(shape, seed=0, dtype=np.float32)
        spoiled = ctx.random(shape, seed=1, dist="uniform") < _BAD_ROWS / shape[1]
        x: Any = np.where(spoiled, np.nan, values)
        x = x.persist()
    return {**summarize.summarize(x, seconds)[0], "bytes": x.nbytes}


def describe(result: dict[str, Any]) -> str:
    steps = [
        (name, f"{seconds * 1e3:,.1f}", f"{result['bytes'] / seconds / 1e9:,.1f}")
        for name, seconds in result["seconds"].items()
    ]
    timings = table([("Step", "ms", "GB/s"), *steps], right=True)
    return f"{summarize.describe(result)}\n\nTimes for {gigabytes(result['bytes'])}:\n{timings}"
