"""Coordinates in which the Hessian is near the identity, so that L-BFGS needs few passes.

A gradient in them measures the distance to the optimum only if the Hessian really is. An outlier,
or two columns that nearly coincide, can make a direction flat, so a sample of rows checks it.
"""

from __future__ import annotations

import numpy as np
import scipy.linalg

from mgdense.arrays.array import Array
from mgdense.backends.cpu.products import blas_threads
from mgdense.estimators.base import Moments
from mgdense.estimators.fitting.objective import Objective, with_origin
from mgdense.estimators.fitting.sample import Sample, correlations_of, has_twins
from mgdense.linalg.triangle import Small, safe_sqrt

_FAR = 100
_SHRINKAGE = 1e-4  # above the rounding of float32 correlations
_LEAST_RATIO = 1 / 16  # of a variance that is found to the one that was assumed
_LEAST_JOINT_RATIO = 1 / 512  # the same for a combination of columns, from far fewer rows
_MOST_COMBINED = 128
_MOST_STRETCH = 4
_UNCERTAIN = 1 / 8  # of the mean curvature


def far_means(x: Array, moments: Moments) -> tuple[Small, Moments]:
    """The means that dwarf their columns' spread, 0 for the rest, and the moments without them.

    Left in X, they would cancel against the intercept and take the gradient's digits with them.
    """
    mean, variance = moments
    if x.dtype == np.float64 and not variance.all():  # the mean may miss a constant by a rounding
        first = x[0].compute()
        mean = np.where((variance == 0) & np.isclose(first, mean, 1e-12, 0), first, mean)
    shift = np.where(np.abs(mean) > _FAR * np.sqrt(variance), mean, 0).astype(x.dtype)
    return shift, Moments(mean - shift, variance)


