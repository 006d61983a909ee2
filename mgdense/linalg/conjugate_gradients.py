"""Conjugate gradients: a loop on the workers for Arrays, and SciPy's for other operators."""

from __future__ import annotations

import contextlib
import operator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
from scipy.sparse.linalg import LinearOperator

from mgdense.arrays.array import Array
from mgdense.arrays.functions import nrm2
from mgdense.arrays.handle import call, runtime_of
from mgdense.arrays.loops import titled_loop
from mgdense.context import Context
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.expr.dtypes import widened
from mgdense.linalg.inputs import load_unless_larger, real, require_finite
from mgdense.linalg.operators import aslinearoperator
from mgdense.linalg.triangle import Small, safe_sqrt
from mgdense.ops import client_vectors
from mgdense.ops.creation import host_array
from mgdense.progress import step_counter


class CgResult(NamedTuple):
    """What `cg` returns."""

    x: Any
    """A replicated Array, or a NumPy vector if no argument was an Array."""
    converged: bool
    n_iter: int
    residual_norm: float


def cg(
    A: Any,
    b: Any,
    *,
    M: Any = None,
    x0: Any = None,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
) -> CgResult:
    """Solves `A @ x = b` for a symmetric positive definite A, by conjugate gradients.

    `A` is an Array, or whatever SciPy takes for an operator. So is the preconditioner `M`, which
    approximates the inverse of A; a vector stands for a diagonal matrix. `x0` is the start, or else
    zero. It has converged if the residual of the `x` that it returns is at most `rtol` times `b`
    in norm, also with A scaled to a diagonal of ones, or at most `atol`. `maxiter` bounds
    the steps, at ten times the size by default.

    It runs at the call. Each step is one pass over A and one over M, and a lazy matrix is made
    again in each, never stored.

    >>> X = ctx.random((200, 3), seed=0)
    >>> K = np.exp(-mg.cdist(X, X) ** 2) + 0.1 * ctx.eye(200)
    >>> mg.linalg.cg(K, np.ones(200), M=1 / np.diag(K)).converged
    True
    """
    shape = _shape(A)
    if len(shape) != 2 or shape[0] != shape[1] or np.ndim(b) != 1:
        raise ShapeError(f"cg takes a square matrix and a vector, got {shape} and {np.shape(b)}")
    if not (rtol >= 0 and atol >= 0) or (maxiter is not None and operator.index(maxiter) < 0):
        raise ValueError(
            f"rtol, atol and maxiter must be 0 or more, got {rtol!r}, {atol!r} and {maxiter!r}"
        )
    if M is not None and _shape(M) not in (shape, shape[:1]):
        raise ShapeError(f"M has shape {_shape(M)} and A {shape}; it needs {shape} or {shape[:1]}")
    arrays = [given for given in (A, b, M, x0) if isinstance(given, Array)]
    if arrays:
        runtime_of(arrays)  # refuses arrays of different contexts
    target, start = _vector(b, "b", shape), None if x0 is None else _vector(x0, "x0", shape)
    given, inverse = _checked(A, "A"), None if M is None else _checked(M, "M")
    matrix = _operator(given)
    if isinstance(given, Array) and (inverse is None or isinstance(inverse, Array | np.ndarray)):
        iterate = partial(_on_workers, given, inverse)
    else:
        shown = any(Context.of(v).progress for v in arrays)
        iterate = partial(_by_scipy, matrix, None if M is None else _operator(inverse), shown)
    # A power of two keeps the vectors in range, and changes no rounding.
    size = np.ldexp(1.0, np.frexp(np.abs(target).max(initial=0))[1] - 1)
    target, units = target / size, _units(A)
    dtype = np.float32 if matrix.dtype == np.float32 else np.float64

    def as_returned(x: Small) -> tuple[Small, Small]:
        """`x` rounded to the result's type, and its residual."""
        with np.errstate(all="ignore"):
            x = (x * size).astype(dtype).astype(np.float64) / size
            return x, target - matrix @ x if np.isfinite(x).all() else np.full(len(x), np.inf)

    def excess(residual: Small) -> float:
        """The factor by which the residual is too large."""
        shares = [_ratio(_norm(residual / u), rtol * _norm(target / u)) for u in (1, units)]
        return min(max(shares), _ratio(_norm(residual), atol / size))

    x, residual, steps = np.zeros_like(target), target, 0
    if start is not None and target.any():
        x, residual = as_returned(start / size)
    most, scale = 10 * shape[0] if maxiter is None else maxiter, np.ones_like(units)
    # The recurrence drifts from the true residual, so it starts again for as long as that helps.
    while (left := excess(residual)) > 1 and steps < most:
        goal = min(1 / left, 0.25) if steps else 1 / left
        change, taken = iterate(residual, scale, goal, most - steps)
        trial, after = as_returned(x + change)
        progress = _ratio(_norm(after / units), _norm(residual / units)) if steps else 0
        if progress < 1 or excess(after) < left:
            x, residual = trial, after
        steps, scale = steps + taken, units
        if not (taken and progress < 0.5 and np.isfinite(residual).all()):
            break
    found: Any = (x * size).astype(dtype)
    if arrays:
        found = Context.of(arrays[0]).asarray(found, partition="replicated")
    return CgResult(found, bool(excess(residual) <= 1), steps, _norm(residual) * float(size))


