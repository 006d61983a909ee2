"""Neighbours and k-means beside PyTorch and flashlib, with each one's share of wrong answers."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

import mgdense as mg
from mgdense.estimators import KMeans
from scripts.bench import peers
from scripts.bench.timing import finished, heading, milliseconds, row, verdict

if HAS_FLASHLIB := bool(find_spec("flashlib")):
    import flashlib

QUERIES, K, CENTRES, STEPS, OFFSET, WORKERS = 4096, 10, 1024, 10, 30, 4
_CHECKED, _CHECKED_LABELS, _SLAB = 1024, 200_000, 1 << 28
COLUMNS = ("mgdense, ms", "Wrong", "PyTorch, ms", "Wrong", "flashlib, ms", "Wrong", "Share", "Bar")


def points(ctx: mg.Context, shape: Any, seed: int, dtype: str, offset: float = 0) -> mg.Array:
    return (ctx.random(shape, seed=seed, dtype=np.float32) + offset).astype(dtype).persist()


def tensor(x: Any) -> Any:
    return torch.from_dlpack(x.to_cupy()) if isinstance(x, mg.Array) else x


def torch_neighbors(x: Any, q: Any, k: int) -> Any:
    values, indices, step = [], [], max(_SLAB * 4 // (len(q) * x.element_size()), k)
    for start in range(0, len(x), step):
        part = x[start : start + step]
        scores = torch.addmm(torch.linalg.vector_norm(part, dim=1) ** 2, q, part.T, alpha=-2)
        best = scores.topk(min(k, len(part)), largest=False)
        values.append(best.values), indices.append(best.indices + start)
    return torch.cat(indices, 1).gather(1, torch.cat(values, 1).topk(k, largest=False).indices)


def torch_labels(x: Any, centres: Any) -> Any:
    squares = (centres**2).sum(1)
    parts = x.split(_SLAB // len(centres))
    return torch.cat([torch.addmm(squares, part, centres.T, alpha=-2).argmin(1) for part in parts])


def torch_kmeans(x: Any, centres: Any, steps: int) -> Any:
    for _ in range(steps):
        labels, sums = torch_labels(x, centres), torch.zeros_like(centres, dtype=torch.float32)
        for part, own in zip(x.split(1 << 20), labels.split(1 << 20), strict=True):
            sums.index_add_(0, own, part.float())
        sizes = torch.bincount(labels, minlength=len(centres)).clamp(min=1)
        centres = (sums / sizes[:, None]).to(x.dtype)
    return labels


def judge(x: Any, q: Any, k: int) -> Callable[[Any], float]:
    """The share of these queries for which an answer has a row beyond the k-th, in float64."""
    q, centre, step, best = q.double(), x[:1000].double().mean(0), _SLAB // max(q.shape), []
    for start in range(0, len(x), step):
        part = x[start : start + step].double() - centre
        best.append(torch_neighbors(part, q - centre, min(k, len(part))) + start)

    def squares(indices: Any) -> Any:
        return torch.stack([((x[j].double() - q) ** 2).sum(1) for j in indices.T], 1)

    last = squares(torch.cat(best, 1)).kthvalue(k).values

    def share(found: Any) -> float:
        found = tensor(found)[: len(q)].long().reshape(len(q), k)
        repeats = (found.sort().values.diff() == 0).any(1)
        return float(((squares(found).amax(1) > last * (1 + 1e-12)) | repeats).double().mean())

    return share


def compared(label: str, ways: list[Any], wrong: list[float | None], bar: float) -> float:
    if wrong[0]:
        raise SystemExit(f"{label}: {wrong[0]:.2%} of the answers are wrong")
    ours = milliseconds(ways[0], 9)
    times = [way and milliseconds(lambda way=way: finished(way()), 5, 0.2) for way in ways[1:]]
    share = ours / min(filter(None, times))
    pairs = zip((ours, *times), wrong, strict=True)
    cells = (x for taken, bad in pairs for x in (taken, None if bad is None else f"{bad:.2%}"))
    row(label, *cells, share, verdict(share, bar) if bar else None)
    peers.release_memory()
    return ours


def searched(
    ctx: mg.Context, label: str, x: mg.Array, count: int, bar: float, **data: Any
) -> float:
    k, offset = data.get("k", K), data.get("offset", 0)
    q = points(ctx, (count, x.shape[1]), 2, x.dtype.name, offset)
    rows, queries = tensor(x), tensor(q)
    ways = [
        lambda: mg.neighbors(x, q, k=k)[1],
        partial(torch_neighbors, rows, queries, k),
        (lambda: flashlib.flash_knn(queries, rows, k)[1]) if HAS_FLASHLIB and bar else None,
    ]
    share = judge(rows, queries[:_CHECKED], k)
    return compared(label, ways, [way and share(way()) for way in ways], bar)


def clustered(label: str, x: mg.Array, bar: float) -> float:
    """What is judged is the first assignment, which starts from the same centres for all."""
    rows, first = tensor(x), x[:CENTRES].compute().astype(np.float32)
    centres, model = rows[:CENTRES].clone(), KMeans(CENTRES, init=first, max_iter=STEPS, tol=0)

    def theirs(steps: int) -> Any:
        return flashlib.flash_kmeans(
            rows, CENTRES, max_iters=steps, init_centroids=centres.clone()
        )[0]

    ways = [partial(model.fit, x), partial(torch_kmeans, rows, centres, STEPS)]
    ways.append(partial(theirs, STEPS) if HAS_FLASHLIB else None)
    share = judge(centres, rows[:_CHECKED_LABELS], 1)
    wrong = [share(mg.neighbors(first, x, k=1)[1]), share(torch_labels(rows, centres))]
    fitted = torch.as_tensor(model.fit(x).cluster_centers_, device="cuda")
    wrong[0] += judge(fitted, rows[:_CHECKED_LABELS], 1)(model.labels_)
    return compared(label, ways, [*wrong, share(theirs(1)) if HAS_FLASHLIB else None], bar)


def main_table(ctx: mg.Context, rows: int, offset: float) -> dict[str, float]:
    heading(f"With {offset} added" if offset else "Work", *COLUMNS)
    times = {}
    for dtype, bars in (("float32", (0.75, 0.9)), ("bfloat16", (1.15, 1.4))):
        x = points(ctx, (rows, 256), 1, dtype, offset)
        for count, bar in ((QUERIES, bars[0]), (16, 0.7))[: 1 + (dtype == "float32")]:
            label = f"{K} neighbours of {count:,} queries, {dtype}"
            times[label] = searched(ctx, label, x, count, bar, offset=offset)
        label = f"{STEPS} k-means steps, {CENTRES:,} centres, {dtype}"
        times[label] = clustered(label, x, bars[1])
    print()
    return times


def other_shapes(ctx: mg.Context, rows: int) -> None:
    heading("Work", *COLUMNS)
    for count, width, k in ((rows, 32, K), (rows // 6, 1536, K), (rows, 256, 128)):
        x, label = points(ctx, (count, width), 1, "float32"), f"{count:,} x {width:,}, k = {k}"
        searched(ctx, label, x, QUERIES, 0, k=k)
    x = points(ctx, (rows // 8, 256), 1, "float32")
    own = torch.arange(_CHECKED, device="cuda")[:, None]
    found = torch.cat([own, tensor(mg.neighbors(x, k=K)[1])[:_CHECKED]], 1)
    wrong = judge(same := tensor(x), same[:_CHECKED], K + 1)(found)
    taken = milliseconds(lambda: mg.neighbors(x, k=K))
    row(f"{len(x):,} x 256 against itself", taken, f"{wrong:.2%}", *[None] * 6)
    print()


def run(args: argparse.Namespace) -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)  # k-means is cut short on purpose
    with mg.Context(device="cuda") as ctx:
        near, far = (main_table(ctx, args.rows, offset) for offset in (0, OFFSET))
        other_shapes(ctx, args.rows)
    peers.release_memory()
    heading("Work", "Times as long", "Bar")
    for label, taken in near.items():
        row(f"{label}, with {OFFSET} added", far[label] / taken, verdict(far[label] / taken, 1.3))
    with mg.Context.local(WORKERS, device="cuda") as ctx:
        x = points(ctx, (args.rows, 256), 1, "float32")
        q = points(ctx, (QUERIES, 256), 2, "float32")
        label, alone = next(iter(near.items()))
        times = milliseconds(lambda: mg.neighbors(x, q, k=K), 9) / alone
        row(f"{label}, on {WORKERS} workers that share the card", times, verdict(times, 1.3))
