"""The largest singular triplets of a matrix with two long sides, by block Lanczos.

Each pass multiplies the newest block of one side's basis by the matrix, and the product extends the
other side's (Golub and Kahan's bidiagonalization). Both stay on the workers. The client holds the
matrix projected onto them. Its triplets are the estimates, and its last block gives the residuals.
"""

from __future__ import annotations

import math
import operator
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from mgdense.arrays.array import Array
from mgdense.arrays.functions import compute, nrm_max
from mgdense.context import Context
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.linalg.bases import Extension, client_algebra, combination, complete_basis, next_block
from mgdense.linalg.deflation import Deflated
from mgdense.linalg.inputs import require_finite
from mgdense.linalg.outliers import refuse_hidden_values
from mgdense.linalg.triangle import MOST_COLUMNS, Small
from mgdense.progress import step_counter

_MOST_TRIPLETS = 2048
_LEAST_PASSES, _MOST_PASSES = 3, 300
_TOLERANCE = {np.dtype(np.float32): 2e-4, np.dtype(np.float64): 1e-8}
# A value this small beside the largest may be the products' own rounding.
_ROUNDING = {np.dtype(np.float32): 5e-7, np.dtype(np.float64): 1e-13}
_CLIENT_ROUNDING = 1e-14
# Above this share of the largest, that rounding costs a value less than the default tolerance.
_RESOLVED = {np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-8}
_LOCKED = 1e-4  # triplets above this share of the largest are projected out together
# Above this share of the largest, squares give singular values to the data's precision.
_LEAST_SHARE = {np.dtype(np.float32): 1e-8, np.dtype(np.float64): 1e-3}
_WIDTH_UNIT = 64
_MOST_BLOCKS = 6
_SEED = 0x5EED_1A2C  # an unusual seed, so that the data did not come from it


class Triplets(NamedTuple):
    left: Array
    """Lazy float64 columns, as are `right`'s."""
    values: Small
    right: Array
    passes: int
    converged: bool
    residual: float
    """The worst residual that misses the tolerance, as a share of its singular value."""

    def shortfall(self, name: str) -> str:
        return (
            f"{name} has not converged in {self.passes} passes over the matrix: a residual is "
            f"still {self.residual:.1e} of its singular value"
        )


def check_options(tol: float | None, maxiter: int | None, seed: int) -> None:
    if tol is not None and not (isinstance(tol, Real) and 0 <= tol < math.inf):
        raise ValueError(f"tol must be a number of 0 or more, or None, got {tol!r}")
    if maxiter is not None and not (isinstance(maxiter, Integral) and maxiter >= _LEAST_PASSES):
        raise ValueError(
            f"maxiter must be an integer of {_LEAST_PASSES} or more, or None, got {maxiter!r}"
        )
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be an integer of 0 or more, got {seed!r}")


def checked_count(x: Array, k: Any, function: str, name: str) -> int:
    if not hasattr(k, "__index__") or not 1 <= operator.index(k) <= _MOST_TRIPLETS:
        raise ShapeError(
            f"{function} of a matrix with over {MOST_COLUMNS:,} rows and columns finds only the "
            f"largest values, got shape {x.shape} and {name}={k!r}; give {name} from 1 to "
            f"{_MOST_TRIPLETS:,}, or use scipy.sparse.linalg.svds on mg.linalg.aslinearoperator(X)"
        )
    return operator.index(k)


def largest_triplets(
    x: Array,
    k: int,
    tol: float | None = None,
    maxiter: int | None = None,
    seed: int = 0,
    precise: Array | None = None,
) -> Triplets:
    """See `svd` for the arguments. Both sides must be as long as three blocks are wide.

    `precise` is the matrix in float64, if `x` is a rounding of that.
    """
    tol = _TOLERANCE[x.dtype] if tol is None else tol
    last = _MOST_PASSES if maxiter is None else maxiter
    found = _lanczos(Deflated(x), k, tol, last, seed)
    if x.dtype == np.float32 and found.values[-1] < _RESOLVED[x.dtype] * found.values[0]:
        x = x.astype(np.float64) if precise is None else precise
        again = _lanczos(Deflated(x), k, tol, last, seed)
        found = again._replace(passes=found.passes + again.passes)
    # In float64 too, a few columns or rows in other units can hide the values of the rest.
    rest, latest, values = Deflated(x), found, np.zeros(0)
    while latest.values[-1] < _RESOLVED[x.dtype] * latest.values[0]:
        large = latest.values[latest.values > _LOCKED * latest.values[0]]
        rest, values = rest.without(latest.left[:, : len(large)], large), np.append(values, large)
        if (size := rest.rounding_size()) > _LOCKED * large[0]:
            left, right = compute(found.left.T, found.right.T)
            refuse_hidden_values(x, found.values, right)
            refuse_hidden_values(x.T, found.values, left, "column")
            break
        latest = _lanczos(rest, k - len(values), tol, last, seed, size)
        # The rest may have a lower rank. Vectors beyond that rank could point anywhere.
        rank = int((latest.values > _ROUNDING[x.dtype] * size).sum())
        sides = rest.with_vectors(latest.left[:, :rank], latest.right[:, :rank])
        left, right = (complete_basis(side, k) for side in sides)
        passes, converged = found.passes + latest.passes, found.converged and latest.converged
        worst = max(found.residual, latest.residual)
        found = Triplets(left, np.append(values, latest.values), right, passes, converged, worst)
        if not rank:
            break
    return found


