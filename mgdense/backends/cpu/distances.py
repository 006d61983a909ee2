"""Distances in NumPy. A float64 product screens each tile, and the candidates are checked."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from mgdense.backends.block_primitives.pair_kernels import (
    Centred,
    Cutoff,
    Listing,
    PairKernels,
    Rows,
    check_finite,
)
from mgdense.backends.cpu.exact_distances import of_pairs
from mgdense.expr.distances import Ball, Metric
from mgdense.expr.dtypes import FLOAT64, INT64, HostArray
from mgdense.layout import as_slice, spans

_TILE, _LEAST_QUERIES, _LEAST_ROWS = 1 << 18, 256, 32
_IN_CACHE = 1 << 15


def _side(metric: Metric, given: HostArray, centre: HostArray) -> Centred:
    """Rows for the screen: centred for the Euclidean metric, and normalized for the cosine."""
    moved = values = given.astype(FLOAT64)
    if metric == "euclidean":
        moved = values - centre
    squares = np.einsum("ij,ij->i", moved, moved)
    if metric == "cosine":  # a NaN makes all the row's pairs candidates
        is_safe = (squares > 1e-250) & (squares < 1e250)
        factors = np.where(is_safe, squares**-0.5, np.where(squares == 0, 0, np.nan))
        moved, squares = values * factors[:, None], np.ones(len(values))
    return Centred(values, moved, squares)


class _Tile:
    """A score is the distance, or for the Euclidean metric half its square."""

    def __init__(self, metric: Metric, queries: Centred, rows: Centred) -> None:
        self._metric, self._queries, self._rows = metric, queries, rows
        self._shared = queries.squares / 2 if metric == "euclidean" else float(metric == "cosine")
        self._error = (queries.values.shape[1] + 16) * 2.0**-50

    @cached_property
    def _bounds(self) -> tuple[Any, Any, Any]:
        """Each pair's least score, less `_shared`, and the rest of its error, by query and by row.

        Each row has its own, so that an outlier does not make candidates of the other pairs.
        """
        ours, theirs = self._queries, self._rows
        scores = -ours.moved @ theirs.moved.T
        # Two norms' product is at most half the sum of their squares, scaled by any ratio.
        ratio = 1.0
        if self._metric == "inner":
            typical = [np.median(side.squares) + 1e-150 for side in (ours, theirs)]
            ratio = np.sqrt(typical[0] / typical[1])
        by_query = self._error * (ours.squares + 1e-300) / ratio + 1e-300
        by_row = self._error * (theirs.squares + 1e-300) * ratio
        scores += (theirs.squares / 2 if self._metric == "euclidean" else 0) - by_row
        return scores, by_query, by_row

    def candidates(self, distances: Any) -> HostArray:
        """The pairs that may be within each query's distance."""
        score = np.square(distances) / 2 if self._metric == "euclidean" else distances
        return self._within(score + abs(score) * 2.0**-50 - self._shared + self._bounds[1])

    def among_best(self, k: int) -> HostArray:
        """The pairs that may be among the tile's best for each query."""
        scores, by_query, by_row = self._bounds
        most = scores + 2 * by_row
        last = most.min(axis=1) if k == 1 else np.partition(most, k - 1)[:, k - 1]
        return self._within(last + 2 * by_query)

    def _within(self, limits: HostArray) -> HostArray:
        return np.asarray(~(self._bounds[0] > limits[:, None]))

    def exact(self, candidates: HostArray) -> tuple[HostArray, HostArray, HostArray]:
        """Each pair's query, row and distance, in that order."""
        queries, rows = np.divmod(np.flatnonzero(candidates), candidates.shape[1])
        found = of_pairs(self._metric, self._queries.values, self._rows.values, queries, rows)
        check_finite(np.isfinite(found).all())
        return queries, rows, found