def _norm(vector: Small) -> float:
    return float(scipy.linalg.norm(vector, check_finite=False))


def _ratio(size: float, limit: float) -> float:
    return 0.0 if size == 0 else size / limit if limit and size < np.inf else np.inf


def _units(matrix: Any) -> Small:
    """The roots of the diagonal, which give the unknowns' units, or ones for an operator."""
    if hasattr(matrix, "matvec"):
        return np.ones(matrix.shape[0])
    diagonal: Any = matrix.diagonal() if scipy.sparse.issparse(matrix) else np.diag(matrix)
    return safe_sqrt(np.asarray(diagonal, np.float64))


def _shape(matrix: Any) -> tuple[int, ...]:
    if callable(matrix) and not hasattr(matrix, "shape"):
        raise TypeError(
            f"cg takes matrices and operators, got the function {matrix!r}; wrap it in "
            "scipy.sparse.linalg.LinearOperator(shape, matvec=function)"
        )
    return tuple(np.shape(matrix))


def _vector(values: Any, name: str, shape: tuple[int, ...]) -> Small:
    vector = values if isinstance(values, Array) else host_array(values)
    if vector.shape != shape[:1]:
        raise ShapeError(
            f"{name} has shape {vector.shape} and the matrix {shape}; it needs one entry for each "
            "row"
        )
    widened(vector.dtype)
    found = np.asarray(vector, np.float64)
    if len(bad := np.flatnonzero(~np.isfinite(found))):
        raise InvalidDataError(
            f"{name} holds {len(bad)} NaN or infinite values, the first at row {bad[0]}; "
            "np.nan_to_num replaces them"
        )
    return found


def _checked(matrix: Any, name: str) -> Any:
    """An Array that is ready for many passes, a NumPy vector or matrix, or SciPy's own."""
    if len(shape := _shape(matrix)) == 1:
        return _vector(matrix, name, shape * 2)
    if isinstance(matrix, Array):
        require_finite(matrix := load_unless_larger(real(matrix)), name)
    elif not (hasattr(matrix, "matvec") or scipy.sparse.issparse(matrix)):
        matrix = host_array(matrix)
    if not isinstance(matrix, Array) and (dtype := _operator(matrix).dtype).kind == "c":
        raise TypeError(f"cg takes real values, and {name} holds {dtype}; use SciPy's cg")
    return matrix


def _operator(matrix: Any) -> LinearOperator:
    if isinstance(matrix, Array):
        return aslinearoperator(matrix)
    is_diagonal = len(matrix.shape) == 1
    return scipy.sparse.linalg.aslinearoperator(
        scipy.sparse.diags_array(matrix) if is_diagonal else matrix
    )


def _on_workers(
    matrix: Array, inverse: Any, b: Small, scale: Small, rtol: float, most: int
) -> tuple[Small, int]:
    """The last finite iterate, and the steps to it.

    It works on the matrix with its rows and columns divided by `scale`.
    """
    place = partial(Context.of(matrix).asarray, partition="replicated")
    units, r, bound = place(scale), place(b / scale), rtol * _norm(b / scale)
    if isinstance(inverse, np.ndarray):
        inverse = place(inverse.astype(np.float64))

    def times(operator: Array, v: Array) -> Array:
        if operator.ndim == 1:
            return operator * v
        return call(client_vectors.gather, operator @ v.astype(operator.dtype, copy=False))

    def preconditioned(r: Array) -> Array:
        return r if inverse is None else units * times(inverse, units * r)

    def step(state: tuple[Array, ...]) -> tuple[Any, ...]:
        x, r, p, rho, _ = state
        q = times(matrix, p / units) / units
        alpha = rho / (p @ q)
        new, r = x + alpha * p, r - alpha * q
        is_finite, following = np.isfinite(new).all(), r @ (z := preconditioned(r))
        return np.where(is_finite, new, x), r, z + following / rho * p, following, is_finite

    def until(state: tuple[Array, ...]) -> Any:
        return ~state[-1] | (nrm2(state[1]) < bound)

    first = 0 * r, r, (z := preconditioned(r)), r @ z, True
    (x, *_, is_finite), count = titled_loop("Solving", step, first, most, until)
    return x.compute() / scale, count - (not is_finite)


def _by_scipy(
    matrix: Any, inverse: Any, shown: bool, b: Small, scale: Small, rtol: float, most: int
) -> tuple[Small, int]:
    """As `_on_workers`, for operators that only the client can apply."""
    last, steps = np.zeros_like(b), 0

    def scaled(operator: Any, by: Small) -> Any:
        return LinearOperator(
            operator.shape, lambda v: by * (operator @ (by * v)), dtype=np.float64
        )

    def record(x: Small) -> None:
        nonlocal steps
        if not np.isfinite(x).all():  # an operator gave NaN, and later steps would keep it
            raise FloatingPointError
        last[:], steps = x / scale, steps + 1
        bar.update()

    matrix, inverse = scaled(matrix, 1 / scale), inverse and scaled(inverse, scale)
    with (
        step_counter("Solving", shown) as bar,
        contextlib.suppress(FloatingPointError),
        np.errstate(divide="raise", invalid="raise"),
    ):
        scipy.sparse.linalg.cg(
            matrix, b / scale, rtol=rtol, maxiter=most, M=inverse, callback=record
        )
    return last, steps