def _lanczos(
    rest: Deflated, k: int, tol: float, last: int, seed: int, reference: float = 0
) -> Triplets:
    """The products' rounding is in proportion to the largest value, or to a larger `reference`."""
    x = rest.matrix
    # Spare columns speed up convergence, and cost little until they fill another tile.
    width = -(-(k + min(max(k // 2, 32), 512)) // _WIDTH_UNIT) * _WIDTH_UNIT
    room = min(_MOST_BLOCKS, min(*x.shape, MOST_COLUMNS) // width - 1)
    bases, due, before = _Bases(rest, width, seed), _LEAST_PASSES, None
    with step_counter("Factoring", Context.of(x).progress) as bar:
        while True:
            bases.extend()
            bar.update()
            is_full = len(bases.projected) >= room * width
            if not (is_full or bases.passes >= min(due, last)):
                continue
            count = room // 2 * width if is_full else k
            with client_algebra(len(bases.projected)):
                a, s, b = _leading(bases.projected, count, _LEAST_SHARE[x.dtype])
                residuals = np.linalg.norm(bases.remainder @ b[-width:, :k], axis=0)
            rounding = _rounding(s[:width], _ROUNDING[x.dtype], reference / (bases.unit or 1))
            allowed = (_allowed_residuals(s[:width], tol) + rounding)[:k]
            if not (missed := residuals > allowed).any() or bases.passes >= last:
                break
            now = bases.passes, math.log((residuals / allowed).max())
            due, before = _next_check(now, before), now
            if is_full:
                bases.restart(a, s[:count], b)
    left, right = bases.combined(a[:, :k], b[:, :k])
    worst = (residuals[missed] / np.maximum(s[:k], allowed)[missed]).max(initial=0)
    # The norms of the vectors' products with the matrix are more accurate than `s`.
    values = -np.sort(-np.hypot(s[:k], residuals)) * bases.unit
    return Triplets(left, values, right, bases.passes, not missed.any(), float(worst))


def _allowed_residuals(s: Small, tol: float) -> Small:
    """A residual may be `tol` times the largest value, and a value's error `tol` times itself.

    A value's error is about half its residual's square, divided by its gap to the values that the
    block has no room for.
    """
    allowed: Small = np.minimum(tol * s[0], np.sqrt(tol * s * (s - s[-1])))
    return allowed


def _rounding(s: Small, share: float, reference: float) -> Small:
    """The residuals that rounding leaves. Above its level, they fall as its square over a value."""
    level = share * max(s[0], 1, reference)
    above = share * s + (level / 4) ** 2 / np.maximum(s, level) + _CLIENT_ROUNDING * s[0]
    return np.where(s <= level, level, above)


class _Bases:
    """After a pass, `matrix @ source = unit * target @ [projected, [0, remainder]]`, by rows.

    `matrix` is X and its transpose by turns, and the two bases change places with it.
    """

    def __init__(self, rest: Deflated, width: int, seed: int) -> None:
        x = rest.matrix
        self._flipped = x.shape[0] < x.shape[1]
        self._matrix = rest.T if self._flipped else rest
        short, self.passes = min(x.shape), 1
        start = Context.of(x).random((short, width), seed=_SEED + int(seed), partition="replicated")
        product = (self._matrix @ (start / math.sqrt(short)).astype(x.dtype).persist()).persist()
        # In this unit the largest singular value is at least about 1, and no square overflows.
        self.unit = float(nrm_max(product))
        if not math.isfinite(self.unit):
            require_finite(x, "X")
            raise InvalidDataError(f"X's values are too large to add up in {x.dtype}; scale them")
        # The random block holds next to nothing of the answer, so it joins no basis.
        self._source: list[Array] = []
        self._newest = self._orthonormal([], product)
        self._target = [self._newest.block]
        self.projected, self.remainder = np.zeros((0, 0)), np.zeros((0, 0))

    def extend(self) -> None:
        self._matrix, self._flipped = self._matrix.T, not self._flipped
        self._source, self._target = self._target, self._source
        self.passes += 1
        self._newest = self._orthonormal(self._target, self._matrix @ self._newest.rounded)
        self._target.append(self._newest.block)
        along, self.remainder = np.split(self._newest.coefficients, [self.projected.shape[1]])
        self.projected = np.hstack((self.projected.T, along))

    def restart(self, a: Small, s: Small, b: Small) -> None:
        """Keeps only these triplets of the projected matrix, and the block to multiply next."""
        self._target = [combination(self._target[:-1], a).persist(), self._target[-1]]
        self._source = [combination(self._source, b).persist()]
        self.projected = np.diag(s)

    def combined(self, a: Small, b: Small) -> tuple[Array, Array]:
        """X's left and right vectors, from the projected matrix's."""
        u, v = combination(self._target[:-1], a), combination(self._source, b)
        return (v, u) if self._flipped else (u, v)

    def _orthonormal(self, basis: list[Array], product: Array) -> Extension:
        scaled = product.astype(np.float64) / (self.unit or 1)
        return next_block(basis, scaled, product.dtype, self.passes)


def _next_check(now: tuple[int, float], before: tuple[int, float] | None) -> int:
    """The pass after which to factor the projected matrix again, which can take as long as a pass.

    Each check gives its pass, and the log of the factor by which the worst residual is too large.
    """
    passes, gap = now
    if before and (rate := (before[1] - gap) / (passes - before[0])) > 0:
        return passes + min(math.ceil(0.75 * gap / rate), passes)  # early, since the rate improves
    return passes + 1


def _leading(matrix: Small, count: int, least_share: float) -> tuple[Small, Small, Small]:
    """All the values of a small matrix that is no taller than wide, and the first vectors."""
    squares, a = np.linalg.eigh(matrix @ matrix.T)
    if squares[-count] > least_share * squares[-1]:
        a, s = a[:, ::-1][:, :count], np.sqrt(np.maximum(squares[::-1], 0))
        return a, s, matrix.T @ a / s[:count]
    a, s, bt = np.linalg.svd(matrix, full_matrices=False)
    return a[:, :count], s, bt[:count].T
