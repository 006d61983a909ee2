"""What a fit minimizes: the loss and the penalties."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mgdense.estimators.fitting.log_loss import LogLoss
from mgdense.linalg.triangle import Small


class Objective(NamedTuple):
    loss: LogLoss
    l2: Small
    """A column with the strength for each row of a model, as is `l1`."""
    l1: Small
    has_intercept: bool
    shares: Small
    """Each class's share of the total weight."""

    @property
    def can_centre(self) -> bool:
        """Whether the intercept can make up for a shift of X at no cost."""
        return self.has_intercept and not (self.l2[-1] or self.l1[-1])

    def smooth(self, model: Small) -> tuple[float, Small]:
        """The value and the gradient, without the L1 term."""
        value, gradient = self.loss(model)
        gradient[-1] *= self.has_intercept
        return value + float((self.l2 * model**2).sum()) / 2, gradient + self.l2 * model

    def l1_term(self, model: Small) -> float:
        return float((self.l1 * np.abs(model)).sum())

    def balanced(self, values: Small) -> Small:
        """With a sum of 0 over the classes, which changes no probability and suits an L2 term."""
        if self.loss.width == 1:
            return values
        shifted: Small = values - values.mean(axis=1, keepdims=True) * (self.l1 == 0)
        return shifted

    def least_penalised(self, model: Small) -> Small:
        """The same probabilities, with each row shifted to where its penalties are least."""
        if (width := self.loss.width) == 1:
            return model
        # The best shift is the median of a row's values and of these, where the slope may be 0.
        pulls = self.l1 * np.linspace(-1, 1, width + 1).round(12)
        with np.errstate(divide="ignore", invalid="ignore"):
            flat = model.mean(axis=1, keepdims=True) + pulls / self.l2
        shifts = np.median(np.hstack((model, np.where(np.isnan(flat), 0, flat))), axis=1)
        shifted: Small = model - shifts[:, None]
        return shifted
