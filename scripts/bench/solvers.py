"""Whole fits and factorizations, beside the same SciPy optimizer and `dask.array`'s own."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cupy as cp
import dask
import dask.array as da
import numpy as np
import scipy.optimize
from cupy_backends.cuda.libs.cusolver import CUSOLVERError
from distributed import Client, wait

import mgdense as mg
from mgdense.estimators import PCA, LogisticRegression
from scripts.bench.dask_peer import CHUNK_COUNTS, renamed
from scripts.bench.peers import installed
from scripts.bench.timing import agree, heading, milliseconds, row, verdict

COLUMNS = 256
TRUTH = np.random.default_rng(0).standard_normal(COLUMNS).astype(np.float32) / 8
Loss = Callable[[Any, float], tuple[Any, Any, Any]]


def mixing(condition: float) -> Any:
    """Correlates normal columns to this condition number, with a mean variance of 1."""
    rotation = np.linalg.qr(np.random.default_rng(1).standard_normal((COLUMNS, COLUMNS))).Q
    sizes = np.geomspace(1, 1 / condition, COLUMNS)
    return (rotation * sizes / np.sqrt(np.mean(sizes**2)) @ rotation.T).astype(np.float32)


def problem(ctx: mg.Context, rows: int, condition: float) -> tuple[mg.Array, mg.Array, mg.Array]:
    """A matrix, labels drawn from a logistic model, and an exact linear target."""
    x = (ctx.random((rows, COLUMNS), seed=1, dtype=np.float32) @ mixing(condition)).persist()
    target = (x @ TRUTH).persist()
    draws = ctx.random(rows, seed=2, dist="uniform", parts=x.parts)
    return x, (draws < mg.sigmoid(target + 0.5)).astype(np.float32).persist(), target


def peer_fit(loss: Loss, rows: int, goal: float) -> int:
    """Runs L-BFGS with our settings until it reaches our objective, and counts its evaluations."""

    def objective(point: Any) -> tuple[float, Any]:
        w = point[:-1]
        value, by_w, by_b = loss(w.astype(np.float32), float(point[-1]))
        return (float(value) + w @ w / 2) / rows, np.append(by_w + w, by_b) / rows

    def stop(intermediate_result: Any) -> None:
        if intermediate_result.fun <= goal * (1 + 2e-7):
            raise StopIteration

    options = {"maxcor": 25, "ftol": 0, "gtol": 0, "maxiter": 200}
    result = scipy.optimize.minimize(
        objective,
        np.zeros(COLUMNS + 1),
        jac=True,
        method="L-BFGS-B",
        callback=stop,
        options=options,
    )
    agree("the peer's objective", result.fun, goal, 1e-6)
    return int(result.nfev)


def our_fit(x: mg.Array, labels: mg.Array) -> tuple[float, float]:
    model = LogisticRegression().fit(x, labels)
    agree("the coefficients", model.coef_[0], TRUTH, 0.05 * np.sqrt(8e6 / len(x)))
    print(f"Our fit took {model.n_iter_[0]} steps.")
    return milliseconds(lambda: LogisticRegression().fit(x, labels), 9), model.loss_curve_[-1]


def embedded(rows: int) -> None:
    with mg.Context(device="cuda") as ctx:
        x, labels, _ = problem(ctx, rows, 10)
        ours, goal = our_fit(x, labels)
        spoilt = x.copy()
        spoilt[0, 0] = 999_999 * (2 * labels[0] - 1) * np.sign(TRUTH[0])
        with_outlier = our_fit(spoilt.persist(), labels)[0]
        theirs = np.nan
        if "PyTorch" in installed():
            import torch

            a, y = torch.from_dlpack(x), torch.from_dlpack(labels)

            def loss(w: Any, b: float) -> tuple[Any, Any, Any]:
                z = a @ torch.from_numpy(w).cuda() + b
                errors = torch.sigmoid(z) - y
                value = torch.nn.functional.binary_cross_entropy_with_logits(z, y, reduction="sum")
                packed = torch.cat((errors @ a, errors.sum()[None], value[None])).cpu().numpy()
                return packed[-1], packed[:-2], packed[-2]

            print(f"PyTorch took {peer_fit(loss, rows, goal)} evaluations.\n")
            theirs = milliseconds(lambda: peer_fit(loss, rows, goal), 9)
    heading("Embedded", "mgdense, ms", "PyTorch, ms", "Share", "Bar")
    row("Logistic fit", ours, theirs, ours / theirs, verdict(ours / theirs, 0.75))
    row("The same with one outlier", with_outlier, None, None, None)


def dask_times(client: Client, arrays: tuple[mg.Array, ...], goal: float | None) -> list[float]:
    """The best times of the fit, `lstsq` and `svd`, over the chunkings."""
    best = [np.inf] * 3
    for count in CHUNK_COUNTS:
        x, y, target = client.persist([v.repartition(parts=count).to_dask() for v in arrays])
        wait([x, y, target])

        def loss(w: Any, b: float, x: Any = x, y: Any = y) -> Any:
            z = renamed(x) @ cp.asarray(w) + b
            errors = 1 / (1 + da.exp(-z)) - y
            sums = ((da.logaddexp(0, z) - y * z).sum(), x.T @ errors, errors.sum())
            return [cp.asnumpy(value) for value in dask.compute(*sums)]

        ways = [
            lambda x=x, loss=loss: goal and peer_fit(loss, len(x), goal),
            lambda x=x, target=target: da.linalg.lstsq(renamed(x), target)[0].compute(),
            lambda x=x: dask.compute(*da.linalg.svd(renamed(x), coerce_signs=False)[1:]),
        ]
        for number, way in enumerate(ways):
            with suppress(MemoryError, CUSOLVERError):  # its SVD refuses a single chunk this tall
                best[number] = min(best[number], milliseconds(way, 2))
    return best


def on_a_cluster(args: argparse.Namespace) -> None:
    lines = []
    with mg.Context.local(1, device="cuda") as ctx:
        for name, condition, bar in (("well", 10, 8), ("ill", 1e6, 1)):
            x, labels, target = arrays = problem(ctx, args.rows, condition)
            fit, goal = our_fit(x, labels) if name == "well" else (None, None)
            agree(
                "lstsq",
                mixing(condition) @ mg.linalg.lstsq(x, target).x.compute(),
                mixing(condition) @ TRUTH,
                1e-4,
            )
            spectrum = np.linalg.svd(mixing(condition), compute_uv=False)
            agree("PCA", PCA(10).fit(x).explained_variance_, spectrum[:10] ** 2, 0.02)
            solve = milliseconds(lambda x=x, target=target: mg.linalg.lstsq(x, target), 7)
            components = milliseconds(lambda x=x: PCA(10).fit(x), 7)
            theirs = [np.nan] * 3 if args.no_dask else dask_times(ctx.client, arrays, goal)
            lines += [("Logistic fit", fit, theirs[0], 10)] * (fit is not None)
            lines.append((f"`lstsq`, {name}-conditioned", solve, theirs[1], bar))
            lines.append((f"`PCA(10)`, {name}-conditioned", components, theirs[2], bar))
            del x, labels, target, arrays
    heading("On a cluster", "mgdense, ms", "`dask.array`, ms", "Times faster", "Bar")
    for label, ours, peer, bar in lines:
        row(label, ours, peer, peer / ours, verdict(peer / ours, bar, at_least=True))


def run(args: argparse.Namespace) -> None:
    on_a_cluster(args)
    print()
    embedded(args.rows)
