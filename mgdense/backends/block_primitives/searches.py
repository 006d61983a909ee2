"""The block primitives that search by distance, through either back end's `PairKernels`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from mgdense.backends.block_primitives.pair_kernels import Listing, PairKernels, Rows
from mgdense.backends.block_primitives.tiles import BlockTiles
from mgdense.errors import InvalidDataError
from mgdense.expr.distances import Ball, Metric
from mgdense.expr.dtypes import FLOAT64, INT64
from mgdense.expr.work import BlockPrimitive
from mgdense.layout import as_slice, spans

NO_ROW = np.iinfo(INT64).max


def _row_chunks(block: BlockTiles, kernels: PairKernels, span: range) -> Iterator[Rows]:
    width, itemsize = block.shape[1], block.work.values.dtype.itemsize
    most = len(span) if block.is_in_place else kernels.scratch_bytes // (width * itemsize)
    for part in spans(len(span), most):
        own = span[as_slice(part)]
        yield Rows(block.stored((own, range(width))), block.work.region[0].start + own.start)


class Nearest(BlockPrimitive):
    """For each query, the distances and indices of its nearest rows, or with one type the indices.

    Where rows run out, the distance is infinite.
    """

    metric: Metric
    holds_queries: bool
    """Whether the block has the queries and the table the rows, and not the other way round."""

    def run(self, block: BlockTiles, table: Any) -> Any:
        xp, shape, metric = block.xp, block.work.shape, self.metric
        kernels: PairKernels = block.backend.pair_kernels()
        indices = xp.full(shape, NO_ROW, INT64)
        found = xp.full(shape, np.inf, FLOAT64) if block.work.dtypes[1:] else None
        for chunk in _row_chunks(block, kernels, range(block.shape[0])):
            if not self.holds_queries:
                kernels.improve(metric, table, chunk, found, indices)
                continue
            start = chunk.first - block.work.region[0].start
            own, rows = slice(start, start + len(chunk.values)), Rows(table, 0)
            distances = None if found is None else found[own]
            kernels.improve(metric, chunk.values, rows, distances, indices[own])
        return indices if found is None else (found, indices)


def _candidates(
    block: BlockTiles, kernels: PairKernels, side: int, ids: Any
) -> Iterator[tuple[slice, Rows]]:
    """Groups of queries, each with a chunk of the rows that may be on their `side`."""
    rows, start = range(block.shape[0]), block.work.region[0].start
    for span in spans(len(ids), block.backend.tuning.diagonal_queries if side else len(ids)):
        wanted = rows
        if side > 0:
            wanted = rows[max(int(ids[span[0]]) + 1 - start, 0) :]
        elif side < 0:
            wanted = rows[: max(int(ids[span[-1]]) - start, 0)]
        for chunk in _row_chunks(block, kernels, wanted):
            yield as_slice(span), chunk


class CountWithin(BlockPrimitive):
    """Counts the block's rows in each query's ball, given tables of queries and ascending ids."""

    ball: Ball
    stops_at_one: bool = False
    """If so, a count says only whether there is any row."""

    def run(self, block: BlockTiles, queries: Any, ids: Any) -> Any:
        kernels: PairKernels = block.backend.pair_kernels()
        ball, counts = self.ball, block.xp.zeros(len(ids), INT64)
        for own, rows in _candidates(block, kernels, ball.side, ids):
            kernels.count(ball, queries[own], ids[own], rows, counts[own], self.stops_at_one)
        return counts.reshape(block.work.shape)


class ListWithin(BlockPrimitive):
    """The id, row and distance of each pair that `CountWithin` counts, sorted by id and row."""

    ball: Ball

    def run(self, block: BlockTiles, queries: Any, ids: Any) -> Any:
        kernels: PairKernels = block.backend.pair_kernels()
        xp, (size,) = block.xp, block.work.shape
        columns = [xp.empty(size, dtype) for dtype in block.work.dtypes]
        if not size:
            return tuple(columns)
        listing = Listing(columns[0], columns[1], columns[2], xp.zeros(1, INT64))
        for own, rows in _candidates(block, kernels, self.ball.side, ids):
            kernels.list(self.ball, queries[own], ids[own], rows, listing)
        if int(listing.count[0]) != size:
            raise InvalidDataError(
                "the values changed between counting the pairs and listing them, as those of a "
                "function with random results do; persist() the array first"
            )
        order = xp.argsort(
            (listing.ids - ids[0]) * block.shape[0] + (listing.indices - block.work.region[0].start)
        )
        return tuple(column[order] for column in columns)
