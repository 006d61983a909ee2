"""Statistics of columns in which NaN stands for a missing value."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.arrays.array import Array
from mgdense.arrays.functions import compute
from mgdense.errors import InvalidDataError
from mgdense.estimators.base import Moments, lazy_moments, refuse_infinite


def present_moments(x: Array, weights: Array | None) -> tuple[Moments, Any]:
    """With the count or weight of the rows: one number, or if any is missing, each column's."""
    mean, variance = compute(*lazy_moments(x, weights))
    if np.isfinite([mean, variance]).all():
        return Moments(mean, variance), len(x) if weights is None else float(weights.sum())
    refuse_infinite(x)
    is_present: Any = ~np.isnan(x)
    shares = is_present if weights is None else is_present * weights[:, None]
    count = shares.sum(axis=0)

    def average(values: Array) -> Any:
        return (np.where(is_present, values, 0) * shares).sum(axis=0) / count

    mean = average(wide := x.astype(np.float64))
    mean, variance, count = compute(mean, average((wide - mean) ** 2), count)
    if not np.isfinite([mean, variance])[:, count > 0].all():
        raise InvalidDataError("X's values are too large to add up in float64; scale them down")
    return Moments(mean, variance), count