class Coordinates:
    """The coefficients of centred columns of variance 1 and, where possible, no correlation."""

    def __init__(self, objective: Objective, moments: Moments) -> None:
        self._objective, shares = objective, objective.shares
        self._centre = moments.mean * objective.can_centre
        squares = np.append(moments.variance + (moments.mean - self._centre) ** 2, 1)[:, None]
        # The loss curves by up to a quarter of a column's mean square, and less for a rare class.
        balance = np.array([4 * shares.prod()]) if len(shares) == 2 else len(shares) * shares
        self._balance = np.where(balance > 0, balance, 1)
        penalty = 4 * objective.l2 / self._balance.mean()
        # Scaling every class by its share would couple them, and cost steps.
        self._rarity = np.minimum(1, 4 * self._balance / self._balance.mean())
        self.scale = safe_sqrt(squares * self._rarity + penalty)
        level = self._balance / (4 if len(shares) == 2 else len(shares))
        self._curvature = (squares * level + objective.l2) / self.scale**2  # of the constant model

        self._unit = safe_sqrt(squares + penalty)[:-1, 0]
        # The data's share of each column's curvature. The penalty gives the rest.
        self._shares = squares[:-1, 0] / self._unit**2
        self._inverse: Small | None = None
        # A combination can be flat only where the penalty is too weak to give it curvature.
        free = np.flatnonzero(self._shares > 1 - _SHRINKAGE)
        self._widest = np.sort(free[np.argsort(-self._unit[free])[:_MOST_COMBINED]])
        self._assumed = np.eye(len(self._widest))  # their correlations
        with np.errstate(all="ignore"):  # what overflows fails the checks
            self._sample = Sample(objective, self._centre, self._unit)
            is_sound = self._decorrelate(*self._sample.products())
        self.are_well_scaled = is_sound and objective.can_centre == objective.has_intercept

    def model(self, point: Small) -> Small:
        model = self._mixed(self._inverse, point) / self.scale
        return self._objective.balanced(with_origin(model, -self._centre))

    def point(self, model: Small) -> Small:
        point: Small = with_origin(model, self._centre) * self.scale
        if self._inverse is not None:
            point[:-1] = scipy.linalg.solve_triangular(self._inverse, point[:-1])
        return point

    def gradient(self, by_model: Small) -> Small:
        by_model = self._objective.balanced(by_model)
        scaled = (by_model - np.outer(np.append(self._centre, 0), by_model[-1])) / self.scale
        return self._mixed(None if self._inverse is None else self._inverse.T, scaled)

    def first_step(self, gradient: Small) -> float:
        """The length of Newton's step, stretched to that of a discriminant analysis.

        The curvature falls as the model explains more of the labels, so Newton's step is short.
        """
        squares = gradient**2
        curvature = (squares * self._curvature).sum() / squares.sum()
        explained = squares.sum() / curvature / max(1, gradient.shape[1] - 1)
        length = np.sqrt(squares.sum()) / curvature / max(1 - explained, 1 / _MOST_STRETCH)
        return float(length) if 0 < length < np.inf else 1

    def gradient_units(self, model: Small | None = None) -> Small | None:
        """For each class, the gradient whose relative Newton decrement is 1, near `model`.

        None if the rows that give a direction its variance no longer give it curvature.
        """
        if model is None:
            return np.asarray(self._balance / np.sqrt(self._rarity))
        with np.errstate(all="ignore"):
            level, means, squares, *few = self._sample.curvature(model, self._widest)
            variances = squares - means**2 * self._objective.can_centre
            l2 = self._objective.l2[:-1] / self._unit[:, None] ** 2
            found, assumed = level * variances + l2, level * self._shares[:, None] + l2
            is_curved = (found >= _LEAST_RATIO * assumed) | (self._shares == 0)[:, None]
            if not is_curved.all() or (few and self._has_flat_combination(level, *few)):
                return None
        units: Small = np.sqrt(4 * level * self._balance / self._rarity)
        return units

    @blas_threads(1)
    def _has_flat_combination(self, level: Small, rows: Small, curvatures: Small) -> bool:
        """Whether columns nearly coincide but for outliers, as a start and a wrong end time do."""

        def is_flat(kept: Small) -> bool:
            if kept.sum() <= len(self._widest):
                return True
            found = correlations_of(rows[kept], self._objective.can_centre)
            np.fill_diagonal(found, 1)
            return bool(scipy.linalg.lapack.dpotrf(found - _LEAST_JOINT_RATIO * self._assumed)[1])

        shares = curvatures.reshape(len(rows), -1) / level
        # Rows that give every class some curvature usually settle it for all of them at once.
        if shares.shape[1] > 1 and not is_flat(shares.min(axis=1) >= _UNCERTAIN / 8):
            return False
        return any(map(is_flat, (shares >= _UNCERTAIN).T))

    @blas_threads(1)
    def _decorrelate(self, squares: Small, usual: Small, products: Small) -> bool:
        """Returns whether the sample has no outlier, and no columns that nearly coincide."""
        if not np.isfinite(squares).all():
            return False
        has_no_outlier = bool((usual + (1 - self._shares) >= _LEAST_RATIO).all())
        weight = np.sqrt(self._shares / np.where(squares > 0, squares, np.inf))
        if not self._sample.is_narrow:
            sketch = (products * weight)[:, self._shares > 1 - _SHRINKAGE]
            return has_no_outlier and not has_twins(sketch, np.sqrt(2 * _SHRINKAGE))
        correlations = products * np.outer(weight, (1 - _SHRINKAGE) * weight)
        np.fill_diagonal(correlations, 1)
        widest = correlations[np.ix_(self._widest, self._widest)]
        factor, failed = scipy.linalg.lapack.dpotrf(correlations.T, overwrite_a=True)
        if failed:
            return False
        inverse = scipy.linalg.lapack.dtrtri(factor, overwrite_c=True)[0]
        if not self._objective.l1.any():  # an L1 term needs an axis for each coefficient
            self._inverse, self._assumed = inverse, widest
        return has_no_outlier and _squared_norm(inverse) < 1 / (2 * _SHRINKAGE)

    @staticmethod
    def _mixed(matrix: Small | None, values: Small) -> Small:
        return values if matrix is None else np.vstack((matrix @ values[:-1], values[-1]))


def _squared_norm(matrix: Small) -> float:
    """Estimates the square of the largest singular value by a few steps of power iteration."""
    v = np.random.default_rng(0).standard_normal(len(matrix))
    for _ in range(4):
        v = matrix @ (matrix.T @ (v / np.linalg.norm(v)))
    return float(np.linalg.norm(v))
