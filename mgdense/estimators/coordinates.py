"""Coordinates in which a linear model's loss is nearly round, so that L-BFGS needs few passes."""

from __future__ import annotations

import numpy as np
import scipy.linalg

from mgdense.array import Array
from mgdense.estimators.base import Moments
from mgdense.functions import gram
from mgdense.linalg.triangle import Small

_MOST_WHITENED_COLUMNS = 1024
_SAMPLED_ROWS_PER_COLUMN = 64
_FAR = 100
_SHRINKAGE = 0.01  # keeps directions that the sample lacks from being blown up


def far_means(x: Array, moments: Moments) -> tuple[Small, Moments]:
    """The means that dwarf their columns' spread, 0 for the rest, and the moments without them.

    Left in X, they would cancel against the intercept and take the gradient's digits with them.
    """
    mean, variance = moments
    shift = np.where(np.abs(mean) > _FAR * np.sqrt(variance), mean, 0).astype(x.dtype)
    return shift, Moments(mean - shift, np.where(variance > 1e-24 * mean**2, variance, 0))


class Coordinates:
    """The coefficients of centred columns of variance 1 and, if `whiten`, of little correlation."""

    def __init__(
        self, x: Array, moments: Moments, intercept: bool, l2: float, whiten: bool
    ) -> None:
        self.intercept, self.centre = intercept, moments.mean * intercept
        # The loss curves by up to a quarter of a column's mean square.
        own = moments.variance + (moments.mean - self.centre) ** 2
        squares = np.where(own + 4 * l2 > 0, own + 4 * l2, 1)
        self.scale = np.sqrt(squares)[:, None]
        self._inverse: Small | None = None
        if whiten and 1 < x.shape[1] <= _MOST_WHITENED_COLUMNS:
            sample = x[:: max(1, len(x) // (_SAMPLED_ROWS_PER_COLUMN * x.shape[1]))]
            scaled = ((sample - self.centre) / self.scale.T).astype(x.dtype)
            products = gram(scaled, precision="auto").compute().astype(np.float64)
            sizes = np.sqrt(np.diag(products))
            weights = np.sqrt((1 - _SHRINKAGE) * own / squares) / np.where(sizes > 0, sizes, np.inf)
            curvature = products * weights * weights[:, None]
            np.fill_diagonal(curvature, 1)
            self._inverse = scipy.linalg.lapack.dtrtri(scipy.linalg.cholesky(curvature))[0]

    def model(self, point: Small) -> tuple[Small, Small]:
        """The coefficients and intercepts at a point, whose last row is for the intercepts."""
        w = (point[:-1] if self._inverse is None else self._inverse @ point[:-1]) / self.scale
        return w, point[-1] - self.centre @ w

    def point(self, w: Small, b: Small) -> Small:
        scaled = w * self.scale
        if self._inverse is not None:
            scaled = scipy.linalg.solve_triangular(self._inverse, scaled)
        return np.vstack((scaled, (b + self.centre @ w) * self.intercept))

    def gradient(self, by_w: Small, by_b: Small) -> Small:
        scaled = (by_w - np.outer(self.centre, by_b)) / self.scale
        whitened = scaled if self._inverse is None else self._inverse.T @ scaled
        return np.append(whitened, by_b * self.intercept)
