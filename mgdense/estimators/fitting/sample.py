"""Evenly spaced rows of X, which show how the loss curves."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.spatial

from mgdense.array import Array
from mgdense.context import Context
from mgdense.estimators.fitting.log_loss import LogLoss, log_softmax, scores_of, sums_over_rows
from mgdense.functions import compute, gram
from mgdense.linalg.triangle import Small

MOST_WHITENED_COLUMNS = 1024
_ROWS_PER_COLUMN = 64
_CLIENT_BYTES = 2 << 20  # NumPy is done with so few before a GPU could start
_OUTLYING = 64  # the square of a standardized value
_SKETCH_ROWS = 8


class Sample:
    """Its columns are X's, less `centre` and divided by `unit`."""

    def __init__(self, loss: LogLoss, centre: Small, unit: Small) -> None:
        x, self._centre, self._unit = loss.x, centre.astype(loss.x.dtype), unit
        self.is_narrow = x.shape[1] <= MOST_WHITENED_COLUMNS
        needed = _ROWS_PER_COLUMN * max(x.shape[1] * self.is_narrow, loss.width)
        step = max(1, len(x) // max(needed, min(max(len(x) // 16, 2048), 16384)))
        rows: Any = x[::step]
        self._weights: Any = None if loss.weights is None else loss.weights[::step]
        if rows.nbytes <= _CLIENT_BYTES:
            rows, self._weights = compute(rows, self._weights)
        self._rows = (rows - self._centre) * (1 / unit).astype(x.dtype)
        is_worth_storing = step >= 8 or x.reads_files
        if isinstance(rows, Array) and is_worth_storing and Context.of(x).can_hold(rows.nbytes):
            self._rows = self._rows.persist()

    def products(self) -> tuple[Small, Small, Small]:
        """Each column's mean square, the same without outliers, and the columns' mean products.

        For many columns, a sketch with a few rows stands in for the products.
        """
        rows, count = self._rows, len(self._rows)
        rows = rows if self._weights is None else rows * np.sqrt(self._weights)[:, None]
        squares = rows * rows
        usual = np.minimum(squares, _OUTLYING).sum(axis=0)
        if self.is_narrow:
            both = gram(rows, precision="auto") if isinstance(rows, Array) else rows.T @ rows
            usual, both = compute(usual, both)
            return np.diag(both) / count, usual / count, both / np.float64(count)
        # Random sums of the rows roughly keep the distances between columns.
        mix = np.random.default_rng(0).standard_normal((_SKETCH_ROWS, count), np.float32)
        totals, usual, sketch = compute(squares.sum(axis=0), usual, mix @ rows)
        return totals / count, usual / count, sketch / np.sqrt(_SKETCH_ROWS * count)

    def curvature(self, model: Small) -> tuple[Small, Small, Small]:
        """For each class, the rows' mean curvature, and the columns' two moments weighted by it."""
        u, w = self._rows, model[:-1]
        scores = scores_of(u, np.vstack((w * self._unit[:, None], model[-1] + self._centre @ w)))
        chances = 1 / (1 + np.exp(abs(scores))) if scores.ndim == 1 else np.exp(log_softmax(scores))
        h = chances * (1 - chances)
        if self._weights is not None:
            h = h * (self._weights if h.ndim == 1 else self._weights[:, None])
        h = h.persist() if isinstance(h, Array) and h.ndim == 2 else h
        firsts, seconds = sums_over_rows(u, h, (u * u).T @ h)
        return firsts[-1] / len(u), firsts[:-1] / firsts[-1], seconds.reshape(w.shape) / firsts[-1]


def has_twins(sketch: Small, reach: float) -> bool:
    """Whether two columns lie that close together, apart from their signs."""
    points = (sketch * np.sign(sketch[0])).T
    distances = scipy.spatial.KDTree(points).query(points, 2, distance_upper_bound=reach)[0]
    return bool(np.isfinite(distances[:, 1]).any())
