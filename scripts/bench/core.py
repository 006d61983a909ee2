"""Reductions, validity and compaction, embedded and on a cluster, beside their peers."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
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
    "logistic": ("Logistic loss and gradient", 0.65, 1),
}
# Where they differ from a reduction's: the most extra milliseconds, and the least speed-up.
CLUSTER_BARS = {"drop_nonfinite": (3, 2.5), "copy_if": (3, None), "logistic": (1, 12)}


def logistic(x: mg.Array, labels: mg.Array, w: Any) -> tuple[Any, ...]:
    z = x @ w + 0.5
    return mg.compute((np.logaddexp(0, z) - labels * z).sum(), x.T @ (mg.sigmoid(z) - labels))


def our_ways(x: mg.Array, y: mg.Array, dirty: mg.Array) -> dict[str, Callable[[], Any]]:
    labels, w = (y[:, 0] > 0).astype(np.float32).persist(), np.full(256, 0.01, np.float32)
    return {
        "logistic": lambda: logistic(x, labels, w),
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
    loss, gradient = 0.0, np.zeros(256)
    for start in range(0, len(x), 250_000):
        part = slice(start, start + 250_000)
        a, b, ones = x[part].astype(np.float64), y[part].astype(np.float64), cp.ones(len(x[part]))
        totals += [float((a * b).sum()), float((a * a).sum()), float(((2 * a + b) ** 2).sum())]
        columns += [(ones @ a).get(), (ones @ (a * a)).get()]
        pair = peers.logistic(cp, a, b[:, 0] > 0, cp.full(256, np.float32(0.01), np.float64))
        loss, gradient = loss + float(pair[0]), gradient + pair[1].get()
        good, above = dirty[part][cp.isfinite(dirty[part]).all(axis=1)], x[part][x[part] > 0]
        rows_seen, elements_seen = rows_seen + len(good), elements_seen + len(above)
        agree("drop_nonfinite", kept[:rows_seen][-100:], good[-100:].get(), 0)
        agree("copy_if", positive[:elements_seen][-9000:], above[-9000:].get(), 0)
    mean = columns[0] / len(x)
    agree("the counts", [len(kept), len(positive)], [rows_seen, elements_seen], 0)
    agree("vdot", ways["vdot"](), totals[0])
    agree("nrm2", [ways["nrm2"](), ways["fused"]()], np.sqrt(totals[1:]))
    for found, expected in zip(ways["logistic"](), (loss, gradient), strict=True):
        agree("logistic", found, expected)
    agree("all_finite", ways["all_finite"](), True)
    for found, expected in zip(
        ways["moments"](), (mean, columns[1] / len(x) - mean**2), strict=True
    ):
        agree("moments", found, expected)


def on_cluster(
    shape: tuple[int, int], with_dask: bool
) -> tuple[dict[str, float], dict[str, float]]:
    """Our times and `dask.array`'s, on one `LocalCUDACluster` of one worker."""
    with mg.Context.local(1, device="cuda") as ctx:
        x, y = (ctx.random(shape, seed=seed, dtype=np.float32).persist() for seed in (1, 2))
        dirty = x.copy()
        dirty[::100, 7] = np.nan
        ways = our_ways(x, y, dirty.persist())
        agree("nrm2", ways["nrm2"](), np.sqrt(x.size), 1e-3)
        agree("drop_nonfinite", len(ways["drop_nonfinite"]()), len(x) - len(x[::100]), 0)
        ours = {name: milliseconds(way, 31, 0.5) for name, way in ways.items()}
        del x, y, dirty, ways
        return ours, dask_peer.best_times(ctx, shape) if with_dask else {}


def tiny_reduction(ctx: mg.Context) -> None:
    a = cp.ones(1000, np.float32)
    x = ctx.asarray(a)
    ours, theirs = (milliseconds(lambda v=v: float(v.sum()), 500) for v in (x, a))
    bar = verdict(ours / theirs, 2.5)
    print(f"A tiny reduction takes {ours:.3f} ms, and CuPy's {theirs:.3f}: bar {bar}.\n")


def embedded(shape: tuple[int, int]) -> tuple[float, dict[str, float], dict[str, dict[str, float]]]:
    """The copy rate, our times and each peer's."""
    rate = copy_rate()
    x, y = (cp.random.default_rng(seed).standard_normal(shape, np.float32) for seed in (1, 2))
    dirty = x.copy()
    dirty[::100, 7] = np.nan
    with mg.Context(device="cuda") as ctx:
        tiny_reduction(ctx)
        ways = our_ways(*map(ctx.asarray, (x, y, dirty)))
        check(ways, x, y, dirty)
        ours = {name: milliseconds(way, 31) for name, way in ways.items()}
    theirs: dict[str, dict[str, float]] = {}
    for peer, ways_of in peers.installed().items():
        theirs[peer] = {}
        for name, options in ways_of(x, y, dirty).items():
            peers.release_memory()
            theirs[peer][name] = min(milliseconds(way, 31, 0.3) for way in options)
    return rate, ours, theirs


def run(args: argparse.Namespace) -> None:
    shape = (args.rows, 256)
    # In a process of its own, whose end frees the peers' pools for the cluster.
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:
        rate, ours, theirs = apart.submit(embedded, shape).result()
    heading("Embedded, ms", "mgdense", *theirs, "Share of fastest", "Bar", "Of copy rate")
    for name, (label, bar, matrices) in WORK.items():
        times = [found.get(name) for found in theirs.values()]
        share = ours[name] / min(filter(None, times))
        moved = matrices * args.rows * 1024 / ours[name] / rate
        row(label, ours[name], *times, share, verdict(share, bar), f"{moved:.0%}")
    clustered, in_dask = on_cluster(shape, not args.no_dask)
    print()
    heading(
        "On a cluster, ms",
        "mgdense",
        "More than embedded",
        "Bar",
        "`dask.array`",
        "Times faster",
        "Bar",
    )
    for name, (label, _, _) in WORK.items():
        extra, faster = clustered[name] - ours[name], in_dask.get(name, np.nan) / clustered[name]
        most_extra, least_faster = CLUSTER_BARS.get(name, (1, 4))
        bars = (
            verdict(extra, most_extra),
            least_faster and verdict(faster, least_faster, at_least=True),
        )
        row(label, clustered[name], extra, bars[0], in_dask.get(name), faster, bars[1])
