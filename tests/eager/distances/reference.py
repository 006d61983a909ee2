"""Brute force in float64, and data on which a screen in low precision goes wrong."""

import numpy as np
from scipy.spatial.distance import cdist

METRICS = ["euclidean", "cosine", "inner"]


def brute_force(queries, rows, metric):
    queries, rows = (np.asarray(x).astype(np.float64) for x in (queries, rows))
    if metric == "euclidean":
        return cdist(queries, rows)
    # Not by BLAS, whose sums for equal rows may differ.
    products = np.stack([(rows * query).sum(axis=1) for query in queries])
    if metric == "inner":
        return -products
    squares = np.outer((queries**2).sum(axis=1), (rows**2).sum(axis=1))
    return np.clip(1 - products / np.sqrt(np.where(squares, squares, 1)), 0, 2)


def check_neighbors(found, rows, queries, k, metric):
    distances, indices = (x.compute() for x in found)
    everything = brute_force(rows if queries is None else queries, rows, metric)
    if queries is None:
        np.fill_diagonal(everything, np.inf)
    order = np.argsort(everything, kind="stable")[:, :k]
    expected = np.take_along_axis(everything, order, 1)
    assert indices.dtype == np.int64 and indices.shape == distances.shape == order.shape
    # Only float64's own rounding may choose another row, and never between rows that tie.
    noise = 1e-14 * (1 if metric == "cosine" else abs(expected))
    gaps = abs(np.take_along_axis(everything, indices, 1) - expected)
    assert (gaps <= noise).all()
    assert (indices == order)[~(gaps > 0).any(axis=1)].all() or metric == "cosine"
    assert (np.diff(np.sort(indices)) > 0).all()
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(distances, expected.astype(distances.dtype), 2e-7, 1e-14)


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def hard(kind, count, width=40):
    a, rng = normal((count, width)), np.random.default_rng(1)
    if kind == "far from the origin":
        a += 3000
    elif kind == "tight clusters far apart":
        a = a * 1e-3 + 1e3 * normal((5, width), seed=2)[np.arange(count) * 5 // count]
    elif kind == "masses of duplicates":
        a = a[rng.integers(3, size=count)]
    elif kind == "a grid with ties":
        a = rng.integers(-1, 2, (count, width)).astype(np.float32)
        a[:, 5:] = 0
    elif kind == "outliers":
        a[::97] *= 1e30
        a[5::89] *= 1e-30
    elif kind == "mixed units":
        a *= np.logspace(-12, 12, width, dtype=np.float32)
    elif kind == "denormals":
        a *= np.float32(1e-41)
    elif kind == "near the largest":
        a = np.clip(a, -3, 3) * np.float32(1e38)
    elif kind == "drifting":
        a += np.linspace(100, 0, count, dtype=np.float32)[:, None]
    elif kind == "one bit apart":
        a = (a[:1].view(np.int32) + rng.integers(-1, 2, a.shape, np.int32)).view(np.float32)
    elif kind == "float64 beyond float32":
        a = 1e60 + 1e50 * a.astype(np.float64)
    return a


HARD = [
    "far from the origin",
    "tight clusters far apart",
    "masses of duplicates",
    "a grid with ties",
    "outliers",
    "mixed units",
    "denormals",
    "near the largest",
    "drifting",
    "one bit apart",
    "float64 beyond float32",
]
