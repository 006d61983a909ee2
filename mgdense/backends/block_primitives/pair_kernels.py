"""What distances need of a back end: work on some queries and some rows, both in C order."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from mgdense.expr.distances import Ball, DistanceNotFinite, Metric
from mgdense.expr.dtypes import HostArray


class Rows(NamedTuple):
    values: Any
    first: int
    """The first one's index in the whole matrix."""


class Listing(NamedTuple):
    """Room for pairs, and in `count` how many have been found, whether or not they fitted."""

    ids: Any
    indices: Any
    distances: Any
    count: Any


class Centred(NamedTuple):
    values: Any
    moved: Any
    """In float64, and for the cosine normalized first. A row that cannot be is NaN."""
    squares: Any
    """The squared norms of `moved`."""


class Doubt(NamedTuple):
    """A square from a product is kept if it is finite and over `share * (|a|² + |b|²) + floor`."""

    share: float
    floor: float


class PairKernels(ABC):
    """Each search raises `DistanceNotFinite` if it meets a distance that is NaN or infinite."""

    scratch_bytes: int
    """The most that a copy of some rows should take."""

    @abstractmethod
    def centred(self, metric: Metric, values: Any, centre: HostArray) -> Centred: ...

    @abstractmethod
    def measure(
        self, metric: Metric, queries: Centred, rows: Centred, doubt: Doubt, out: Any
    ) -> None:
        """Writes every pair's distance to `out`, each of whose rows is contiguous."""

    @abstractmethod
    def improve(
        self, metric: Metric, queries: Any, rows: Rows, distances: Any, indices: Any
    ) -> None:
        """Merges the rows into each query's sorted list, whose indices so far are all lower."""

    @abstractmethod
    def assign(self, metric: Metric, queries: Any, rows: Rows, indices: Any) -> None:
        """Sets each query's nearest row. It need not check the distances, or wait for the GPU."""

    @abstractmethod
    def count(
        self, ball: Ball, queries: Any, ids: Any, rows: Rows, counts: Any, stops_at_one: bool
    ) -> None:
        """Adds to `counts`."""

    @abstractmethod
    def list(self, ball: Ball, queries: Any, ids: Any, rows: Rows, listing: Listing) -> None:
        """Appends, in any order."""


def check_finite(is_finite: Any) -> None:
    if not is_finite:
        raise DistanceNotFinite("a distance is NaN or infinite; mg.validate finds such values")
