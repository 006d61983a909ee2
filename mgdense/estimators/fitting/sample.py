"""Evenly spaced rows of X, which show how the loss curves."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import numpy as np

from mgdense.arrays.array import Array
from mgdense.arrays.functions import compute, gram
from mgdense.backends.cpu.products import blas_threads
from mgdense.context import Context
from mgdense.estimators.fitting.objective import Objective, log_softmax, scores_of, sums_over_rows
from mgdense.linalg.triangle import Small

_ROWS_PER_COLUMN = 64
_OUTLYING = 64  # the square of a standardized value
_SKETCH_ROWS = 8
_LEAST_CHANGES = 8


class Sample:
    """The sampled rows, less `centre` and divided by `unit`."""

    def __init__(self, objective: Objective, centre: Small, unit: Small) -> None:
        x, self._centre, self._unit = objective.x, centre.astype(objective.x.dtype), unit
        self.is_narrow = x.shape[1] <= x._runtime.tuning.whitened_columns
        needed = _ROWS_PER_COLUMN * max(x.shape[1] * self.is_narrow, objective.width)
        step = max(1, len(x) // max(needed, min(max(len(x) // 16, 2048), 16384)))
        rows: Any = x[::step]
        self._weights: Any = None if objective.weights is None else objective.weights[::step]
        if rows.nbytes <= x._runtime.tuning.client_sample_bytes:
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
            with self._threads():
                both = gram(rows, precision="auto") if isinstance(rows, Array) else rows.T @ rows
            usual, both = compute(usual, both)
            return np.diag(both) / count, usual / count, both / np.float64(count)
        # Random sums of the rows roughly keep the distances between columns.
        sketch = _sketch_weights(count) @ rows
        totals, usual, sketch = compute(squares.sum(axis=0), usual, sketch)
        return totals / count, usual / count, sketch / np.sqrt(_SKETCH_ROWS * count)

    def curvature(self, model: Small, columns: Small) -> tuple[Any, ...]:
        """For each class, the rows' mean curvature, and each column's mean and mean square.

        Those two take the curvatures as weights. If there are several `columns`, a few rows of them
        follow, and then those rows' curvatures.
        """
        u, w = self._rows, model[:-1]
        with self._threads():
            scaled = np.vstack((w * self._unit[:, None], model[-1] + self._centre @ w))
            z = scores_of(u, scaled)
            chances = 1 / (1 + np.exp(abs(z))) if z.ndim == 1 else np.exp(log_softmax(z))
            h = chances * (1 - chances)
            if self._weights is not None:
                h = h * (self._weights if h.ndim == 1 else self._weights[:, None])
            h = h.persist() if isinstance(h, Array) else h
            step = max(1, len(u) // (8 * len(columns) + 128))
            few = slice(step // 2, None, step)
            some = (u[few][:, columns], h[few]) if len(columns) > 1 else ()
            firsts, seconds, *rows = sums_over_rows(u, h, (u * u).T @ h, *some)
        totals = firsts[-1]
        squares = seconds.reshape(w.shape) / totals
        return totals / len(u), firsts[:-1] / totals, squares, *rows

    def _threads(self) -> AbstractContextManager[None]:
        return blas_threads(None if isinstance(self._rows, Array) else 1)


@lru_cache(maxsize=2)
def _sketch_weights(count: int) -> Small:
    """They are cached, since drawing them takes half as long as a GPU's pass over gigabytes."""
    return np.random.default_rng(0).standard_normal((_SKETCH_ROWS, count), np.float32)


def correlations_of(rows: Small, centres: bool) -> Small:
    """A column that seldom changes counts as independent, since two such may coincide by chance."""
    varies = (rows[1:] != rows[:-1]).sum(axis=0) >= _LEAST_CHANGES
    rows = rows - rows.mean(axis=0) if centres else rows
    products = rows.T @ rows
    weight = np.where(varies, np.diag(products) ** -0.5, 0)
    scaled: Small = products * np.outer(weight, weight)
    return scaled


def has_twins(sketch: Small, reach: float) -> bool:
    """Whether two columns ("twins") lie within `reach` of each other, apart from their signs."""
    points = sketch * np.sign(sketch[0])
    width = 2 * reach
    # Twins share a strip of one coordinate in one of two grids, and are near in another's order.
    for offset in (0, 0.5):
        strips = np.floor(points[1] / width + offset).astype(np.float64)
        places = strips * (points[0].max(initial=0) + width) + points[0]
        order = np.argsort(places)
        ordered, places = points.take(order, axis=1), places[order]
        near = np.searchsorted(places, places + reach, "right") - np.arange(len(places))
        for gap in range(1, near.max(initial=0)):
            left = np.flatnonzero(near > gap)
            differences = ordered.take(left + gap, axis=1) - ordered.take(left, axis=1)
            if (np.einsum("ij,ij->j", differences, differences) < reach**2).any():
                return True
    return False
