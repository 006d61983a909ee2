"""Loops with no `persist()`, beside the same loops with one in each step. It needs no GPU."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import mgdense as mg
from scripts.bench.timing import agree, heading, milliseconds, row

Keep = Callable[[Any], Any]


def stencil(x: mg.Array, keep: Keep) -> Any:
    for _ in range(40):
        x = keep((x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2] + x[1:-1, 1:-1]) / 5)
    return x.sum()


def nmf(v: mg.Array, keep: Keep, watches: bool = False) -> Any:
    w, h = v[:, :10], v[:10].repartition("replicated")
    for _ in range(10):
        h = keep(h * (w.T @ v) / (w.T @ w @ h + 1e-9))
        w = keep(w * (v @ h.T) / (w @ (h @ h.T) + 1e-9))
        if watches:
            float(w.max())
    return w.sum()


def watched(x: mg.Array, keep: Keep) -> Any:
    for _ in range(60):
        x = keep(np.tanh(x) + 0.5 * x)
        float(x.max())
    return x.sum()


def batches(x: mg.Array, keep: Keep) -> Any:
    total, batch = 0 * x, np.ones(x.shape, x.dtype)
    for _ in range(30):
        total += batch
        total = keep(total)
    return total.sum()


LOOPS: dict[str, Callable[[mg.Array, Keep], Any]] = {
    "40 steps of a five-point stencil": stencil,
    "10 NMF steps": nmf,
    "The same, with a `float` in each": partial(nmf, watches=True),
    "60 steps of `tanh`, with a `float` in each": watched,
    "30 of `total += numpy_batch`": batches,
}


def run(args: argparse.Namespace) -> None:
    heading("Embedded, ms", "Lazy", "Persisted", "Ratio")
    with mg.Context() as ctx:
        shape = (20_000, 1000) if ctx.device == "cuda" else (5000, 200)
        x = ctx.random(shape, seed=0, dtype="float32", dist="uniform").persist()
        for label, loop in LOOPS.items():
            ways = [partial(_value, loop, x, keep) for keep in (lambda x: x, mg.Array.persist)]
            agree(label, *(way() for way in ways))
            lazy, persisted = (milliseconds(way, 5, 0.5) for way in ways)
            row(label, lazy, persisted, lazy / persisted)


def _value(loop: Callable[[mg.Array, Keep], Any], x: mg.Array, keep: Keep) -> Any:
    return loop(x, keep).compute()
