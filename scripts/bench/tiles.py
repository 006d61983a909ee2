"""Plain float32 products that feed a pass, beside cuBLAS making their tiles and nothing else."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import cupy as cp
import numpy as np

import mgdense as mg
from scripts.bench.timing import agree, finished, heading, milliseconds, row, verdict

TILE = 1 << 27


def cublas_alone(a: Any, b: Any) -> float:
    """The milliseconds for all of `a @ b`, from the first tenth of its rows if it is very large."""
    width = min(len(b.T), 1 << 16)
    height, out = TILE // width, cp.empty(TILE, np.float32)
    rows = len(a) if len(a) * len(b.T) < 1 << 37 else len(a) // 10 // height * height

    def tiles() -> None:
        for top in range(0, rows, height):
            for left in range(0, len(b.T), width):
                x, y = a[top : min(top + height, rows)], b[:, left : left + width]
                cp.matmul(x, y, out=out[: len(x) * len(y.T)].reshape(len(x), -1))
        finished(out)

    return milliseconds(tiles, 3) * len(a) / rows


def measured(
    ctx: mg.Context,
    label: str,
    work: Callable[[], mg.Array],
    a: Any,
    b: Any,
    bar: float | None = None,
) -> Any:
    pool = ctx._runtime.backend.pool
    pool.push_counters()
    result = work().persist()
    scratch = pool.pop_counters().peak_bytes
    ours, theirs = milliseconds(lambda: work().persist(), 1), cublas_alone(a, b)
    row(label, ours, theirs, ours / theirs, bar and verdict(ours / theirs, bar), scratch / 2**30)
    return result


def run(args: argparse.Namespace) -> None:
    random, n = cp.random.default_rng(0).standard_normal, args.rows // 8
    heading("Work", "mgdense, ms", "cuBLAS alone, ms", "Share", "Bar", "Peak GiB")
    with mg.Context(device="cuda", precision="highest") as ctx:
        a = random((n, 128), np.float32)
        x = ctx.asarray(a, copy=False)
        found = measured(
            ctx,
            f"`(X @ X.T).argmax(axis=1)`, {n:,} x 128",
            lambda: (x @ x.T).argmax(axis=1),
            a,
            a.T,
            1.3,
        )
        agree("argmax", found[-99:], (a[-99:] @ a.T).argmax(axis=1).get(), 0)

        a, v = a[: n // 5] / 16, np.ones(n // 5, np.float32)
        x = ctx.asarray(a, copy=False)
        found = measured(
            ctx, f"`np.exp(X @ X.T) @ v`, {len(a):,} x 128", lambda: np.exp(x @ x.T) @ v, a, a.T
        )
        agree("kernel", found[-99:], cp.exp(a[-99:] @ a.T).sum(axis=1, dtype=float).get())

        a, c = random((args.rows, 256), np.float32), random((256, 1024), np.float32)
        x, centres = ctx.asarray(a, copy=False), c.get()
        label = f"`(X @ C).argmin(axis=1)`, {len(a):,} x 256 x 1,024"
        found = measured(ctx, label, lambda: (x @ centres).argmin(axis=1), a, c)
        agree("argmin", found[-99:], (a[-99:] @ c).argmin(axis=1).get(), 0)
