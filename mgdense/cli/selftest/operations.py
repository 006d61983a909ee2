"""The operations that the self-test runs. A new one is a row of `OPERATIONS`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import distance
from sklearn import cluster, linear_model
from sklearn.exceptions import ConvergenceWarning

import mgdense as mg
from mgdense import estimators
from mgdense.cli.selftest.operands import Operands

# The error allowed in each type, relative to the value plus the result's mean magnitude.
EXACT = {"float32": 0.0, "float64": 0.0}
ROUNDED = {"float32": 3e-5, "float64": 1e-11}
SINGLE = dict.fromkeys(ROUNDED, ROUNDED["float32"])
TF32 = {**ROUNDED, "float32": 1e-2}
SOLVED = {"float32": 1e-3, "float64": 1e-8}
ITERATED = {"float32": 3e-3, "float64": 1e-3}

Computation = Callable[[Operands], Any]
FILES = "files"
_FILE_LIBRARIES = {
    "npy": "numpy",
    "zarr": "zarr",
    "parquet": "pyarrow",
    "h5": "h5py",
    "csv": "pyarrow",
}
MISSING_LIBRARIES = {suffix: x for suffix, x in _FILE_LIBRARIES.items() if not find_spec(x)}


class Operation(NamedTuple):
    name: str
    tolerance: dict[str, float]
    ours: Computation
    """Gives a result, or a tuple of results."""
    numpy: Computation | None = None
    """The same from NumPy operands. If it is `None`, `ours` is given those too."""


def _random(dist: Any, d: Operands) -> Any:
    """The reference is the NumPy back end's, on the client: NumPy has no generator by position."""
    return d.ctx.random(d.x.shape, seed=7, dist=dist, dtype=d.layout.dtype, **d.like_x)


def _full(d: Operands) -> Any:
    return d.ctx.full(d.x.shape, 2.5, dtype=d.layout.dtype, **d.like_x).persist()


def _larger(x: Any, y: Any) -> Any:
    return np.maximum(x, y).max(axis=1, keepdims=True)


def _moments(axis: int | None, d: Operands) -> Any:
    return d.x.sum(axis=axis), d.x.std(axis=axis)


def _extremes(axis: int | None, d: Operands) -> Any:
    return d.x.min(axis=axis), d.x.argmax(axis=axis)


def _validity(d: Operands) -> Any:
    report = mg.validate(d.holes)
    return report.nan, report.posinf, report.neginf, np.array(report.first)


def _numpy_validity(d: Operands) -> Any:
    counts = (test(d.holes).sum() for test in (np.isnan, np.isposinf, np.isneginf))
    return *counts, np.argwhere(~np.isfinite(d.holes))[0]


def _listed_rows(d: Operands) -> Any:
    return d.x[np.random.default_rng(1).integers(len(d.x), size=d.parts + 20)]


def _assigned(d: Operands) -> Any:
    z = d.x.copy()
    z[3:-3, 1:-1] = d.y[3:-3, 1:-1]
    z[z < 0] = 0
    return z


def _through_an_index(d: Operands) -> Any:
    index, z = (d.v * 2**20).astype(np.int64) % len(d.x), d.x.copy()
    z[index] = d.y
    return z, d.x[index]


def _axpy(d: Operands) -> Any:
    (z := d.x.copy()).axpy(2, d.x, z)
    return z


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


def _from_host_memory(d: Operands) -> Any:
    x = d.x.persist(where="host")
    return x.sum(axis=0), x.T @ x, x[::7], x.persist(where="gpu")


def _medians(d: Operands) -> Any:
    return (*(np.median(d.x, axis) for axis in (None, 0, 1)), np.nanquantile(d.holes, [0.1, 0.7]))


def _top(d: Operands) -> Any:
    if isinstance(d.x, mg.Array):
        return tuple(part for axis in (0, 1) for part in mg.topk(d.x, 9, axis=axis))
    orders = [(np.argsort(-d.x, axis, kind="stable").take(range(9), axis), axis) for axis in (0, 1)]
    return tuple(x for at in orders for x in (np.take_along_axis(d.x, *at), at[0]))


