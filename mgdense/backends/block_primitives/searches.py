"""Runs the routines of `expr/distances.py` on a block, through either back end's `PairKernels`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from mgdense.backends.block_primitives.pair_kernels import Listing, PairKernels, Rows
from mgdense.backends.block_primitives.tiles import BlockTiles
from mgdense.errors import InvalidDataError
from mgdense.expr import distances
from mgdense.expr.dtypes import FLOAT64, INT64
from mgdense.layout import as_slice, spans

NO_ROW = np.iinfo(INT64).max
_QUERIES_BESIDE_DIAGONAL = 1 << 15
"""Where only one side of each query counts, so many share the rows that any of them needs."""


def _row_chunks(block: BlockTiles, kernels: PairKernels, span: range) -> Iterator[Rows]:
    width, itemsize = block.shape[1], block.spec.values.dtype.itemsize
    most = len(span) if block.is_in_place else kernels.scratch_bytes // (width * itemsize)
    for part in spans(len(span), most):
        own = span[as_slice(part)]
        yield Rows(block.stored((own, range(width))), block.spec.region[0].start + own.start)


def nearest(block: BlockTiles, routine: distances.Nearest, table: Any) -> Any:
    xp, shape, metric = block.xp, block.spec.shape, routine.metric
    kernels: PairKernels = block.backend.pair_kernels()
    indices = xp.full(shape, NO_ROW, INT64)
    found = xp.full(shape, np.inf, FLOAT64) if block.spec.dtypes[1:] else None
    for chunk in _row_chunks(block, kernels, range(block.shape[0])):
        if not routine.holds_queries:
            kernels.improve(metric, table, chunk, found, indices)
            continue
        start = chunk.first - block.spec.region[0].start
        own, rows = slice(start, start + len(chunk.values)), Rows(table, 0)
        if found is None:
            kernels.assign(metric, chunk.values, rows, indices[own])
        else:
            kernels.improve(metric, chunk.values, rows, found[own], indices[own])
    return indices if found is None else (found, indices)


def _meetings(
    block: BlockTiles, kernels: PairKernels, side: int, ids: Any
) -> Iterator[tuple[slice, Rows]]:
    """Some of the queries, and rows that may be on their side."""
    rows, start = range(block.shape[0]), block.spec.region[0].start
    for span in spans(len(ids), _QUERIES_BESIDE_DIAGONAL if side else len(ids)):
        wanted = rows
        if side > 0:
            wanted = rows[max(int(ids[span[0]]) + 1 - start, 0) :]
        elif side < 0:
            wanted = rows[: max(int(ids[span[-1]]) - start, 0)]
        for chunk in _row_chunks(block, kernels, wanted):
            yield as_slice(span), chunk


def count_within(block: BlockTiles, routine: distances.CountWithin, queries: Any, ids: Any) -> Any:
    kernels: PairKernels = block.backend.pair_kernels()
    ball, counts = routine.ball, block.xp.zeros(len(ids), INT64)
    for own, rows in _meetings(block, kernels, ball.side, ids):
        kernels.count(ball, queries[own], ids[own], rows, counts[own], routine.stops_at_one)
    return counts.reshape(block.spec.shape)


def list_within(block: BlockTiles, routine: distances.ListWithin, queries: Any, ids: Any) -> Any:
    kernels: PairKernels = block.backend.pair_kernels()
    xp, (size,) = block.xp, block.spec.shape
    columns = [xp.empty(size, dtype) for dtype in block.spec.dtypes]
    if not size:
        return tuple(columns)
    listing = Listing(columns[0], columns[1], columns[2], xp.zeros(1, INT64))
    for own, rows in _meetings(block, kernels, routine.ball.side, ids):
        kernels.list(routine.ball, queries[own], ids[own], rows, listing)
    if int(listing.count[0]) != size:
        raise InvalidDataError(
            "the values changed between counting the pairs and listing them, as those of a "
            "function with random results do; persist() the array first"
        )
    order = xp.argsort(
        (listing.ids - ids[0]) * block.shape[0] + (listing.indices - block.spec.region[0].start)
    )
    return tuple(column[order] for column in columns)
