"""A matrix as a SciPy operator."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from mgdense.arrays.array import Array
from mgdense.linalg.inputs import load_unless_larger, real_matrix
from mgdense.linalg.triangle import Small


def aslinearoperator(X: Array) -> LinearOperator:
    """The matrix `X` as a `LinearOperator`, for SciPy's iterative solvers.

    Vectors are NumPy arrays on the client. Each product is one pass over X, in X's precision. A
    lazily read file that fits is loaded first, and any other lazy matrix is never stored.

    >>> from scipy.sparse.linalg import svds
    >>> A = mg.linalg.aslinearoperator(ctx.random((1000, 8), seed=0))
    >>> svds(A, k=2, return_singular_vectors=False).shape
    (2,)
    """
    x = load_unless_larger(real_matrix(X, "aslinearoperator").copy())

    def times(matrix: Array, v: Small) -> Any:
        if np.iscomplexobj(v):
            return times(matrix, v.real) + 1j * times(matrix, v.imag)
        return (matrix @ np.asarray(v, matrix.dtype)).compute()

    forth, back = partial(times, x), partial(times, x.T)
    return LinearOperator(x.shape, forth, back, matmat=forth, rmatmat=back, dtype=x.dtype)
