"""A matrix twice the pool, and a file four times the pool, beside what the link can carry."""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.estimators import LogisticRegression
from mgdense.plan import costs
from scripts.bench.core import logistic
from scripts.bench.solvers import COLUMNS, TRUTH
from scripts.bench.timing import agree, heading, milliseconds, row, verdict

_POOL_PER_ROW = 1500


def contexts(pool: int | None) -> dict[str, Callable[[], mg.Context]]:
    return {
        "Embedded": lambda: mg.Context(device="cuda", rmm_pool_size=pool),
        "`LocalCUDACluster`": lambda: mg.Context.local(1, device="cuda", rmm_pool_size=pool),
    }


def matrix(ctx: mg.Context, nbytes: int, **layout: Any) -> mg.Array:
    return ctx.random((nbytes // (4 * COLUMNS), COLUMNS), seed=1, dtype=np.float32, **layout)


def labels_for(x: mg.Array) -> mg.Array:
    draws = mg.Context.of(x).random(len(x), seed=2, dist="uniform")
    return (draws < mg.sigmoid(x @ TRUTH + 0.5)).astype(np.float32).persist()


def link_milliseconds(nbytes: int) -> float:
    """One copy from the driver's own pinned memory."""
    import cupy as cp

    source, target = cp.cuda.PinnedMemory(nbytes), cp.cuda.Memory(nbytes)
    runtime = cp.cuda.runtime
    return milliseconds(
        lambda: runtime.memcpy(target.ptr, source.ptr, nbytes, runtime.memcpyDefault)
    )


@contextmanager
def bytes_read(x: mg.Array) -> Iterator[list[int]]:
    """Of the blocks of `x` that the calls within scan."""
    runtime, sizes = x._runtime, list[int]()
    run = runtime.run

    def counted(plan: Any, values: Any) -> None:
        scanned = (value for step in plan.steps for value in costs.scanned(step))
        sizes.extend(v.nbytes for v in scanned if v in plan.given and len(v.shape) == 2)
        run(plan, values)

    runtime.run = counted  # type: ignore[method-assign]
    yield sizes
    del runtime.run


def passes(x: mg.Array, labels: mg.Array) -> dict[str, Callable[[], Any]]:
    return {
        "`nrm2`": lambda: float(mg.nrm2(x)),
        "Logistic gradient": lambda: logistic(x, labels, TRUTH / 2)[1],
        "`gram`": lambda: mg.gram(x).compute(),
    }


def stored(name: str, ctx: mg.Context, pool: int, link: float) -> None:
    lazy, start = matrix(ctx, 2 * pool), time.perf_counter()
    x = lazy.persist()
    taken, (worker,) = 1e3 * (time.perf_counter() - start), ctx.workers()
    row(
        name,
        f"`persist()`, {(worker.in_host or 0) / 1e9:.1f} GB to the host",
        taken,
        taken / link,
        "-",
    )
    labels = labels_for(x)
    for (work, ours), plain in zip(
        passes(x, labels).items(), passes(lazy, labels).values(), strict=True
    ):
        agree(work, ours(), plain())
        taken = milliseconds(ours, 3)
        row(name, work, taken, taken / link, verdict(taken / link, 2))
    with bytes_read(x) as sizes:
        agree("the coefficients", LogisticRegression().fit(x, labels).coef_[0], TRUTH, 0.05)
    count, start = sum(sizes) / x.nbytes, time.perf_counter()
    LogisticRegression().fit(x, labels)
    taken = 1e3 * (time.perf_counter() - start) / count
    row(
        name,
        f"Logistic fit, each of {count:.0f} passes",
        taken,
        taken / link,
        verdict(taken / link, 2.2),
    )


def from_a_file(path: Path, pool: int) -> None:
    with mg.Context(device="cuda") as ctx:
        mg.write(matrix(ctx, 4 * pool, parts=16), path)
        loading = milliseconds(lambda: ctx.read(path, parts=1).persist(), 3)
        expected = float(mg.nrm2(matrix(ctx, 4 * pool)))
    del ctx
    print(f"\nWith no limit, `persist()` of {4 * pool / 1e9:.0f} GB takes {loading:.0f} ms.\n")
    heading("From a `.npy`", "Work", "ms", "Times `persist()`", "Bar")
    for name, opened in contexts(pool).items():
        with opened() as ctx:
            x = ctx.read(path)
            agree("the file's norm", float(mg.nrm2(x)), expected)
            for work, call in (("`nrm2`", mg.nrm2), ("`gram`", mg.gram)):
                taken = milliseconds(lambda call=call, x=x: call(x).compute(), 3)
                row(name, work, taken, taken / loading, verdict(taken / loading, 1.3))


def run(args: argparse.Namespace) -> None:
    pool = args.rows * _POOL_PER_ROW
    link = link_milliseconds(pool)
    print(f"The pool is {pool / 1e9:.0f} GB. A pinned copy of as much takes {link:.0f} ms.\n")
    heading("Twice the pool", "Work", "ms", "Times the copy", "Bar")
    for name, opened in contexts(pool).items():
        with opened() as ctx:
            stored(name, ctx, pool, link)
    with tempfile.TemporaryDirectory() as folder:
        from_a_file(Path(folder, "x.npy"), pool)
