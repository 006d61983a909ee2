"""The objective's Hessian at one model, from all rows and in float64."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse.linalg

from mgdense.arrays.array import Array
from mgdense.arrays.functions import concatenate, gram, sigmoid
from mgdense.context import Context
from mgdense.errors import InvalidDataError
from mgdense.estimators.base import TOO_LARGE
from mgdense.estimators.fitting.objective import (
    Objective,
    log_softmax,
    other_chances,
    scores_of,
    sums_over_rows,
)
from mgdense.linalg.triangle import Small, normal_solve, safe_sqrt

_DAMPING = 1e-14  # of the diagonal, for directions that only rounding gives any curvature
_CG_RTOL, _MOST_CG_STEPS = 1e-3, 300
_SHRINKAGE = 1e-6


def _row_curvatures(scores: Array) -> Any:
    """The loss's second derivative by each score."""
    if scores.ndim == 1:
        return sigmoid(scores) * sigmoid(-scores)
    chances = np.exp(log_softmax(scores))
    is_likely = chances > 0.75
    return chances * np.where(is_likely, other_chances(chances, is_likely), 1 - chances)


def hessian(objective: Objective, model: Small) -> Hessian:
    most = objective.x._runtime.tuning.factored_columns
    return (_Dense if model.size <= most else _Implicit)(objective, model)


class Hessian:
    """For X less `centre`, which is the mean of its rows with their curvatures as weights."""

    def __init__(self, objective: Objective, model: Small) -> None:
        self._objective, x, scores = objective, objective.x, objective.scores(model)
        self._scores = scores.persist() if Context.of(x).can_hold(2 * scores.nbytes) else scores
        self._h = objective.weighted(_row_curvatures(self._scores))
        self._row_totals = self._h if self._h.ndim == 1 else self._h.sum(axis=1)
        self.centre = np.zeros(x.shape[1])
        if objective.can_centre:
            sums = sums_over_rows(x, self._row_totals)[0][:, 0]
            self.centre = sums[:-1] / (sums[-1] or 1)
        self._x = x - self.centre

    def times(self, step: Small) -> Small:
        raise NotImplementedError

    def solve(self, free: Small, target: Small) -> tuple[Small, bool]:
        """Solves `times(step) = target` in the `free` entries. Also says whether it converged."""
        raise NotImplementedError

    def largest_change(self, step: Small) -> float:
        """The most that `step` changes any row's log-probability of any class.

        Far below -100 that counts in proportion, since such a probability is 0 either way.
        """
        moved = scores_of(self._x, step)
        if moved.ndim == 1:
            depth = abs(self._scores)
        else:
            logs = log_softmax(self._scores)
            moved, depth = moved - (np.exp(logs) * moved).sum(axis=1, keepdims=True), -logs
        changes = abs(moved) / (1 + depth / 100)
        if (weights := self._objective.weights) is not None:
            changes = np.where((weights[:, None] if moved.ndim == 2 else weights) > 0, changes, 0)
        return float(changes.max())

    def _gram(self, factors: list[Array]) -> Small:
        """The Gram matrix of `[x, 1]` times each of the factors, side by side."""
        if len(factors) == 1:  # with no joined copy
            squares = factors[0] ** 2
            sums, inner = sums_over_rows(self._x, squares, gram(self._x * factors[0][:, None]))
            return _finite(np.block([[inner, sums[:-1]], [sums.T]]) / len(self._x))
        parts = [part for f in factors for part in (self._x * f[:, None], f[:, None])]
        return _finite(gram(concatenate(parts, axis=1)).compute() / len(self._x))


