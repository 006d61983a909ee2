"""Tall products that memory bounds: narrow ones, row pipelines, and half-precision data."""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

import numpy as np
import torch

import mgdense as mg
from mgdense.estimators.fitting.objective import log_softmax
from scripts.bench import peers
from scripts.bench.core import logistic
from scripts.bench.tensor_cores import by_slabs, compared, stored
from scripts.bench.timing import agree, copy_rate, heading, milliseconds, row, verdict

CLASSES = 10


def softmax_gradient(ctx: mg.Context, rows: int) -> None:
    (x, same), (w, weights) = stored(ctx, (rows, 256), 1), stored(ctx, (256, CLASSES), 2)
    labels = ctx.arange(rows) % CLASSES
    chosen, w, weights = (
        (labels[:, None] == np.arange(CLASSES)).persist(),
        w.compute() / 16,
        weights / 16,
    )
    hot = torch.from_dlpack(chosen.to_cupy()).float()

    def ours() -> Any:
        logs = log_softmax(x @ w)
        return mg.compute(np.where(chosen, -logs, 0).sum(), x.T @ (np.exp(logs) - chosen))[1]

    def peer(values: Any, targets: Any) -> Any:
        logs = torch.log_softmax(values @ weights.to(values), 1)
        torch.dot(logs.view(-1), targets.to(values).view(-1)).item()
        return (values.T @ (logs.exp() - targets)).cpu()

    exact = by_slabs(lambda at: peer(same[at].double(), hot[at]), rows)
    compared(f"Softmax gradient, {CLASSES} classes", ours, partial(peer, same, hot), exact, 0.45)


def logistic_gradient(ctx: mg.Context, elements: int, columns: int) -> None:
    x, same = stored(ctx, (elements // columns, columns), 1)
    labels, w = (x[:, 0] > 0).astype(np.float32).persist(), np.full(columns, 0.01, np.float32)
    targets, weights = (same[:, 0] > 0).float(), torch.as_tensor(w).cuda()

    def peer(values: Any, wanted: Any) -> Any:
        return [part.cpu() for part in peers.logistic(torch, values, wanted, weights.to(values))][1]

    exact = by_slabs(lambda at: peer(same[at].double(), targets[at]), len(x))
    label = f"Logistic gradient, {columns:,} columns"
    compared(label, lambda: logistic(x, labels, w)[1], partial(peer, same, targets), exact, 0.7)


def narrow(ctx: mg.Context, elements: int, columns: int, rate: float) -> None:
    x, same = stored(ctx, (elements // columns, columns), 1)
    w = np.linspace(1, 2, columns, dtype=np.float32)
    exact = sum((part := slab.double()).T @ part for slab in same.chunk(16))
    agree("gram", mg.gram(x), exact.cpu(), 1e-6)
    agree("X @ w", (x @ w).persist()[-999:], x[-999:].compute().astype(np.float64) @ w, 1e-6)
    cells: list[Any] = []
    for moved, way in (
        (x.nbytes + 4 * len(x), lambda: (x @ w).persist()),
        (x.nbytes, lambda: mg.gram(x).compute()),
    ):
        share = moved / (taken := milliseconds(way)) / rate
        cells += [taken, f"{share:.0%}", verdict(share, 0.7, at_least=True)]
    row(str(columns), *cells)


def passes(ctx: mg.Context, rows: int, dtype: str) -> dict[str, float]:
    x = ctx.random((rows, 256), seed=1, dtype=np.float32).astype(dtype).persist()
    labels, w = (x[:, 0] > 0).astype(np.float32).persist(), np.full(256, 0.01, np.float32)
    ways = {
        "`nrm2`": lambda x: float(mg.nrm2(x)),
        "Column mean and variance": lambda x: mg.compute(x.mean(axis=0), x.var(axis=0))[1],
        "Logistic gradient": lambda x: logistic(x, labels, w)[1],
    }
    widened = x.astype(np.float32).persist()
    for label, way in ways.items():
        agree(label, way(x), way(widened))
    return {label: milliseconds(partial(way, x), 31) for label, way in ways.items()}


def run(args: argparse.Namespace) -> None:
    rate, elements = copy_rate(), 256 * args.rows
    with mg.Context(device="cuda") as ctx:
        heading("Work", "mgdense, ms", "Error", "PyTorch, ms", "Error", "Share", "Bar")
        softmax_gradient(ctx, args.rows)
        for columns in (1536, 4096, 8192):
            logistic_gradient(ctx, elements, columns)
        print()
        heading("Columns", "`X @ w`, ms", "Of copy rate", "Bar", "Gram, ms", "Of copy rate", "Bar")
        for columns in (7, 12, 32):
            narrow(ctx, elements, columns, rate)
        print()
        heading("X stored in", "Work", "ms", "Share of float32", "Bar")
        single = passes(ctx, args.rows, "float32")
        for half in ("float16", "bfloat16"):
            for label, taken in passes(ctx, args.rows, half).items():
                share = taken / single[label]
                row(half, label, taken, share, verdict(share, 0.65))
