"""Reduces a tall problem to a small triangular one, through a Gram matrix or the QR tree."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import DTypeLike, NDArray

from mgdense.arrays.array import Array
from mgdense.arrays.functions import compute, gram
from mgdense.arrays.handle import call
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.linalg.inputs import require_finite
from mgdense.ops.algebra.factoring import triangle

Small = NDArray[Any]

MOST_COLUMNS = 8192
EPS = float(np.finfo(np.float64).eps)

# A float64 Gram matrix loses the square of the condition number. Up to these, that is about one
# rounding of float32 data, or a factor of four more than QR loses on float64 data.
_MOST_GRAM_CONDITION = {np.dtype(np.float32): 3e4, np.dtype(np.float64): 4.0}
_LEAST_SQUARE = 1e-280
_POWER_STEPS = 8
_ITERATE = "use scipy.sparse.linalg.svds, or lsqr, on mg.linalg.aslinearoperator(X)"


def check_size(x: Array, function: str, instead: str = _ITERATE) -> None:
    if min(x.shape) > MOST_COLUMNS:
        raise ShapeError(
            f"{function} needs at most {MOST_COLUMNS:,} rows or columns, got shape {x.shape}; "
            f"{instead}"
        )


def safe_sqrt(squares: Small) -> Small:
    """The square roots, with 1 for a value that is not positive, so that one can divide by them."""
    return np.sqrt(np.where(squares > 0, squares, 1))


def column_norms(r: Small) -> Small:
    """The columns' norms, with 1 for a column of zeros, so that one can divide by them."""
    largest = np.abs(r).max(axis=0, initial=0)
    unit = np.where(largest > 0, largest, 1)  # in which no square overflows
    return np.where(largest > 0, unit * np.linalg.norm(r / unit, axis=0), 1)


def condition(r: Small) -> float:
    """Estimates the condition number of a triangular matrix once its columns have norm 1."""
    scaled = np.asfortranarray(r / column_norms(r))
    if np.abs(np.diag(scaled)).min(initial=1) < 1e-30:
        return np.inf
    # LAPACK's estimate is for the 1-norm, which overstates this one by up to the width.
    large = small = np.random.default_rng(0).standard_normal(len(r))
    with np.errstate(all="ignore"):
        for _ in range(_POWER_STEPS):
            large = scaled.T @ (scaled @ (large / np.linalg.norm(large)))
            small = normal_solve(scaled, small / np.linalg.norm(small))
        estimate = np.sqrt(np.linalg.norm(large) * np.linalg.norm(small))
    return float(estimate) if np.isfinite(estimate) else np.inf


def normal_solve(r: Small, b: Small) -> Small:
    """Solves `r.T @ r @ x = b`."""
    solution: Small = scipy.linalg.cho_solve((r, False), b, check_finite=False)
    return solution


def reduced(x: Array, y: Array | None, precision: DTypeLike) -> tuple[Small, Small]:
    """The square R of `x = QR`, and `Q.T @ y`, in float64. `precision` is the data's own type."""
    width, sides = x.shape[1], 0 if y is None else y.shape[1]
    if not width:
        return np.zeros((0, 0)), np.zeros((0, sides))
    wide = x.astype(np.float64)
    squares, moments = compute(gram(wide), np.zeros((width, 0)) if y is None else wide.T @ y)
    if not (np.isfinite(squares).all() and np.isfinite(moments).all()):
        require_finite(x, "X")
        if y is not None:
            require_finite(y if sides > 1 else y[:, 0], "y")
    elif np.r_[np.diag(squares), np.abs(moments).max(axis=0)].min() > _LEAST_SQUARE:
        r, failed = scipy.linalg.lapack.dpotrf(squares)
        if not failed and condition(r) <= _MOST_GRAM_CONDITION[np.dtype(precision)]:
            return r, scipy.linalg.solve_triangular(r, moments, trans="T")
    if y is not None and sides > MOST_COLUMNS:
        raise ShapeError(f"y may have {MOST_COLUMNS:,} columns, got {y.shape}; solve it in slices")
    factor: Array = call(triangle, x, *([y] if sides else []))
    both = factor.compute()[:width]
    if not np.isfinite(both).all():
        raise InvalidDataError(
            "a column's norm is beyond the range of float64; scale the data down"
        )
    both *= np.where(np.diag(both) < 0, -1, 1)[:, None]
    return np.triu(both[:, :width]), both[:, width:]