class _Dense(Hessian):
    def __init__(self, objective: Objective, model: Small) -> None:
        super().__init__(objective, model)
        rows, width = self._x.shape[1] + 1, self._objective.width
        if width == 1:
            self._matrix = self._gram([self._h**0.5])
        else:
            chances, weights = np.exp(log_softmax(self._scores)), self._objective.weights
            chances = chances if weights is None else chances * weights[:, None] ** 0.5
            if Context.of(chances).can_hold(2 * chances.nbytes):
                chances = chances.persist()
            blocks = -self._gram([chances[:, k] for k in range(width)])
            blocks, own = blocks.reshape(width, rows, width, rows), np.arange(width)
            # A class's own block is minus the sum of its others, in which nothing cancels.
            blocks[own, :, own] = 0
            blocks[own, :, own] = -blocks.sum(axis=2)
            self._matrix = blocks.transpose(1, 0, 3, 2).reshape(rows * width, -1)
        self._matrix[np.diag_indices(rows * width)] += self._objective.l2.repeat(width)

    def times(self, step: Small) -> Small:
        return (self._matrix @ step.ravel()).reshape(step.shape)

    def solve(self, free: Small, target: Small) -> tuple[Small, bool]:
        step: Small = np.zeros(target.shape)
        places = np.flatnonzero(free)
        sizes, factor = _scaled_factor(self._matrix[np.ix_(places, places)], _DAMPING)
        step[free] = scipy.linalg.cho_solve((factor, False), target[free] / sizes) / sizes
        return step, True


class _Implicit(Hessian):
    """A Hessian that is not stored: each product is a pass over X."""

    def __init__(self, objective: Objective, model: Small) -> None:
        super().__init__(objective, model)
        x, l2 = self._x, self._objective.l2
        diagonal = _finite(sums_over_rows(x * x, self._h)[0]) / len(x) + l2
        self._sizes, self._factor = safe_sqrt(diagonal), None
        if len(diagonal) <= x._runtime.tuning.factored_columns:
            # The classes share their columns' correlations.
            shared = self._gram([self._row_totals**0.5]) / self._objective.width + np.diag(l2[:, 0])
            self._factor = _scaled_factor(shared, _SHRINKAGE)[1]

    def times(self, step: Small) -> Small:
        moved = scores_of(self._x, step)
        if moved.ndim == 1:
            response = self._h * moved
        else:
            chances = np.exp(log_softmax(self._scores))
            # Measured from a likely class, so that the small chances' share is not rounded away.
            moved = moved - np.where(chances > 0.75, moved, 0).sum(axis=1, keepdims=True)
            mean = (chances * moved).sum(axis=1, keepdims=True)
            response = self._objective.weighted(chances * (moved - mean))
        product: Small = sums_over_rows(self._x, response)[0] / len(self._x)
        product += self._objective.l2 * step
        return product

    def solve(self, free: Small, target: Small) -> tuple[Small, bool]:
        units = free / self._sizes

        def times(v: Small) -> Any:
            return (units * self.times(units * v.reshape(free.shape))).ravel() + _DAMPING * v

        def decorrelated(v: Small) -> Any:
            if self._factor is None:
                return v
            return (free * normal_solve(self._factor, v.reshape(free.shape))).ravel()

        matrix, inverse = (
            scipy.sparse.linalg.LinearOperator((free.size,) * 2, f, dtype=np.float64)
            for f in (times, decorrelated)
        )
        step, unmet = scipy.sparse.linalg.cg(
            matrix, (units * target).ravel(), rtol=_CG_RTOL, maxiter=_MOST_CG_STEPS, M=inverse
        )
        return units * step.reshape(free.shape), not unmet


def _finite(sums: Small) -> Small:
    if not np.isfinite(sums).all():
        raise InvalidDataError(TOO_LARGE)
    return sums


def _scaled_factor(matrix: Small, damping: float) -> tuple[Small, Small]:
    """The roots of the diagonal, and Cholesky's factor of the matrix scaled by them and damped."""
    sizes = safe_sqrt(np.diag(matrix))
    scaled = matrix / sizes / sizes[:, None]
    while True:
        np.fill_diagonal(scaled, 1 + damping)
        factor, failed = scipy.linalg.lapack.dpotrf(scaled)
        if not failed:
            return sizes, factor
        damping *= 10