def _sorts(d: Operands) -> Any:
    return np.sort(d.x, axis=0), np.sort(d.x, axis=1), np.argsort(np.floor(d.v), kind="stable")


def _counts(d: Operands) -> Any:
    distinct = np.unique(np.floor(d.x), return_counts=True)
    return *distinct, np.histogram(d.x, 64, (-4, 4))[0], np.bincount(np.digitize(d.v, [0, 1]))


def _groups(d: Operands) -> Any:
    labels = np.digitize(d.v, [0, 1, 2])
    if isinstance(d.x, mg.Array):
        return mg.group_reduce(d.x, labels, "var")
    return np.stack([d.x[labels == label].var(axis=0) for label in range(4)])


def _nearest(d: Operands) -> Any:
    if isinstance(d.x, mg.Array):
        return tuple(mg.neighbors(d.x, d.y[:count], k=3)[1] for count in (5, 99))
    order = np.argsort(distance.cdist(d.y[:99], d.x))[:, :3]
    return order[:5], order


def _close_pairs(d: Operands) -> Any:
    radius = 0.9 * len(d.w) ** 0.5
    if isinstance(d.x, mg.Array):
        return *mg.pairs_within(d.x[::16], radius)[:2], mg.duplicated(d.x[::16], radius)
    inside = np.triu(distance.cdist(d.x[::16], d.x[::16]) <= radius, 1)
    return *np.nonzero(inside), inside.any(axis=0)


def _clusters(kind: Any, d: Operands) -> Any:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # one step is meant
        return kind(4, init=d.x[:4], n_init=1, max_iter=1).fit(d.x).cluster_centers_


def _qr(d: Operands) -> Any:
    q, r = mg.linalg.qr(d.x)
    return r, q @ r


def _cg(d: Operands) -> Any:
    a = d.ctx.asarray(mg.gram(d.x).compute(), **d.like_x)
    return mg.linalg.cg(a, d.w, rtol=SOLVED[d.layout.dtype] / 20).x


def _diagonals(d: Operands) -> Any:
    return np.diag(d.x, -5), np.triu(d.x, -99), np.diag(d.v[:99], 1), np.outer(d.v, d.w)


def _square_problems(d: Operands) -> Any:
    a = d.x.T @ d.x
    return np.linalg.solve(a, d.w), np.linalg.cholesky(a), np.linalg.eigh(a).eigenvalues


def _logistic(kind: Any, d: Operands, **options: Any) -> Any:
    return kind(**options).fit(d.x, d.v > 1).coef_


def _round_trip(suffix: str, d: Operands) -> Any:
    assert d.folder is not None
    mg.write(d.x[::8], path := d.folder / f"{d.layout.partition}.{suffix}")
    return d.ctx.read(path, dtype=d.layout.dtype, **d.like_x)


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


