"""The logistic loss and its gradient, each evaluation one round trip."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.array import Array
from mgdense.estimators.labels import Labels
from mgdense.functions import compute, sigmoid
from mgdense.linalg.triangle import Small


def log_softmax(scores: Array) -> Any:
    shifted: Any = scores - scores.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


class LogLoss:
    """The weighted mean loss of `x @ w + b`. `w` has a column for each class, or one for two."""

    def __init__(self, x: Array, labels: Labels, weights: Array | None) -> None:
        self.total = len(x) if weights is None else float(weights.sum())
        self._x, self._binary = x, len(labels.classes) == 2
        self.width = 1 if self._binary else len(labels.classes)
        self._chosen = labels.values == labels.codes[1] if self._binary else labels.one_hot()
        self._weights = None
        if weights is not None:
            relative = (weights * (len(x) / self.total)).astype(x.dtype).persist()
            self._weights = relative if self._binary else relative[:, None]

    def __call__(self, w: Small, b: Small) -> tuple[float, Small, Small]:
        """The loss, and its gradients by `w` and by `b`."""
        x, dtype = self._x, self._x.dtype
        losses: Any
        errors: Any
        if self._binary:
            z = x @ w[:, 0].astype(dtype) + dtype.type(b[0])
            against: Any = np.where(self._chosen, -z, z)
            losses, wrong = np.logaddexp(0, against), sigmoid(against)
            errors = np.where(self._chosen, -wrong, wrong)
        else:
            logs = log_softmax(x @ w.astype(dtype) + b.astype(dtype))
            losses, errors = np.where(self._chosen, -logs, 0), np.exp(logs) - self._chosen
        if self._weights is not None:
            losses, errors = losses * self._weights, errors * self._weights
        sums = compute(losses.sum(dtype=np.float64), x.T @ errors, errors.sum(axis=0))
        loss, by_w, by_b = (np.asarray(value, np.float64) / len(x) for value in sums)
        return float(loss), by_w.reshape(w.shape), by_b.reshape(b.shape)
