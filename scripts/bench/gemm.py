"""Products that go to cuBLAS, on one GPU, beside cuBLAS through CuPy and PyTorch."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import cupy as cp
import numpy as np

import mgdense as mg
from scripts.bench import peers
from scripts.bench.timing import agree, finished, heading, in_turns, milliseconds, row, verdict


def side(args: argparse.Namespace) -> int:
    return 16_384 if args.rows >= 8_000_000 else 4096


def square_product(ctx: mg.Context, size: int, dtype: str, precision: Any = "highest") -> float:
    a, b = (ctx.random((size, size), seed=seed, dtype=dtype).persist() for seed in (1, 2))
    product = partial(mg.gemm, a, b, precision=precision)
    expected = a[-8:].compute().astype(np.float64) @ b[:, -64:].compute()
    tolerance = 1e-3 if precision == "tf32" else 1e-5 if dtype == "float32" else 1e-13
    agree("gemm", product()[-8:, -64:], expected, tolerance)
    return milliseconds(lambda: product().persist(), 7)


def peer_ways(a: Any, b: Any, to_host: bool = False) -> list[Callable[[], Any]]:
    ways = [lambda: (a @ b).get() if to_host else finished(a @ b)]
    if find_spec("torch"):
        import torch

        left, right = torch.from_dlpack(a), torch.from_dlpack(b)
        ways.append(lambda: (left @ right).cpu() if to_host else finished(left @ right))
    return ways


def compared(label: str, times: list[float], bar: float) -> None:
    """Our time is the first."""
    ours, theirs = times[0], min(times[1:])
    row(label, ours, theirs, ours / theirs, verdict(ours / theirs, bar))


def tall_products(ctx: mg.Context, rows: int) -> None:
    random = cp.random.default_rng(0).standard_normal
    x, w, y = random((rows, 256), np.float32), random(256, np.float32), random(rows, np.float32)
    ours, weights, targets = ctx.asarray(x, copy=False), w.get(), ctx.asarray(y, copy=False)
    back = 0
    for start in range(0, rows, 500_000):
        part = x[start : start + 500_000].astype(np.float64)
        back = back + y[start : start + 500_000] @ part
    agree("X @ w", (ours @ weights)[-999:], x[-999:].get().astype(np.float64) @ weights)
    agree("X.T @ y", ours.T @ targets, cp.asnumpy(back))
    for label, way, peer, bar in (
        ("`X @ w`", lambda: (ours @ weights).persist(), peer_ways(x, w), 1.15),
        ("`X.T @ y`", lambda: (ours.T @ targets).compute(), peer_ways(x.T, y, True), 1.15),
    ):
        compared(label, in_turns(way, *peer), bar)


def run(args: argparse.Namespace) -> None:
    size, embedded = side(args), {}
    heading("Work", "mgdense, ms", "cuBLAS, ms", "Share", "Bar")
    with mg.Context(device="cuda") as ctx:
        tall_products(ctx, args.rows)
        for dtype in ("float32", "float64"):
            peers.release_memory()
            embedded[dtype] = square_product(ctx, size, dtype)
            a, b = (
                cp.random.default_rng(seed).standard_normal((size, size), dtype) for seed in (1, 2)
            )
            theirs = [milliseconds(way, 7) for way in peer_ways(a, b)]
            compared(f"{size:,} cubed, {dtype}", [embedded[dtype], *theirs], 1.03)
            del a, b
        row(
            f"{size:,} cubed, `tf32`",
            square_product(ctx, size, "float32", "tf32"),
            None,
            None,
            None,
        )
    peers.release_memory()
    print()
    heading("Through a cluster of one worker", "ms", "More than embedded", "Bar")
    with mg.Context.local(1, device="cuda", rmm_pool_size=0.25) as ctx:
        for dtype, alone in embedded.items():
            taken = square_product(ctx, size, dtype)
            row(f"{size:,} cubed, {dtype}", taken, taken - alone, verdict(taken - alone, 30))
