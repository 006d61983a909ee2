"""The metrics for distances between rows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from mgdense.errors import InvalidDataError

Metric = Literal["euclidean", "cosine", "inner"]


class DistanceNotFinite(InvalidDataError):
    """A distance is NaN or infinite. The client then finds the value that caused it."""


@dataclass(frozen=True)
class Distance:
    """Makes entry `i, j` of a product the distance between row `i` of A and column `j` of B.

    Such a product is never divided along its inner dimension.
    """

    metric: Literal["euclidean", "cosine"]
    centre: bytes = field(repr=False)
    """A float64 point near most rows. Any point is correct, and a good one saves recomputing."""


@dataclass(frozen=True)
class Ball:
    """The rows within a radius of a query."""

    metric: Metric
    radius: float
    side: int
    """1 for only those whose index is above the query's id, -1 for below, and 0 for all."""
