"""What distances need of a back end: work on some queries and some rows, both in C order.

For a block of distances, a float64 product of the centred rows gives each square as
`|a|² + |b|² - 2 a·b`. That cancels for close pairs, so those are computed from their differences.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mgdense.backends.tiling import with_epilogue, with_products
from mgdense.expr.distances import Ball, DistanceNotFinite, Metric
from mgdense.expr.dtypes import FLOAT32, FLOAT64, DType, HostArray
from mgdense.expr.formula import Fused
from mgdense.expr.work import Assemble, Multiply
from mgdense.layout import as_slice, spans

_TOLERANCES = {FLOAT32: 2.0**-24, FLOAT64: 2.0**-34}
"""The relative error that a distance from the product may have."""
_LEAST_SCRATCH = 1 << 23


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


class Cutoff(NamedTuple):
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
        self, metric: Metric, queries: Centred, rows: Centred, cutoff: Cutoff, out: Any
    ) -> None:
        """Writes every pair's distance to `out`, each of whose rows is contiguous."""

    @abstractmethod
    def improve(
        self, metric: Metric, queries: Any, rows: Rows, distances: Any, indices: Any
    ) -> None:
        """Merges the rows into each query's sorted list, whose indices so far are all lower.

        With no `distances`, it sets each query's nearest row, and need not check or wait.
        """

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


def cutoff_for(metric: Metric, width: int, dtype: DType) -> Cutoff:
    """Centring, the norms and the product lose at most `error` times `|a|² + |b|²` of a square."""
    error, tolerance = (width + 8) * 2.0**-52, _TOLERANCES[dtype]
    if metric == "euclidean":  # the root halves the error, and the floor is for underflow
        return Cutoff(error / (2 * tolerance), 2.0**-900)
    # Normalizing rounds each row's length by up to `error`, and its direction by 2**-53.
    return Cutoff(2 * error / tolerance, (2.0**-49 / tolerance) ** 2 + error**2 / tolerance)


def distance_block(
    backend: Any, empty: Callable[..., Any], work: Multiply, inputs: Sequence[Any]
) -> Any:
    """Makes the distances a slab at a time. `empty` makes an array of a shape and a type."""
    assert work.distance is not None
    inputs, metric = backend.resident(inputs), work.distance.metric
    if work.epilogue is not None:
        return with_epilogue(backend, work, inputs)
    kernels: PairKernels = backend.pair_kernels()
    a, b = (work.a, work.b.T) if work.order == "C" else (work.b.T, work.a)
    (m, width), n = a.shape, b.shape[0]
    out, cutoff = empty((m, n), work.dtype), cutoff_for(metric, width, work.dtype)
    centre = np.frombuffer(work.distance.centre)

    def centred(side: Fused, span: range) -> Centred:
        (part,), blocks = with_products(backend, [side.part((span, range(width)))], inputs, "C")
        rows = Assemble.of(part, "C", in_transit=True)
        return kernels.centred(metric, backend.run(rows, blocks), centre)

    room = min(max(work.scratch_bytes, _LEAST_SCRATCH), kernels.scratch_bytes) // 8
    most = max(room // (4 * width), 1)
    for cols in spans(n, min(most, max(math.isqrt(room), room // m))) if m else ():
        theirs = centred(b, cols)
        for rows in spans(m, min(most, room // len(cols))):
            kernels.measure(
                metric, centred(a, rows), theirs, cutoff, out[as_slice(rows), as_slice(cols)]
            )
    return out if work.order == "C" else out.T
