"""Rows that multiply matrices, or hold them in half precision."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import mgdense as mg
from mgdense.cli.selftest.operands import Operands
from mgdense.cli.selftest.operations.row import (
    EXACT,
    ROUNDED,
    SINGLE,
    TF32,
    Operation,
    timed,
)


def _into_blocks(d: Operands) -> Any:
    """The factors are so thin that C stays in place."""
    c = d.x.copy()
    c.assign_gemm(d.y[:, :2], d.y[:2], alpha=2, beta=0.5)
    return c


def _long(d: Operands) -> Any:
    """Its product with a vector is over 16 MiB, too large to be merged in one place."""
    rows, parts = (17 << 20) // np.dtype(d.layout.dtype).itemsize, d.like_y["parts"]
    options: Any = {"dtype": d.layout.dtype, "partition": "cols", "parts": parts}
    return d.ctx.random((rows, parts + 1), seed=3, dist="uniform", **options)


def _summed_in_strips(d: Operands) -> Any:
    return ((a := _long(d)) @ d.w[: a.shape[1]]).persist()[::997]


def _numpy_strips(d: Operands) -> Any:
    return (a := _long(d)[::997].compute()) @ d.w[: a.shape[1]]


def _large_factors(d: Operands) -> Any:
    """Each block's product is large enough for a GPU's tensor cores."""
    a = d.ctx.random((2048 * d.parts, 1024), seed=4, dtype=d.layout.dtype, parts=d.parts)
    return a, np.random.default_rng(5).normal(size=(1024, 4096)).astype(d.layout.dtype)


def _large_product(d: Operands) -> Any:
    return np.matmul(*_large_factors(d)).persist()[::97]


def _numpy_large_product(d: Operands) -> Any:
    a, b = _large_factors(d)
    return a[::97].compute().astype(np.float64) @ b


def _integer_product(d: Operands) -> Any:
    return (d.x * 64).astype(np.int32) @ (d.b * 64).astype(np.int32)


def _halved(half: str, d: Operands) -> Any:
    """By way of float32, since older versions of ml_dtypes always go that way."""
    return d.x.astype(np.float32).astype(half)


def _half_moved(half: str, d: Operands) -> Any:
    x = _halved(half, d)
    if isinstance(x, mg.Array):
        x = x.persist(where="host").repartition(**d.like_y).persist()
    return tuple(part.astype(np.float32) for part in (x[::-3], x[x > 1]))


def _half_summed(half: str, d: Operands) -> Any:
    x = _halved(half, d)
    x = x.persist() if isinstance(x, mg.Array) else x.astype(np.float64)
    return x.sum(axis=0), x.T @ x


def _added_product(d: Operands) -> Any:
    (z := d.v.copy()).assign_gemv(d.x, d.w, alpha=2, beta=0.5)
    return z


# fmt: off
FAMILIES: dict[str, list[Operation]] = {
    "products": [
        Operation("tall times small", ROUNDED, lambda d: d.x @ d.b,
                  covers="Array.__matmul__ np.matmul"),
        Operation("small times wide", ROUNDED, lambda d: d.b.T @ d.x.T, covers="Array.__matmul__"),
        Operation("wide times tall", ROUNDED, lambda d: d.x.T @ d.y, covers="Array.__matmul__"),
        Operation("assign_gemm", ROUNDED, _into_blocks,
                  lambda d: 2 * d.y[:, :2] @ d.y[:2] + 0.5 * d.x, covers="Array.assign_gemm"),
        Operation("summed in strips", ROUNDED, _summed_in_strips, _numpy_strips),
        Operation("in tiles", ROUNDED, lambda d: abs(d.x @ d.y[:400].T).max(axis=1),
                  covers="Array.__matmul__"),
        Operation("tensor cores", ROUNDED, _large_product, _numpy_large_product),
        Operation("tf32", TF32, lambda d: mg.gemm(d.x, d.b, precision="tf32"), lambda d: d.x @ d.b,
                  covers="mg.gemm"),
        Operation("integers", EXACT, _integer_product),
        Operation("gram", ROUNDED, lambda d: mg.gram(d.x), lambda d: d.x.T @ d.x, covers="mg.gram"),
        Operation("vectors", ROUNDED, lambda d: (d.x @ d.w, d.x.T @ d.v)),
        Operation("row pipeline", ROUNDED, lambda d: d.x.T @ (np.tanh(d.x @ d.w) ** 2),
                  covers="Array.__matmul__"),
        Operation("thin pipeline", ROUNDED,
                  lambda d: d.x.T @ (np.tanh(d.x @ np.outer(d.w, d.w[:5] / 9)) ** 2)),
        timed("mg.gemm", ROUNDED, lambda d: mg.gemm(d.square, d.square, d.square, beta=0.5),
              lambda d: d.square @ d.square + 0.5 * d.square),
        timed("mg.gemv", ROUNDED, lambda d: mg.gemv(d.x, d.w), lambda d: d.x @ d.w),
        timed("np.dot Array.dot", ROUNDED, lambda d: np.dot(d.x.T, d.v)),
        timed("Array.assign_gemv", ROUNDED, _added_product, lambda d: 2 * (d.x @ d.w) + 0.5 * d.v),
        timed("np.matmul", ROUNDED, lambda d: d.x.T @ np.tanh(d.x @ d.b), detail="thin pipeline"),
        timed("np.matmul", ROUNDED, lambda d: abs(d.x @ d.y[:512].T) @ d.y[:512], detail="chained"),
    ],
    "half precision": [
        *(
            Operation(f"{half} {name}", tolerance, partial(call, half))
            for name, tolerance, call in [
                ("moved", EXACT, _half_moved), ("summed", SINGLE, _half_summed)
            ]
            for half in ("float16", "bfloat16")
        ),
    ],
}
# fmt: on
