"""Distances between rows: as a matrix, and as routines that compare a block with a table."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from mgdense.errors import InvalidDataError
from mgdense.expr.block_primitives import Routine

Metric = Literal["euclidean", "cosine", "inner"]


class DistanceNotFinite(InvalidDataError):
    """Only the client can say which value caused it."""


@dataclass(frozen=True)
class Distance:
    """Makes entry `i, j` of a product the distance between row `i` of A and column `j` of B.

    Such a product is never divided along its inner dimension.
    """

    metric: Literal["euclidean", "cosine"]
    centre: bytes = field(repr=False)
    """A float64 point near most rows. Any meets the bound, and a good one does so sooner."""


@dataclass(frozen=True)
class Nearest(Routine):
    """For each query, the distances and indices of its nearest rows, or with one type the indices.

    Where rows run out, the distance is infinite.
    """

    metric: Metric
    holds_queries: bool
    """Whether the block has the queries and the table the rows, and not the other way round."""


@dataclass(frozen=True)
class Ball:
    """The rows within a radius of a query."""

    metric: Metric
    radius: float
    side: int
    """1 for only those whose index is above the query's id, -1 for below, and 0 for all."""


@dataclass(frozen=True)
class CountWithin(Routine):
    """For tables of queries and of their ascending ids: how many of the block's rows each has."""

    ball: Ball
    stops_at_one: bool = False
    """Then a count says only whether there is any."""


@dataclass(frozen=True)
class ListWithin(Routine):
    """For the same tables: each pair's id, row and distance, in the order of the first two."""

    ball: Ball
