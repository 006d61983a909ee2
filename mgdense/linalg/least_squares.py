"""Least squares, with or without a ridge."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from numpy.typing import DTypeLike

from mgdense.array import Array
from mgdense.functions import compute, nrm2
from mgdense.linalg.inputs import beside_rows, real_matrix, replicated, require_finite
from mgdense.linalg.triangle import (
    Small,
    check_size,
    column_norms,
    condition,
    normal_solve,
    reduced,
)

_EPS = float(np.finfo(np.float64).eps)
_MOST_REFINED_CONDITION = 1e7
_ESTIMATE_MARGIN = 10


class LstsqResult(NamedTuple):
    x: Array
    residual_norm: Any
    """A float, or a NumPy vector with one norm for each right-hand side."""
    rank: int


class Solution(NamedTuple):
    x: Small
    rank: int
    r: Small
    """The triangular factor of the matrix, or of its transpose if it is wider than tall."""


def lstsq(X: Array, y: Any, *, rcond: float | None = None) -> LstsqResult:
    """The `x` of least norm among those that minimize `X @ x - y`. Runs at the call.

    `y` is a vector or a matrix of right-hand sides, and `x` is replicated. With each column of X
    scaled to norm 1, singular values under `rcond` times the largest count as zero.

    >>> X = ctx.random((1000, 8), seed=0)
    >>> mg.linalg.lstsq(X, X @ np.ones(8)).rank
    8
    """
    x = real_matrix(X, "lstsq")
    check_size(x, "lstsq")
    if rcond is not None and not rcond >= 0:
        raise ValueError(f"rcond must be 0 or more, or None, got {rcond!r}")
    b = beside_rows(x, y, "y")
    dtype = np.result_type(x.dtype, b.dtype if b.dtype.kind == "f" else x.dtype)
    wide, sides = x.astype(np.float64), (b if b.ndim == 2 else b[:, None]).astype(np.float64)
    rcond = default_rcond(x.shape, x.dtype) if rcond is None else rcond
    found, rank, r = solve(wide, sides, dtype, rcond)
    found = found.astype(dtype).astype(np.float64)
    residual = sides - wide @ found
    refines = dtype == np.float64 and rank == x.shape[1] > 0
    refines = refines and condition(r) < _MOST_REFINED_CONDITION
    norms, slope = compute(
        nrm2(residual[:, 0]) if b.ndim == 1 else nrm2(residual, axis=0),
        wide.T @ residual if refines else None,
    )
    if refines and np.isfinite(slope).all():
        found += normal_solve(r, slope)
    solution = replicated(x.astype(dtype), found if b.ndim == 2 else found[:, 0])
    return LstsqResult(solution, norms if b.ndim == 2 else float(norms), rank)


def default_rcond(shape: tuple[int, ...], precision: DTypeLike) -> float:
    """Just above the data's own rounding, and that of factoring it in float64."""
    factoring = 8 * _EPS * max(min(shape), math.sqrt(max(shape)))
    return max(2 * float(np.spacing(np.ones((), precision))), factoring)


def solve(
    x: Array, y: Array, precision: DTypeLike, rcond: float, offsets: Small | None = None
) -> Solution:
    """`offsets` are norms that centring took off the columns: their rounding is still there."""
    if len(x) < x.shape[1]:
        return _solve_wide(x, y, precision, rcond, None)
    r, c = reduced(x, y, precision)
    norms = column_norms(r)
    scales = norms if offsets is None else np.hypot(norms, offsets)
    if not r.size:
        return Solution(c, 0, r)
    if condition(r) * (scales / norms).max() * rcond * _ESTIMATE_MARGIN < 1:
        return Solution(scipy.linalg.solve_triangular(r, c), len(r), r)
    u, s, vt = np.linalg.svd(r / scales)
    rank = int((s > rcond * (s[0] if offsets is None else max(s[0], 1))).sum())
    if rank == len(r):
        return Solution(scipy.linalg.solve_triangular(r, c), rank, r)
    found = vt[:rank].T @ (u[:, :rank].T @ c / s[:rank, None]) / scales[:, None]
    # Unscaled, the rounding in a null vector could outweigh its real entries.
    null = np.where(np.abs(vt[rank:]) > rcond, vt[rank:], 0).T / scales[:, None]
    basis = np.linalg.qr(null).Q
    return Solution(found - basis @ (basis.T @ found), rank, r)


def solve_ridge(x: Array, y: Array, precision: DTypeLike, rcond: float, alpha: Small) -> Small:
    """With `alpha[j]` times the squared norm added for column `j` of `y`."""
    if len(x) < x.shape[1]:
        return _solve_wide(x, y, precision, rcond, alpha).x
    r, c = reduced(x, y, precision)
    found = np.empty_like(c)
    for value in np.unique(alpha):
        q, triangle = np.linalg.qr(np.vstack((r, np.sqrt(value) * np.eye(len(r)))))
        projected = q[: len(r)].T @ c[:, alpha == value]
        found[:, alpha == value] = scipy.linalg.solve_triangular(triangle, projected)
    return found


def _solve_wide(
    x: Array, y: Array, precision: DTypeLike, rcond: float, alpha: Small | None
) -> Solution:
    """The solution is `x.T @ a`, and `x @ x.T` is `r.T @ r`."""
    require_finite(x, "X")
    require_finite(y, "y")
    r, b = reduced(x.T, None, precision)[0], y.compute()
    scaled = scipy.linalg.svdvals(r / column_norms(r))
    rank = int((scaled > rcond * scaled.max(initial=0)).sum())
    _, s, vt = np.linalg.svd(r)
    s, vt, ridge = s[:rank, None], vt[:rank], 0 if alpha is None else alpha
    found, a = np.zeros((x.shape[1], b.shape[1])), np.zeros_like(b)
    for _ in range(2):  # the second round corrects the first one's rounding
        residual = b - (x @ found).compute() - ridge * a
        step = vt.T @ (vt @ residual / s / (s + ridge / s))
        found, a = found + (x.T @ step).compute(), a + step
    return Solution(found, rank, r)
