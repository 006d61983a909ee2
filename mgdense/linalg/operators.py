"""A matrix as a SciPy operator, and conjugate gradients on it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse.linalg

from mgdense.array import Array
from mgdense.context import Context
from mgdense.errors import ShapeError
from mgdense.linalg.inputs import beside_rows, real_matrix, replicated, require_finite, resident
from mgdense.linalg.triangle import Small
from mgdense.progress import step_counter


class CgResult(NamedTuple):
    x: Array
    converged: bool
    n_iter: int
    residual_norm: float


def aslinearoperator(X: Array) -> scipy.sparse.linalg.LinearOperator:
    """X for SciPy's iterative solvers. Each product is one pass, in X's precision.

    Vectors are NumPy arrays on the client. A lazily read file is loaded first.

    >>> A = mg.linalg.aslinearoperator(ctx.random((1000, 8), seed=0))
    >>> s = scipy.sparse.linalg.svds(A, k=2, return_singular_vectors=False)
    """
    x = resident(real_matrix(X, "aslinearoperator").copy())

    def times(matrix: Array, v: Small) -> Any:
        if np.iscomplexobj(v):
            return times(matrix, v.real) + 1j * times(matrix, v.imag)
        return (matrix @ np.asarray(v, matrix.dtype)).compute()

    return scipy.sparse.linalg.LinearOperator(
        x.shape,
        matvec=lambda v: times(x, v),
        rmatvec=lambda v: times(x.T, v),
        matmat=lambda v: times(x, v),
        rmatmat=lambda v: times(x.T, v),
        dtype=x.dtype,
    )


def cg(A: Array, b: Any, *, rtol: float = 1e-5, maxiter: int | None = None) -> CgResult:
    """Solves `A @ x = b` for a symmetric positive definite A. Runs at the call, a pass a step.

    It has converged if the true residual is at most `rtol` times the norm of `b`. `maxiter` is ten
    times the size by default. `x` is replicated.

    >>> X = ctx.random((1000, 8), seed=0)
    >>> mg.linalg.cg(mg.gram(X).persist(), np.ones(8)).converged
    True
    """
    a = real_matrix(A, "cg")
    if len(a) != a.shape[1] or np.ndim(b) != 1:
        raise ShapeError(f"cg takes a square matrix and a vector, got {a.shape} and {np.shape(b)}")
    if not rtol >= 0 or (maxiter is not None and operator.index(maxiter) < 0):
        raise ValueError(f"rtol and maxiter must be 0 or more, got {rtol!r} and {maxiter!r}")
    a, side = resident(a), beside_rows(a, b, "b")
    require_finite(a, "A")
    require_finite(side, "b")
    matrix, target = aslinearoperator(a), side.compute().astype(np.float64)
    size = scipy.linalg.norm(target) or 1.0
    x, residual, steps = np.zeros_like(target), target / size, 0
    most = 10 * len(a) if maxiter is None else maxiter
    # The recurrence drifts from the true residual, so it starts again for as long as that helps.
    with step_counter("Solving", Context.of(a).progress) as bar:
        while (left := np.linalg.norm(residual)) > rtol and steps < most:
            change, taken = _descend(matrix, residual, rtol / left, most - steps, bar.update)
            steps, after = steps + taken, target / size - matrix @ (x + change)
            if (remaining := np.linalg.norm(after)) < left or not x.any():
                x, residual = x + change, after
            if not remaining < left / 2:
                break
    left = np.linalg.norm(residual)
    return CgResult(replicated(a, x * size), bool(left <= rtol), steps, float(left * size))


def _descend(
    matrix: Any, b: Small, rtol: float, most: int, on_step: Callable[[], Any]
) -> tuple[Small, int]:
    """SciPy's last iterate, or the last one before a division by zero, and the steps to it."""
    last, steps = np.zeros_like(b), 0

    def record(x: Small) -> None:
        nonlocal steps
        last[:], steps = x, steps + 1
        on_step()

    with contextlib.suppress(FloatingPointError), np.errstate(divide="raise", invalid="raise"):
        scipy.sparse.linalg.cg(matrix, b, rtol=rtol, maxiter=most, callback=record)
    return last, steps
