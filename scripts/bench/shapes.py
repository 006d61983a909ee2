"""Sums and norms over other widths, orders and types, as shares of a device copy's rate."""

from __future__ import annotations

import argparse
import itertools
from functools import partial
from typing import Any

import numpy as np

import mgdense as mg
from scripts.bench.timing import agree, copy_rate, heading, milliseconds, row, verdict

WIDTHS = (7, 100, 256, 1001, 16_384)
AXES = (None, 0, 1)
BAR = 0.7


def evaluated(kind: str, x: mg.Array, axis: int | None) -> Any:
    return (x.sum(axis) if kind == "sum" else mg.nrm2(x, axis)).persist()


def check(kind: str, x: mg.Array) -> None:
    """Rows are compared with NumPy, and the other two axes with sums of all the rows' results."""
    power = 1 if kind == "sum" else 2
    results = [evaluated(kind, x, axis).astype(np.float64) ** power for axis in AXES]
    agree(kind, results[2][-64:], (x[-64:].compute().astype(np.float64) ** power).sum(axis=1))
    agree(kind, [float(results[0]), float(results[1].sum())], [float(results[2].sum())] * 2)


def run(args: argparse.Namespace) -> None:
    rate, worst = copy_rate(), np.inf
    cases = list(itertools.product(("sum", "nrm2"), AXES))
    heading("Columns", "Type", "Order", *(f"{kind}, axis={axis}" for kind, axis in cases))
    with mg.Context(device="cuda") as ctx:
        for width, dtype, order in itertools.product(WIDTHS, ("float32", "float64"), "CF"):
            shape = (args.rows * 1024 // (width * np.dtype(dtype).itemsize), width)
            x = ctx.random(shape, seed=0, dist="uniform", dtype=dtype, order=order).persist()
            check("sum", x)
            check("nrm2", x)
            shares = []
            for kind, axis in cases:
                way = partial(evaluated, kind, x, axis)
                shares.append((x.nbytes + way().nbytes) / milliseconds(way, 7) / rate)
            worst = min(worst, *shares)
            row(f"{width:,}", dtype, order, *(f"{share:.0%}" for share in shares))
    print(f"\nThe lowest share is {worst:.2f}; the bar is {verdict(worst, BAR, at_least=True)}.")