# fmt: off
OPERATIONS: dict[str, list[Operation]] = {
    "creation": [
        Operation("asarray", EXACT, lambda d: d.x),
        Operation("full", EXACT, _full, lambda d: np.full(d.x.shape, 2.5)),
        Operation("normal random", ROUNDED, partial(_random, "normal")),
        Operation("uniform random", ROUNDED, partial(_random, "uniform")),
    ],
    "elementwise": [
        Operation("functions", ROUNDED, lambda d: np.exp(-d.x) + np.sqrt(abs(d.x)) * np.sin(d.x)),
        Operation("broadcasts", ROUNDED, lambda d: (d.x - d.w) * d.v[:, None]),
        Operation("two layouts", EXACT, lambda d: np.where(d.x > d.y, d.x, d.y)),
        Operation("integers", EXACT, lambda d: (d.x * 64).astype(np.int32) // 3),
        Operation("map_blocks", EXACT, lambda d: d.x.map_blocks(np.negative), lambda d: -d.x),
        Operation("arange and eye", EXACT,
                  lambda d: d.ctx.eye(len(d.x), len(d.w), 1, **d.like_x) * d.ctx.arange(len(d.w)),
                  lambda d: np.eye(len(d.x), len(d.w), 1) * np.arange(len(d.w))),
        Operation("diagonals and outer", ROUNDED, _diagonals),
        Operation("roll and stack", EXACT, lambda d: np.stack([np.roll(d.x, 99)[:, 1], d.v], 1)),
        Operation("map_rows", EXACT, lambda d: d.x.map_rows(_larger, d.y, width=1),
                  lambda d: _larger(d.x, d.y)),
    ],
    "reductions": [
        Operation(f"{name}, axis {axis}", tolerance, partial(call, axis))
        for name, tolerance, call in [
            ("sum and std", ROUNDED, _moments), ("min and argmax", EXACT, _extremes)
        ]
        for axis in (None, 0, 1)
    ],
    "norms and validity": [
        Operation("vdot", ROUNDED, lambda d: mg.vdot(d.x, d.y), lambda d: np.vdot(d.x, d.y)),
        Operation("norms", ROUNDED, lambda d: (mg.nrm1(d.x), mg.nrm2(d.x), mg.nrm_max(d.x)),
                  lambda d: (abs(d.x).sum(), np.linalg.norm(d.x), abs(d.x).max())),
        Operation("validate", EXACT, _validity, _numpy_validity),
    ],
    "compaction": [
        Operation("drop_nonfinite", EXACT, lambda d: mg.drop_nonfinite(d.holes),
                  lambda d: d.holes[np.isfinite(d.holes).all(axis=1)]),
        Operation("copy_if", EXACT, lambda d: mg.copy_if(d.x, lambda x: x > 1),
                  lambda d: d.x[d.x > 1]),
    ],
    "order and counts": [
        Operation("quantiles", ROUNDED, _medians),
        Operation("topk", EXACT, _top),
        Operation("sorts", EXACT, _sorts),
        Operation("counts", EXACT, _counts),
        Operation("group_reduce", ROUNDED, _groups),
        Operation("cumsum", ROUNDED, lambda d: (d.x.cumsum(axis=0), d.x.cumsum(axis=1))),
    ],
    "distances": [
        Operation("neighbors", EXACT, _nearest),
        Operation("pairs_within", EXACT, _close_pairs),
        Operation("cdist", ROUNDED, lambda d: mg.cdist(d.x, d.y[:9]),
                  lambda d: distance.cdist(d.x, d.y[:9])),
    ],
    "indexing and updates": [
        Operation("slices", EXACT, lambda d: d.x[::-3, 1::2]),
        Operation("listed rows", EXACT, _listed_rows),
        Operation("assignment", EXACT, _assigned),
        Operation("gather and scatter", EXACT, _through_an_index),
        Operation("shuffle", EXACT, lambda d: mg.shuffle(d.x, seed=1),
                  lambda d: d.x[mg.Context(device="cpu").permutation(len(d.x), seed=1).compute()]),
        Operation("reshape", EXACT, lambda d: d.y.reshape(len(d.w), -1).ravel("F")),
        Operation("axpy", ROUNDED, _axpy, lambda d: 3 * d.x),
    ],
    "repartition": [
        Operation("the other way", EXACT, lambda d: d.x.repartition(**d.like_y).persist(),
                  lambda d: d.x),
        Operation("other parts", EXACT, lambda d: d.x.repartition(parts=d.parts + 1).persist(),
                  lambda d: d.x),
        Operation("host memory", ROUNDED, _from_host_memory,
                  lambda d: (d.x.sum(axis=0), d.x.T @ d.x, d.x[::7], d.x)),
        Operation("concatenate", EXACT, lambda d: np.concatenate([d.x, d.y])),
    ],
    "products": [
        Operation("tall times small", ROUNDED, lambda d: d.x @ d.b),
        Operation("small times wide", ROUNDED, lambda d: d.b.T @ d.x.T),
        Operation("wide times tall", ROUNDED, lambda d: d.x.T @ d.y),
        Operation("assign_gemm", ROUNDED, _into_blocks,
                  lambda d: 2 * d.y[:, :2] @ d.y[:2] + 0.5 * d.x),
        Operation("summed in strips", ROUNDED, _summed_in_strips, _numpy_strips),
        Operation("in tiles", ROUNDED, lambda d: abs(d.x @ d.y[:400].T).max(axis=1)),
        Operation("tensor cores", ROUNDED, _large_product, _numpy_large_product),
        Operation("tf32", TF32, lambda d: mg.gemm(d.x, d.b, precision="tf32"), lambda d: d.x @ d.b),
        Operation("integers", EXACT, _integer_product),
        Operation("gram", ROUNDED, lambda d: mg.gram(d.x), lambda d: d.x.T @ d.x),
        Operation("vectors", ROUNDED, lambda d: (d.x @ d.w, d.x.T @ d.v)),
        Operation("row pipeline", ROUNDED, lambda d: d.x.T @ (np.tanh(d.x @ d.w) ** 2)),
        Operation("thin pipeline", ROUNDED,
                  lambda d: d.x.T @ (np.tanh(d.x @ np.outer(d.w, d.w[:5] / 9)) ** 2)),
    ],
    "half precision": [
        Operation(f"{half} {name}", tolerance, partial(call, half))
        for name, tolerance, call in [
            ("moved", EXACT, _half_moved), ("summed", SINGLE, _half_summed)
        ]
        for half in ("float16", "bfloat16")
    ],
    "solvers": [
        Operation("qr", SOLVED, _qr, lambda d: (np.linalg.cholesky(d.x.T @ d.x).T, d.x)),
        Operation("svd", SOLVED, lambda d: mg.linalg.svd(d.x)[1],
                  lambda d: np.linalg.svd(d.x, compute_uv=False)),
        Operation("lstsq", SOLVED, lambda d: mg.linalg.lstsq(d.x, d.v).x,
                  lambda d: np.linalg.lstsq(d.x, d.v)[0]),
        Operation("np.linalg", SOLVED, _square_problems),
        Operation("cov and corrcoef", ROUNDED, lambda d: (np.cov(d.x.T), np.corrcoef(d.x.T))),
        Operation("cg", SOLVED, _cg, lambda d: np.linalg.solve(d.x.T @ d.x, d.w)),
    ],
    "estimators": [
        Operation("StandardScaler", ROUNDED,
                  lambda d: estimators.StandardScaler().fit_transform(d.x),
                  lambda d: (d.x - d.x.mean(axis=0)) / d.x.std(axis=0)),
        Operation("Ridge", SOLVED, lambda d: estimators.Ridge().fit(d.x, d.v).coef_,
                  lambda d: linear_model.Ridge().fit(d.x, d.v).coef_),
        Operation("PCA", SOLVED, lambda d: estimators.PCA(3).fit(d.x).explained_variance_,
                  lambda d: np.linalg.eigvalsh(np.cov(d.x.T))[:-4:-1]),
        Operation("KMeans", ROUNDED, partial(_clusters, estimators.KMeans),
                  partial(_clusters, cluster.KMeans)),
        Operation("LogisticRegression", ITERATED,
                  partial(_logistic, estimators.LogisticRegression, tol=1e-6),
                  partial(_logistic, linear_model.LogisticRegression, tol=1e-9,
                          solver="newton-cholesky")),
    ],
    FILES: [
        Operation(f".{suffix}", EXACT, partial(_round_trip, suffix), lambda d: d.x[::8])
        for suffix in _FILE_LIBRARIES if suffix not in MISSING_LIBRARIES
    ],
}
# fmt: on
