"""`np.linalg` on arrays: square problems by NumPy on the client, and long ones by our solvers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mgdense.arrays.array import Array
from mgdense.arrays.functions import compute, squared_norm
from mgdense.arrays.handle import call as build
from mgdense.arrays.numpy_api.functions import invoke
from mgdense.context import Context
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.linalg import factorizations
from mgdense.linalg.inputs import align_rows, real, replicate, require_finite
from mgdense.linalg.triangle import EPS, MOST_COLUMNS, Small, check_size, reduced
from mgdense.ops.algebra import factoring
from mgdense.ops.arguments import check_choice

# NumPy does not export its named tuples.
_QrResult: Any = type(np.linalg.qr(np.eye(1)))
_SvdResult: Any = type(np.linalg.svd(np.eye(1)))

_ITERATE = "use mg.linalg.cg, or SciPy's solvers on mg.linalg.aslinearoperator(A)"
_TRUNCATE = "use mg.linalg.svd(A, k), or SciPy's eigsh on mg.linalg.aslinearoperator(A)"
_GATHER = "call NumPy on A.compute() if the client can hold it"


class MatrixShapeError(ShapeError, np.linalg.LinAlgError):
    """A `ShapeError` where NumPy raises its `LinAlgError`."""


class MatrixValuesError(InvalidDataError, np.linalg.LinAlgError):
    """An `InvalidDataError` where NumPy raises its `LinAlgError`."""


def _qr(a: Array, mode: str = "reduced") -> Any:
    check_choice(mode, "mode", ("reduced", "complete", "r", "raw"))
    x = _matrix(a, "qr", _TRUNCATE)
    if mode == "raw" or (mode == "complete" and len(x) > x.shape[1]):
        _check_long_side(x, f"qr with mode={mode!r}", "use mode='reduced'")
    elif not _suits_client(x):
        if mode == "r" and len(x) > x.shape[1]:
            return replicate(x, reduced(x, None, x.dtype)[0])
        q, r = factorizations.qr(x)
        return r if mode == "r" else _QrResult(q, r)
    return _on_client(np.linalg.qr, x, mode)


def _svd(
    a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    x = _matrix(a, "svd", "use mg.linalg.svd(X, k) for the largest values")
    if hermitian:
        _square(x, "svd with hermitian=True", _TRUNCATE)
    elif full_matrices and compute_uv:
        _check_long_side(x, "svd with full_matrices=True", "pass full_matrices=False")
    elif not _suits_client(x):
        with _as_linalg_errors():
            if compute_uv:
                return _SvdResult(*factorizations.exact_svd(x))
            if wide := len(x) < x.shape[1]:
                require_finite(x, "X")  # before its rows and columns change places
            r = reduced(x.T if wide else x, None, x.dtype)[0]
        return replicate(x, np.linalg.svd(r, compute_uv=False))
    return _on_client(np.linalg.svd, x, full_matrices, compute_uv, hermitian)


def _lstsq(a: Any, b: Any, rcond: float | None = None) -> Any:
    """Unlike `mg.linalg.lstsq`, it decides the rank on unscaled columns, as NumPy does."""
    x, y = _system("lstsq", a, b)
    x = _matrix(x, "lstsq", "use SciPy's lsqr on mg.linalg.aslinearoperator(X)")
    dtype, (rows, columns) = np.result_type(x.dtype, y.dtype), x.shape
    if _suits_client(x) and (y.ndim == 1 or y.shape[1] <= MOST_COLUMNS):
        matrix, targets = compute(x, y)
        with _as_linalg_errors():  # given NaN or infinity, LAPACK prints or never returns
            if not np.isfinite(matrix).all():
                require_finite(x, "X")
        return tuple(_as_array(x, value) for value in np.linalg.lstsq(matrix, targets, rcond))
    rcond = EPS * max(x.shape) if rcond is None else rcond if 0 < rcond < 1 else EPS / 2
    wide = x.astype(np.float64)
    sides = align_rows(x, y if y.ndim == 2 else y[:, None], "b").astype(np.float64)
    with _as_linalg_errors():
        if rows >= columns:
            solved, _, rank, s = np.linalg.lstsq(*reduced(wide, sides, dtype), rcond)
            found = replicate(wide, solved)
        else:
            left, singular, vt = factorizations.exact_svd(wide)
            u, s, c = compute(left, singular, sides)
            rank = np.int32(np.count_nonzero(kept := s > rcond * s[0]))
            found = vt.T @ (np.divide(u, s, out=np.zeros_like(u), where=kept).T @ c)
    squares = squared_norm(sides - wide @ found, 0).compute() if rank == columns < rows else []
    return (
        (found if y.ndim == 2 else found[:, 0]).astype(dtype).persist(),
        _as_array(x, np.asarray(squares, dtype)),
        _as_array(x, rank),
        _as_array(x, s.astype(dtype)),
    )


def _solve(a: Any, b: Any) -> Array:
    x, y = _system("solve", a, b, ShapeError)
    x = _square(x, "solve", _ITERATE)
    if y.ndim == 1 or y.shape[1] <= MOST_COLUMNS:
        solution: Array = build(factoring.solution, x, y)
        return solution.persist()
    # So many right-hand sides stay on the workers.
    inverse: Any = np.linalg.inv(x.compute().astype(np.float64))
    solved: Array = inverse @ y.astype(np.float64)
    return solved.astype(np.result_type(x.dtype, y.dtype)).persist()


def _of_square(function: Callable[..., Any], instead: str) -> Callable[..., Any]:
    def ours(a: Array, *args: Any, **kwargs: Any) -> Any:
        return _on_client(function, _square(a, function.__name__, instead), *args, **kwargs)

    return ours


def _system(
    name: str, a: Any, b: Any, mismatch: type[ShapeError] = MatrixShapeError
) -> tuple[Array, Array]:
    """A matrix and its right-hand sides as real arrays, though one may have come from NumPy."""
    if np.ndim(a) != 2:
        raise MatrixShapeError(f"{name} takes a matrix, got shape {np.shape(a)}")
    if np.ndim(b) not in (1, 2) or np.shape(b)[0] != np.shape(a)[0]:
        raise mismatch(
            f"{name}: b has shape {np.shape(b)} and the matrix {np.shape(a)}; b needs one entry, "
            "or one row, for each row"
        )
    ctx = Context.of(a if isinstance(a, Array) else b)
    x, y = (v if isinstance(v, Array) else ctx.asarray(v, partition="replicated") for v in (a, b))
    return real(x), real(y)


def _matrix(a: Array, name: str, instead: str) -> Array:
    if a.ndim != 2:
        raise MatrixShapeError(f"{name} takes a matrix, got shape {a.shape}; v[:, None] makes one")
    check_size(a, f"np.linalg.{name}", instead)
    return real(a)


def _square(a: Array, name: str, instead: str) -> Array:
    if a.ndim != 2 or len(a) != a.shape[1]:
        raise MatrixShapeError(f"{name} takes a square matrix, got shape {a.shape}")
    return _matrix(a, name, instead)


def _check_long_side(x: Array, name: str, instead: str) -> None:
    if max(x.shape) > MOST_COLUMNS:
        raise ShapeError(
            f"np.linalg.{name} runs on the client, with at most {MOST_COLUMNS:,} rows and "
            f"columns, got shape {x.shape}; {instead}"
        )


def _suits_client(x: Array) -> bool:
    """The triangular factor of a square matrix is no smaller than the matrix."""
    return len(x) == x.shape[1] or x.nbytes <= x._runtime.tuning.small_bytes


def _on_client(function: Callable[..., Any], x: Array, *args: Any, **kwargs: Any) -> Any:
    result = function(x.compute(), *args, **kwargs)
    if not isinstance(result, tuple):
        return _as_array(x, result)
    return getattr(result, "_make", tuple)(_as_array(x, value) for value in result)


def _as_array(like: Array, values: Small | np.generic) -> Array:
    """`values` as an Array: in the layout of `like` if it has that shape, or else replicated."""
    if like.partition == "replicated" or values.shape != like.shape:
        return Context.of(like).asarray(values, partition="replicated")
    return Context.of(like).asarray(values, partition=like.partition, parts=like.parts)


@contextmanager
def _as_linalg_errors() -> Iterator[None]:
    try:
        yield
    except InvalidDataError as error:
        raise MatrixValuesError(*error.args) from None


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.linalg.qr: _qr,
    np.linalg.svd: _svd,
    np.linalg.svdvals: lambda x: _svd(x, compute_uv=False),
    np.linalg.lstsq: _lstsq,
    np.linalg.solve: _solve,
    **{f: _of_square(f, _ITERATE) for f in (np.linalg.inv, np.linalg.cholesky)},
    **{f: _of_square(f, _TRUNCATE) for f in (np.linalg.eigh, np.linalg.eigvalsh)},
    **{f: _of_square(f, _GATHER) for f in (np.linalg.slogdet, np.linalg.det)},
}


def call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return invoke(function, FUNCTIONS.get(function), args, kwargs)
