"""Distances on a GPU. In a search, exact kernels check the candidates from `screening.py`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import cupy
import numpy as np

from mgdense.backends.base import Block
from mgdense.backends.block_primitives.pair_kernels import (
    Centred,
    Doubt,
    Listing,
    PairKernels,
    Rows,
    check_finite,
)
from mgdense.backends.cuda.binding import Space
from mgdense.backends.cuda.device.cublas import Matrix
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.distances import screening
from mgdense.backends.cuda.distances.screen_codegen import TILE
from mgdense.backends.cuda.distances.screening import FEW_QUERIES, Screen, points, types_of
from mgdense.backends.cuda.jit.codegen import THREADS, ceil_div
from mgdense.backends.cuda.jit.parameters import Fields, Pointer
from mgdense.expr.distances import Ball, Metric
from mgdense.expr.dtypes import FLOAT64, INT32, HostArray
from mgdense.layout import as_slice, spans

_BEST, _COUNT, _ANY, _LIST = range(4)
_MOST_ROWS_AT_ONCE = 256 * TILE
"""To find one neighbour among at most so many rows, the screen sets its own thresholds."""
_TEAM, _ENTRIES = 8, 8
"""The threads that centre a row, and the distances that one thread finishes."""
_GOAL_FIELDS: Fields = {"k": 0, "distances": None, "indices": None, "radius": 0.0, "side": 0}
_GOAL_FIELDS |= {"ids": None, "counts": None, "listed_ids": None}
"""The last fields of `decide`, of which each goal uses some."""


def _from_row(array: Block | None, row: int) -> Pointer | None:
    return None if array is None else Pointer(array, row * array.strides[0])


class CudaPairs(PairKernels):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.scratch_bytes = gpu, screening.scratch_bytes(gpu)

    def centred(self, metric: Metric, values: Block, centre: HostArray) -> Centred:
        gpu, kernel = self._gpu, types_of(metric, values, values).kernel("centre_rows")
        moved, squares = gpu.empty(values.shape, FLOAT64), gpu.empty((len(values),), FLOAT64)
        fields = {"rows": points(values), "centre": gpu.upload(centre, "C"), "moved": moved}
        gpu.launch(kernel, ceil_div(len(values) * _TEAM, THREADS), **fields, squares=squares)
        return Centred(values, moved, squares)

    def measure(
        self, metric: Metric, queries: Centred, rows: Centred, doubt: Doubt, out: Block
    ) -> None:
        gpu, products = self._gpu, self._gpu.empty(out.shape, FLOAT64)
        a, b = Matrix.of(queries.moved), Matrix.of(rows.moved).T
        gpu.cublas.gemm(a, b, Matrix.of(products), False, False)
        types = types_of(metric, queries.values, rows.values)
        gpu.launch(
            types.kernel("finish_distances", ENTRIES=_ENTRIES),
            ceil_div(out.size, THREADS * _ENTRIES),
            space=Space(out.shape, "C", packs=False).fields,
            rows=points(rows.values),
            queries=points(queries.values),
            products=products,
            row_squares=rows.squares,
            query_squares=queries.squares,
            out=out,
            out_stride=Matrix.of(out).row_stride,
            share=float(doubt.share),
            floor=float(doubt.floor),
        )

    @contextmanager
    def _checking(self, rows: Rows, waits: bool = True) -> Iterator[Fields]:
        """Gives the fields that both exact kernels take, and then checks the distances' flag."""
        is_bad = cupy.zeros(1, INT32)
        yield {"first_index": rows.first, "is_bad": is_bad}
        check_finite(not (waits and self._gpu.download(is_bad)[0]))

    def _groups(self, queries: Block) -> Iterator[tuple[int, Block]]:
        for span in spans(len(queries), screening.most_queries(self._gpu, queries.shape[1])):
            yield span.start, queries[as_slice(span)]

    def _is_one_slab(self, queries: Block, rows: Rows) -> bool:
        is_small = len(rows.values) <= _MOST_ROWS_AT_ONCE
        fits = len(rows.values) <= screening.most_queries(self._gpu, queries.shape[1])
        return (
            is_small and fits and len(queries) > FEW_QUERIES and screening.has_pipeline(self._gpu)
        )

    def _search(
        self, screen: Screen, goal: int, start: int, fixed: Fields, by_query: Fields
    ) -> None:
        """`by_query` has arrays with a row for each query, and the screen begins at `start`."""

        def decide(span: range, fields: Fields) -> None:
            threads = 512 if len(span) <= 2 * self._gpu.multiprocessors else 64
            kernel = screen.types.kernel("decide", threads, GOAL=goal, BLOCK=threads)
            own = {name: _from_row(x, start + span.start) for name, x in by_query.items()}
            self._gpu.launch(kernel, len(span), **(fields | fixed | own))

        for slab in screen.slabs(fixed["k"] if goal == _BEST else None):
            screen.run(slab, decide)

    def improve(
        self, metric: Metric, queries: Block, rows: Rows, distances: Block, indices: Block
    ) -> None:
        if (k := distances.shape[1]) == 1 and self._is_one_slab(queries, rows):
            return self._nearest(metric, queries, rows, distances, indices)
        with self._checking(rows) as shared:
            for start, group in self._groups(queries):
                worst = Pointer(distances, start * distances.strides[0] + 8 * (k - 1)), k
                screen = Screen(self._gpu, metric, group, rows.values, worst)
                lists = {"distances": distances, "indices": indices}
                self._search(screen, _BEST, start, shared | _GOAL_FIELDS | {"k": k}, lists)

    def assign(self, metric: Metric, queries: Block, rows: Rows, indices: Block) -> None:
        if self._is_one_slab(queries, rows):
            self._nearest(metric, queries, rows, None, indices)
        else:
            self.improve(metric, queries, rows, cupy.full(indices.shape, np.inf), indices)

    def _nearest(
        self, metric: Metric, queries: Block, rows: Rows, distances: Block | None, indices: Block
    ) -> None:
        def decide(screen: Screen, start: int, span: range, fields: Fields) -> None:
            kernel, first = screen.types.kernel("decide_nearest"), start + span.start
            lists = {"distances": _from_row(distances, first), "indices": _from_row(indices, first)}
            self._gpu.launch(kernel, ceil_div(len(span), THREADS), **fields, **shared, **lists)

        with self._checking(rows, waits=distances is not None) as shared:
            for start, group in self._groups(queries):
                screen = Screen(self._gpu, metric, group, rows.values, None)
                screen.run_for_nearest(partial(decide, screen, start))

    def _within(
        self, ball: Ball, queries: Block, rows: Rows, goal: int, fixed: Fields, by_query: Fields
    ) -> None:
        fixed = _GOAL_FIELDS | fixed | {"radius": float(ball.radius), "side": ball.side}
        with self._checking(rows) as shared:
            radius = Pointer(cupy.full(1, ball.radius, FLOAT64)), 0
            for start, group in self._groups(queries):
                screen = Screen(self._gpu, ball.metric, group, rows.values, radius)
                self._search(screen, goal, start, shared | fixed, by_query)

    def count(
        self, ball: Ball, queries: Block, ids: Block, rows: Rows, counts: Block, stops_at_one: bool
    ) -> None:
        goal = _ANY if stops_at_one else _COUNT
        self._within(ball, queries, rows, goal, {}, {"ids": ids, "counts": counts})

    def list(self, ball: Ball, queries: Block, ids: Block, rows: Rows, listing: Listing) -> None:
        fixed = {"k": len(listing.ids), "distances": listing.distances, "indices": listing.indices}
        fixed |= {"counts": listing.count, "listed_ids": listing.ids}
        self._within(ball, queries, rows, _LIST, fixed, {"ids": ids})