def _tiles(metric: Metric, queries: HostArray, rows: Rows) -> Iterator[tuple[slice, int, _Tile]]:
    """Each with its queries' positions and its first row's index. A query meets rows in order."""
    count, most = len(rows.values), max(_LEAST_ROWS, 4 * _TILE // queries.shape[1])
    length = min(count, most, _TILE // min(len(queries), _LEAST_QUERIES))
    centre = np.median(rows.values[:: -(-count // 64)].astype(FLOAT64), axis=0)
    for own in map(as_slice, spans(len(queries), most)):
        ours = _side(metric, queries[own], centre)
        for span in spans(count, length):
            theirs = _side(metric, rows.values[as_slice(span)], centre)
            for part in spans(len(ours.values), _TILE // length):
                some = Centred(*(x[as_slice(part)] for x in ours))
                positions = slice(own.start + part.start, own.start + part.stop)
                yield positions, rows.first + span.start, _Tile(metric, some, theirs)


def _merge(
    distances: HostArray, indices: HostArray, queries: HostArray, rows: HostArray, found: HostArray
) -> None:
    """Adds pairs, which are in order, to the lists of their queries."""
    met, starts, counts = np.unique(queries, return_index=True, return_counts=True)
    k, slots = distances.shape[1], np.repeat(np.arange(len(met)), counts)
    wide = np.full((len(met), k + counts.max()), np.inf)
    origins = np.zeros(wide.shape, INT64)
    wide[:, :k], origins[:, :k] = distances[met], indices[met]
    places = slots, k + np.arange(len(rows)) - starts[slots]
    wide[places], origins[places] = found, rows
    order = np.argsort(wide, kind="stable")[:, :k]
    distances[met], indices[met] = (np.take_along_axis(x, order, 1) for x in (wide, origins))


class CpuPairs(PairKernels):
    scratch_bytes = 1 << 26

    def centred(self, metric: Metric, values: HostArray, centre: HostArray) -> Centred:
        given = values
        if metric == "cosine":
            _, given, _ = _side(metric, values, centre)
            given[~values.any(axis=1)] = np.nan
        return _side("euclidean", given, centre)._replace(values=values)

    def measure(
        self, metric: Metric, queries: Centred, rows: Centred, cutoff: Cutoff, out: HostArray
    ) -> None:
        products, cancelled = (-2 * queries.moved) @ rows.moved.T, np.empty(out.shape, bool)
        for own in map(as_slice, spans(len(out), _IN_CACHE // out.shape[1])):
            squares, both = products[own], queries.squares[own, None] + rows.squares
            squares += both
            both *= cutoff.share
            both += cutoff.floor
            cancelled[own] = ~(squares > both) | (squares == np.inf)
            out[own] = np.sqrt(squares) if metric == "euclidean" else np.minimum(squares / 2, 2)
        pairs = np.divmod(np.flatnonzero(cancelled), out.shape[1])
        out[pairs] = of_pairs(metric, queries.values, rows.values, *pairs)

    def improve(
        self,
        metric: Metric,
        queries: HostArray,
        rows: Rows,
        distances: HostArray | None,
        indices: HostArray,
    ) -> None:
        k = indices.shape[1]
        distances = np.full(indices.shape, np.inf) if distances is None else distances
        for own, first, tile in _tiles(metric, queries, rows):
            candidates = tile.candidates(last := distances[own, -1])
            if candidates.shape[1] > k and np.count_nonzero(candidates) > 2 * k * len(candidates):
                candidates &= tile.among_best(k)
            asking, met, found = tile.exact(candidates)
            if (better := found < last[asking]).any():
                pairs = asking[better], first + met[better], found[better]
                _merge(distances[own], indices[own], *pairs)

    def count(
        self,
        ball: Ball,
        queries: HostArray,
        ids: HostArray,
        rows: Rows,
        counts: HostArray,
        stops_at_one: bool,
    ) -> None:
        done = counts if stops_at_one else None
        for own, asking, _, _ in _within(ball, queries, ids, rows, done):
            counts[own] += np.bincount(asking, minlength=own.stop - own.start)

    def list(
        self, ball: Ball, queries: HostArray, ids: HostArray, rows: Rows, listing: Listing
    ) -> None:
        for own, asking, met, found in _within(ball, queries, ids, rows, None):
            start = listing.count[0]
            listing.count[0] = stop = start + len(met)
            if stop <= len(listing.ids):
                for column, values in zip(listing, (ids[own][asking], met, found), strict=False):
                    column[start:stop] = values


def _within(
    ball: Ball, queries: HostArray, ids: HostArray, rows: Rows, done: HostArray | None
) -> Iterator[tuple[slice, HostArray, HostArray, HostArray]]:
    for own, first, tile in _tiles(ball.metric, queries, rows):
        if done is not None and done[own].all():
            continue
        candidates = tile.candidates(np.float64(ball.radius))
        if ball.side:
            on_side = np.greater if ball.side > 0 else np.less
            candidates &= on_side(first + np.arange(candidates.shape[1]), ids[own, None])
        if done is not None:
            candidates[done[own] > 0] = False
        asking, met, found = tile.exact(candidates)
        inside = found <= ball.radius
        yield own, asking[inside], first + met[inside], found[inside]
