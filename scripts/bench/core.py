"""Reductions, validity and compaction, embedded, beside CuPy, PyTorch, JAX and `dask.array`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import cupy as cp
import numpy as np

import mgdense as mg
from scripts.bench import dask_peer, peers
from scripts.bench.timing import agree, copy_rate, heading, milliseconds, row, verdict

# The label, the bar, and the fewest bytes that the work must move, in matrices.
WORK = {
    "vdot": ("`vdot(X, Y)`", 1.1, 2),
    "nrm2": ("`nrm2(X)`", 1.15, 1),
    "all_finite": ("`all_finite(X)`", 1.0, 1),
    "fused": ("`nrm2(2*X + Y)`", 1.0, 2),
    "moments": ("Column mean and variance", 0.8, 1),
    "drop_nonfinite": ("`drop_nonfinite(X)`", 0.45, 2),
    "copy_if": ("`copy_if(X, x > 0)`", 0.3, 1.5),
}


def our_ways(x: mg.Array, y: mg.Array, dirty: mg.Array) -> dict[str, Callable[[], Any]]:
    return {
        "vdot": lambda: float(mg.vdot(x, y)),
        "nrm2": lambda: float(mg.nrm2(x)),
        "all_finite": lambda: bool(mg.all_finite(x)),
        "fused": lambda: float(mg.nrm2(2 * x + y)),
        "moments": lambda: mg.compute(x.mean(axis=0), x.var(axis=0)),
        "drop_nonfinite": lambda: mg.drop_nonfinite(dirty),
        "copy_if": lambda: mg.copy_if(x, lambda v: v > 0),
    }


def check(ways: dict[str, Callable[[], Any]], x: Any, y: Any, dirty: Any) -> None:
    """Compares each result with CuPy's in float64, slab by slab."""
    kept, positive = ways["drop_nonfinite"](), ways["copy_if"]()
    totals, columns, rows_seen, elements_seen = np.zeros(3), np.zeros((2, x.shape[1])), 0, 0
    for start in range(0, len(x), 250_000):
        part = slice(start, start + 250_000)
        a, b, ones = x[part].astype(np.float64), y[part].astype(np.float64), cp.ones(len(x[part]))
        totals += [float((a * b).sum()), float((a * a).sum()), float(((2 * a + b) ** 2).sum())]
        columns += [(ones @ a).get(), (ones @ (a * a)).get()]
        good, above = dirty[part][cp.isfinite(dirty[part]).all(axis=1)], x[part][x[part] > 0]
        rows_seen, elements_seen = rows_seen + len(good), elements_seen + len(above)
        agree("drop_nonfinite", kept[:rows_seen][-100:], good[-100:].get(), 0)
        agree("copy_if", positive[:elements_seen][-9000:], above[-9000:].get(), 0)
    mean = columns[0] / len(x)
    agree("the counts", [len(kept), len(positive)], [rows_seen, elements_seen], 0)
    agree("vdot", ways["vdot"](), totals[0])
    agree("nrm2", [ways["nrm2"](), ways["fused"]()], np.sqrt(totals[1:]))
    agree("all_finite", ways["all_finite"](), True)
    for found, expected in zip(
        ways["moments"](), (mean, columns[1] / len(x) - mean**2), strict=True
    ):
        agree("moments", found, expected)


def run(args: argparse.Namespace) -> None:
    shape = (args.rows, 256)
    rate = copy_rate()
    in_dask = {} if args.no_dask else dask_peer.best_times(shape)
    x, y = (cp.random.default_rng(seed).standard_normal(shape, np.float32) for seed in (1, 2))
    dirty = x.copy()
    dirty[::100, 7] = np.nan
    with mg.Context(device="cuda") as ctx:
        ways = our_ways(*map(ctx.asarray, (x, y, dirty)))
        check(ways, x, y, dirty)
        ours = {name: milliseconds(way, 31) for name, way in ways.items()}
    theirs: dict[str, dict[str, float]] = {}
    for peer, ways_of in peers.installed().items():
        theirs[peer] = {}
        for name, options in ways_of(x, y, dirty).items():
            peers.release_memory()
            theirs[peer][name] = min(milliseconds(way, 31, 0.3) for way in options)
    theirs["dask.array"] = in_dask
    heading("Work, in ms", "mgdense", *theirs, "Share of fastest", "Bar", "Of copy rate")
    for name, (label, bar, matrices) in WORK.items():
        times = [found.get(name) for found in theirs.values()]
        share = ours[name] / min(filter(None, times))
        moved = matrices * x.nbytes / ours[name] / rate
        row(label, ours[name], *times, share, verdict(share, bar), f"{moved:.0%}")
