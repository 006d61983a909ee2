"""Distances on a GPU. In a search, exact kernels check the candidates from `screening.py`."""

from __future__ import annotations

import cupy
import numpy as np

from mgdense.backends.base import Block
from mgdense.backends.block_primitives.pair_kernels import (
    Centred,
    Cutoff,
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
from mgdense.backends.cuda.distances.screening import FEW_QUERIES, Goal, Screen, points, types_of
from mgdense.backends.cuda.jit.codegen import THREADS, ceil_div
from mgdense.backends.cuda.jit.parameters import Fields, Pointer
from mgdense.expr.distances import Ball, Metric
from mgdense.expr.dtypes import FLOAT64, INT32, HostArray
from mgdense.layout import spans

_BEST, _COUNT, _ANY, _LIST = range(4)
_MOST_ROWS_AT_ONCE = 256 * TILE
"""To find one neighbour among at most so many rows, the screen sets its own thresholds."""
_TEAM, _ENTRIES = 8, 8
"""The threads that centre a row, and the distances that one thread finishes."""
_GOAL_FIELDS: Fields = {"k": 0, "distances": None, "indices": None, "radius": 0.0, "side": 0}
_GOAL_FIELDS |= {"ids": None, "counts": None, "listed_ids": None}
"""The last fields of `decide`, of which each goal uses some."""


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
        self, metric: Metric, queries: Centred, rows: Centred, cutoff: Cutoff, out: Block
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
            share=float(cutoff.share),
            floor=float(cutoff.floor),
        )

    def _search(self, metric: Metric, queries: Block, rows: Rows, goal: Goal, waits: bool) -> None:
        gpu, is_bad = self._gpu, cupy.zeros(1, INT32)
        goal = goal._replace(fields={"first_index": rows.first, "is_bad": is_bad} | goal.fields)
        for group in spans(len(queries), screening.most_queries(gpu, queries.shape[1])):
            Screen(gpu, metric, queries, group, rows.values, goal).search()
        check_finite(not (waits and gpu.download(is_bad)[0]))

    def _is_one_slab(self, queries: Block, rows: Rows) -> bool:
        most = min(_MOST_ROWS_AT_ONCE, screening.most_queries(self._gpu, queries.shape[1]))
        is_many = len(queries) > FEW_QUERIES
        return len(rows.values) <= most and is_many and screening.has_pipeline(self._gpu)

    def improve(
        self, metric: Metric, queries: Block, rows: Rows, distances: Block, indices: Block
    ) -> None:
        lists = {"distances": distances, "indices": indices}
        if (k := indices.shape[1]) == 1 and self._is_one_slab(queries, rows):
            return self._search(metric, queries, rows, Goal(None, {}, lists), distances is not None)
        if distances is None:
            lists["distances"] = distances = cupy.full(indices.shape, np.inf)
        goal = Goal(_BEST, _GOAL_FIELDS | {"k": k}, lists, Pointer(distances, 8 * (k - 1)), k)
        self._search(metric, queries, rows, goal, True)

    def _within(self, ball: Ball, queries: Block, rows: Rows, goal: Goal) -> None:
        fields = _GOAL_FIELDS | goal.fields | {"radius": float(ball.radius), "side": ball.side}
        goal = goal._replace(fields=fields, bounds=Pointer(cupy.full(1, ball.radius, FLOAT64)))
        self._search(ball.metric, queries, rows, goal, True)

    def count(
        self, ball: Ball, queries: Block, ids: Block, rows: Rows, counts: Block, stops_at_one: bool
    ) -> None:
        goal = Goal(_ANY if stops_at_one else _COUNT, {}, {"ids": ids, "counts": counts})
        self._within(ball, queries, rows, goal)

    def list(self, ball: Ball, queries: Block, ids: Block, rows: Rows, listing: Listing) -> None:
        fields = {"k": len(listing.ids), "distances": listing.distances, "indices": listing.indices}
        fields |= {"counts": listing.count, "listed_ids": listing.ids}
        self._within(ball, queries, rows, Goal(_LIST, fields, {"ids": ids}))
