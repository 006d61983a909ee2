"""Evenly spaced rows of X, which show how the loss curves."""

from __future__ import annotations

from collections.abc import Iterator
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
_UNCERTAIN = 1 / 8  # of the mean curvature
_LEAST_CHANGES = 8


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
        u, h = self._rows, self._curvatures(self._rows, self._weights, model)
        h = h.persist() if isinstance(h, Array) and h.ndim == 2 else h
        firsts, seconds = sums_over_rows(u, h, (u * u).T @ h)
        totals = firsts[-1]
        return totals / len(u), firsts[:-1] / totals, seconds.reshape(u.shape[1], -1) / totals

    def uncertain_rows(self, model: Small, levels: Small, columns: Small) -> Iterator[Small]:
        """For each class, these columns of a few rows whose curvature is not far below `levels`."""
        step = max(1, len(self._rows) // (8 * len(columns) + 128))
        few = slice(step // 2, None, step)
        rows, weights = compute(
            self._rows[few], None if self._weights is None else self._weights[few]
        )
        h = self._curvatures(rows, weights, model).reshape(len(rows), -1)
        rows = rows[:, columns].astype(np.float64)
        return (rows[kept] for kept in (h >= _UNCERTAIN * levels).T)

    def _curvatures(self, u: Any, weights: Any, model: Small) -> Any:
        w = model[:-1]
        scores = scores_of(u, np.vstack((w * self._unit[:, None], model[-1] + self._centre @ w)))
        chances = 1 / (1 + np.exp(abs(scores))) if scores.ndim == 1 else np.exp(log_softmax(scores))
        h = chances * (1 - chances)
        return h if weights is None else h * (weights if h.ndim == 1 else weights[:, None])


def correlations_of(rows: Small, centres: bool) -> Small:
    """A column that seldom changes counts as independent, since two such may coincide by chance."""
    varies = (rows[1:] != rows[:-1]).sum(axis=0) >= _LEAST_CHANGES
    rows = rows - rows.mean(axis=0) if centres else rows
    products = rows.T @ rows
    weight = np.where(varies, np.diag(products) ** -0.5, 0)
    scaled: Small = products * np.outer(weight, weight)
    return scaled


def has_twins(sketch: Small, reach: float) -> bool:
    """Whether two columns lie that close together, apart from their signs."""
    points = (sketch * np.sign(sketch[0])).T
    distances = scipy.spatial.KDTree(points).query(points, 2, distance_upper_bound=reach)[0]
    return bool(np.isfinite(distances[:, 1]).any())
