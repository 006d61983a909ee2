"""Quantiles, top-k, sorts, counts and scans, beside the fastest of PyTorch and CuPy."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import cupy as cp
import numpy as np
import torch

import mgdense as mg
from scripts.bench import peers
from scripts.bench.timing import agree, finished, heading, milliseconds, row, verdict

WORKERS, GROUPS = 4, 1000
QUARTILES = [0.25, 0.5, 0.75]


class Work(NamedTuple):
    label: str
    operand: str
    ours: Callable[[mg.Array, mg.Array], Any]
    """Of the operand and the labels."""
    peers: list[Callable[[Any, Any], Any]]
    """Of the same as tensors. The first gives the answer to check."""
    bar: float
    """As a share of the peer's time, or in milliseconds if it is above 2."""
    on_workers: Callable[[float], float] | None = None
    """The bar on several workers, for our embedded time."""


def _quartiles(x: Any, labels: Any) -> Any:
    ranks = [int(q * (len(x) - 1)) for q in QUARTILES]
    return torch.cat([part.T.contiguous().sort().values[:, ranks] for part in x.split(32, 1)]).T


def _medians(x: Any, labels: Any) -> Any:
    return x.T.contiguous().median(1).values


def _group_sums(x: Any, labels: Any) -> Any:
    return torch.zeros(GROUPS, x.shape[1], device="cuda").index_add_(0, labels, x)


def _by_cupy(function: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, _: function(cp.from_dlpack(x))


def _near(embedded: float) -> float:
    return 1.5 * embedded + 10


# PyTorch's median is the lower of the middle two. The passes are the same for either.
# fmt: off
WORKS = [
    Work("Column medians", "X", lambda x, _: np.median(x, axis=0), [_medians], 0.15, _near),
    Work("Three quartiles of each column", "X", lambda x, _: np.quantile(x, QUARTILES, axis=0),
         [_quartiles, _medians], 0.2, _near),
    Work("Top 10 of each row", "X", lambda x, _: mg.topk(x, 10),
         [lambda x, _: x.topk(10).values], 0.1, _near),
    Work("Top 100 of each column", "X", lambda x, _: mg.topk(x, 100, axis=0),
         [lambda x, _: x.topk(100, 0).values, lambda x, _: x.T.contiguous().topk(100)],
         0.05, _near),
    Work("`cumsum(X, axis=0)`", "X", lambda x, _: np.cumsum(x, axis=0),
         [lambda x, _: x.T.contiguous().cumsum(1).T], 12),
    Work("Histogram of X, 256 bins", "X", lambda x, _: np.histogram(x, 256, (-8, 8))[0],
         [lambda x, _: x.histc(256, -8, 8)], 0.4),
    Work(f"Sums in {GROUPS:,} groups", "X", mg.group_reduce, [_group_sums], 0.45, _near),
    Work("Median of v", "v", lambda v, _: np.median(v), [lambda v, _: v.median()], 0.2, _near),
    Work("Top 1,000 of v", "v", lambda v, _: mg.topk(v, 1000),
         [lambda v, _: v.topk(1000).values], 0.35, _near),
    Work("Sort v", "v", lambda v, _: np.sort(v), [_by_cupy(cp.sort), lambda v, _: v.sort()], 1.2,
         lambda embedded: 150),
    Work("Argsort v", "v", lambda v, _: np.argsort(v),
         [lambda v, _: v.argsort(stable=True), _by_cupy(cp.argsort)], 1.3),
    Work("`cumsum(v)`", "v", lambda v, _: np.cumsum(v),
         [lambda v, _: v.cumsum(0), _by_cupy(cp.cumsum)], 1.3),
]
# fmt: on


def _operands(ctx: mg.Context, rows: int) -> Iterator[tuple[str, mg.Array, mg.Array]]:
    labels = (ctx.permutation(rows, seed=0) % GROUPS).persist()
    for name, shape in (("X", (rows, 256)), ("v", rows * 125 // 2)):
        yield name, ctx.random(shape, seed=1, dtype=np.float32).persist(), labels


def _stored(work: Work, operand: mg.Array, labels: mg.Array) -> mg.Array:
    """The first result. Persisting a second would take another pass."""
    result = work.ours(operand, labels)
    return (result[0] if isinstance(result, tuple) else result).persist()


def _timed(work: Work, operand: mg.Array, labels: mg.Array) -> float:
    return milliseconds(partial(_stored, work, operand, labels), 7)


def _against_peers(work: Work, operand: mg.Array, labels: mg.Array) -> float:
    tensors = [torch.from_dlpack(x.to_cupy()) for x in (operand, labels)]
    found, expected = _stored(work, operand, labels), work.peers[0](*tensors)
    end = (slice(-999, None),) * found.ndim
    expected = torch.as_tensor(expected, device="cuda")[end].cpu()
    # The peers add in float32, and take a median's lower neighbour.
    agree(work.label, found[end], expected, 0.05 if "edian" in work.label else 1e-3)
    del found
    peer = min(milliseconds(lambda way=way: finished(way(*tensors)), 3) for way in work.peers)
    peers.release_memory()
    return peer


def run(args: argparse.Namespace) -> None:
    embedded = {}
    heading("Work", "mgdense, ms", "Peer, ms", "Share", "Bar", "Sorted", "Constant", "Bar")
    with mg.Context(device="cuda") as ctx:
        for name, operand, labels in _operands(ctx, args.rows):
            others = [np.sort(operand, axis=0).persist(), np.ones_like(operand).persist()]
            for work in (work for work in WORKS if work.operand == name):
                peer = _against_peers(work, operand, labels)
                embedded[work.label] = ours = _timed(work, operand, labels)
                times = [_timed(work, other, labels) / ours for other in others]
                bar = verdict(ours if work.bar > 2 else ours / peer, work.bar)
                row(work.label, ours, peer, ours / peer, bar, *times, verdict(max(times), 2))
    del operand, labels, others
    print()
    heading(f"On {WORKERS} workers that share the card", "ms", "Embedded, ms", "Bar")
    with mg.Context.local(WORKERS, device="cuda") as ctx:
        for name, operand, labels in _operands(ctx, args.rows):
            for work in WORKS:
                if work.operand == name and work.on_workers:
                    taken, alone = _timed(work, operand, labels), embedded[work.label]
                    row(work.label, taken, alone, verdict(taken, round(work.on_workers(alone), 1)))
