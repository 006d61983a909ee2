"""Orthonormal bases that grow a block at a time, in float64 and on the workers."""

from __future__ import annotations

import numpy as np
import scipy.linalg
from numpy.typing import DTypeLike

from mgdense.array import Array
from mgdense.context import Context
from mgdense.functions import concatenate
from mgdense.linalg.triangle import Small

_EPS = float(np.finfo(np.float64).eps)
_MOST_ROUNDS = 8
# By the data's type: how far a block may be from orthonormal, and how large an inverse Cholesky
# factor may be before its rounding shows.
_MOST_ERROR = {np.dtype(np.float32): 1e-9, np.dtype(np.float64): 8 * _EPS}
_MOST_GROWTH = {np.dtype(np.float32): 1e5, np.dtype(np.float64): 30.0}
_LEAST_SQUARE = 1e-14
_SAFE_GROWTH, _DEPENDENT_GROWTH = 2.0, 1e6
_SEED = 0xBA5E_F111  # unlike one that the data came from


def joined(blocks: list[Array]) -> Array:
    return concatenate(blocks, axis=1) if len(blocks) > 1 else blocks[0]


def next_block(
    basis: list[Array], block: Array, precision: DTypeLike, step: int
) -> tuple[Array, Small]:
    """Orthonormal columns `new`, orthogonal to the basis, and `c` with `[*basis, new] @ c = block`.

    Each round is Gram-Schmidt against the basis and within the block at once, from one product, so
    the client sees only the coefficients. Values far below 1 count as rounding.
    """
    width, dtype = block.shape[1], np.dtype(precision)
    known = sum(part.shape[1] for part in basis)
    identity = np.eye(known + width, width, -known)
    coefficients = identity.copy()
    for turn in range(_MOST_ROUNDS):
        both = joined([*basis, block])
        inner = (both.T @ block).compute()
        if turn and np.abs(inner - identity).max() <= _MOST_ERROR[dtype]:
            break
        along, squares = inner[:known], inner[known:]
        norms = np.sqrt(np.where(np.diag(squares) > 0, np.diag(squares), 1))
        rest = (squares - along.T @ along) / norms / norms[:, None]
        factor, inverse, growth = _root(rest, _MOST_GROWTH[dtype])
        if not turn and growth > _DEPENDENT_GROWTH:
            # Noise as small as rounding gives a direction to columns that have none of their own.
            size = 8 * _EPS * max(norms.max(), 1) / np.sqrt(len(block))
            block = (block + _noise(block, step) * size).persist()
            continue
        inverse /= norms[:, None]
        block = (both @ np.vstack((-along @ inverse, inverse))).persist()
        coefficients[:known] += along @ coefficients[known:]
        coefficients[known:] = factor * norms @ coefficients[known:]
        if growth < _SAFE_GROWTH:
            break
    return block.persist(), coefficients


def _root(squares: Small, most_growth: float) -> tuple[Small, Small, float]:
    """`r` with `r.T @ r` near `squares`, its inverse, and a bound on the inverse's norm."""
    r, failed = scipy.linalg.lapack.dpotrf(squares)
    if not failed:
        inverse = scipy.linalg.lapack.dtrtri(r)[0]
        growth = np.sqrt(np.linalg.norm(inverse, 1) * np.linalg.norm(inverse, np.inf))
        if growth <= most_growth:
            return r, inverse, growth
    values, vectors = np.linalg.eigh(squares)
    roots = np.sqrt(np.maximum(values, _LEAST_SQUARE))
    return (vectors * roots).T, vectors / roots, 1 / roots[0]


def _noise(like: Array, step: int) -> Array:
    parts = None if like.partition == "replicated" else like.parts
    return Context.of(like).random(
        like.shape, seed=_SEED + step, partition=like.partition, parts=parts
    )
