"""What a call costs through one GPU worker, beyond the same call embedded."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np

import mgdense as mg
from scripts.bench.timing import agree, heading, in_turns, row, verdict

BARS = {"A tiny sum": 1, "`nrm2(X)`": 1, "`drop_nonfinite(X)`": 3, "`copy_if(X, x > 0)`": 3}
PERSIST = "`persist()` of a short vector"


def ways(ctx: mg.Context, rows: int) -> dict[str, Callable[[], Any]]:
    v = ctx.ones(1000).persist()
    x = ctx.random((rows, 256), seed=0, dtype=np.float32, parts=1).persist()
    dirty = x.copy()
    dirty[::100, 7] = np.nan
    dirty = dirty.persist()
    agree("nrm2", mg.nrm2(x), x.size**0.5, 1e-3)
    agree("drop_nonfinite", len(mg.drop_nonfinite(dirty)), rows - len(x[::100]), 0)
    return {
        "A tiny sum": lambda: float(v.sum()),
        "`nrm2(X)`": lambda: float(mg.nrm2(x)),
        PERSIST: lambda: (v + 1).persist(),
        "`drop_nonfinite(X)`": lambda: mg.drop_nonfinite(dirty),
        "`copy_if(X, x > 0)`": lambda: mg.copy_if(x, lambda x: x > 0),
    }


def run(args: argparse.Namespace) -> None:
    heading("Work", "Embedded, ms", "Through a worker", "More", "Bar")
    with (
        mg.Context.local(1, device="cuda", rmm_pool_size=0.5) as cluster,
        mg.Context(device="cuda") as embedded,
    ):
        near, far = (ways(ctx, args.rows) for ctx in (embedded, cluster))
        for label in near:
            here, there = in_turns(near[label], far[label])
            bar = verdict(there, 2) if label == PERSIST else verdict(there - here, BARS[label])
            row(label, here, there, there - here, bar)
