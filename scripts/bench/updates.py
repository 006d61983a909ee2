"""Persisted updates, as shares of a device copy's rate."""

from __future__ import annotations

import argparse
from functools import partial

import numpy as np

import mgdense as mg
from scripts.bench.timing import agree, copy_rate, heading, milliseconds, row, verdict


def axpy(x: mg.Array, y: mg.Array, w: mg.Array) -> mg.Array:
    z = x.copy()
    z.axpy(2.0, x, y)
    return z.persist()


def assign(x: mg.Array, y: mg.Array, w: mg.Array) -> mg.Array:
    z = x.copy()
    z.assign(lambda a, b, c: a * b + c, x, y, w)
    return z.persist()


# The label, the update, its NumPy twin, and the matrices that it reads and writes.
WORK = [
    ("`axpy`", axpy, lambda x, y, w: 2 * x + y, 3),
    ("`assign` of three operands", assign, lambda x, y, w: x * y + w, 4),
]


def run(args: argparse.Namespace) -> None:
    rate, ends = copy_rate(), np.s_[:: args.rows // 97]
    heading("Update", "Orders", "ms", "Of copy rate", "Bar")
    with mg.Context(device="cuda") as ctx:
        make = partial(ctx.random, (args.rows, 256), dtype=np.float32)
        x, w = make(seed=0).persist(), make(seed=2).persist()
        for order, orders, bar in (("C", "The same", 0.9), ("F", "One differs", 0.6)):
            y = make(seed=1, order=order).persist()
            for label, update, twin, matrices in WORK:
                agree(label, update(x, y, w)[ends], twin(*mg.compute(x[ends], y[ends], w[ends])), 0)
                taken = milliseconds(partial(update, x, y, w))
                share = matrices * x.nbytes / taken / rate
                row(label, orders, taken, share, verdict(share, bar, at_least=True))
