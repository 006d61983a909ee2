"""What the logistic fit minimizes. Its value and gradient take one evaluation together.

A *model* is a matrix with a row of coefficients for each column of X and a last row of intercepts.
It has a column for each class, or one column for two classes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mgdense.arrays.array import Array
from mgdense.arrays.functions import compute, sigmoid
from mgdense.linalg.triangle import Small


def log_softmax(scores: Array) -> Any:
    shifted: Any = scores - scores.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def scores_of(x: Array, model: Small) -> Array:
    """A vector for two classes, and otherwise a column for each class."""
    model = model.astype(x.dtype)
    columns = model if model.shape[1] > 1 else model[:, 0]
    scores: Array = x @ columns[:-1] + columns[-1]
    return scores


def with_origin(model: Small, origin: Small) -> Small:
    """The model that gives the same scores for X less `origin`."""
    return np.vstack((model[:-1], model[-1] + origin @ model[:-1]))


def sums_over_rows(x: Array, values: Array, *more: Array) -> tuple[Any, ...]:
    """`[x, 1].T @ values` in the shape of a model, and the values of `more` from the same pass."""
    by_column, total, *rest = compute(x.T @ values, values.sum(axis=0), *more)
    width = values.shape[1] if values.ndim == 2 else 1
    return np.append(by_column, total).astype(np.float64).reshape(-1, width), *rest


@dataclass(frozen=True, eq=False)
class Objective:
    """The weighted mean loss of a model, plus its penalties."""

    x: Array
    chosen: Array
    """For two classes, whether a row has the second. Otherwise a flag for each class."""
    weights: Array | None
    """Their mean is 1."""
    shares: Small
    """Each class's share of the total weight."""
    l2: Small
    """A column with the strength for each row of a model, as is `l1`."""
    l1: Small
    has_intercept: bool
    excluded: Array | None = None
    """In the shape of the scores: the wrong classes that are taken to have no chance."""
    is_precise: bool = False
    """Whether a row's error keeps its digits however small it is, which takes more work."""

    @property
    def width(self) -> int:
        return self.chosen.shape[1] if self.chosen.ndim == 2 else 1

    @property
    def can_centre(self) -> bool:
        """Whether the intercept can make up for a shift of X at no cost."""
        return self.has_intercept and not (self.l2[-1] or self.l1[-1])

    @cached_property
    def _signs(self) -> Any:
        """For two classes, the sign that turns a score into the log-odds of the wrong class."""
        one = self.x.dtype.type(1)
        return np.where(self.chosen, -one, one)

    def precise(self) -> Self:
        return replace(self, x=self.x.astype(np.float64), is_precise=True)

    def scores(self, model: Small) -> Any:
        scores = scores_of(self.x, model)
        if self.excluded is None:
            return scores
        return np.where(self.excluded, np.where(self.chosen, np.inf, -np.inf), scores)

    def without_falling(self, moved: Array) -> Self | None:
        """Excludes the wrong classes whose odds clearly fall when the scores move by so much."""
        if self.width == 1:
            odds: Any = moved * self._signs
        else:
            odds = moved - np.where(self.chosen, moved, 0).sum(axis=1, keepdims=True)
        before = False if self.excluded is None else self.excluded
        excluded = ((odds < -0.1) | before).persist()
        return replace(self, excluded=excluded) if (excluded != before).any() else None

    def weighted(self, values: Any) -> Any:
        if self.weights is None:
            return values
        return values * (self.weights[:, None] if values.ndim == 2 else self.weights)

    def loss(self, model: Small) -> tuple[float, Small]:
        """The value and the gradient, without the penalties."""
        scores, chosen = self.scores(model), self.chosen
        if self.width == 1:
            against = scores * self._signs
            losses, errors = np.logaddexp(0, against), sigmoid(against) * self._signs
        else:
            logs = log_softmax(scores)
            losses, chances = np.where(chosen, -logs, 0), np.exp(logs)
            errors = chances - chosen
            if self.is_precise:
                errors = np.where(chosen, -other_chances(chances, chosen), chances)
        total = self.weighted(losses).sum(dtype=np.float64)
        gradient, loss = sums_over_rows(self.x, self.weighted(errors), total)
        return float(loss) / len(self.x), gradient / len(self.x)

    def constant_gradient(self) -> Array:
        """For two classes, the coefficients' gradient at the best model that ignores X, lazily.

        It is a reduction of X's columns, so it shares a pass with others.
        """
        errors = self.weighted(np.where(self.chosen, -self.shares[0], self.shares[1]))
        gradient: Array = (self.x * errors[:, None]).mean(axis=0)
        return gradient

    def smooth(self, model: Small) -> tuple[float, Small]:
        """The value and the gradient, without the L1 term."""
        value, gradient = self.loss(model)
        gradient[-1] *= self.has_intercept
        return value + float((self.l2 * model**2).sum()) / 2, gradient + self.l2 * model

    def balanced(self, values: Small) -> Small:
        """Shifts rows with no L1 term to a sum of 0, which changes no probability."""
        if self.width == 1:
            return values
        shifted: Small = values - values.mean(axis=1, keepdims=True) * (self.l1 == 0)
        return shifted

    def least_penalised(self, model: Small) -> Small:
        """The same probabilities, with each row shifted to where its penalties are least."""
        if (width := self.width) == 1:
            return model
        # The best shift is the median of a row's values and of these, where the slope may be 0.
        pulls = self.l1 * np.linspace(-1, 1, width + 1).round(12)
        with np.errstate(divide="ignore", invalid="ignore"):
            flat = model.mean(axis=1, keepdims=True) + pulls / self.l2
        shifts = np.median(np.hstack((model, np.where(np.isnan(flat), 0, flat))), axis=1)
        shifted: Small = model - shifts[:, None]
        return shifted


def other_chances(chances: Any, picked: Any) -> Any:
    """1 minus the chance of each row's picked class, with its digits however small it is."""
    return np.where(picked, 0, chances).sum(axis=1, keepdims=True)
