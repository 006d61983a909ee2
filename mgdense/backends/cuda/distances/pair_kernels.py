"""Distances on a GPU. In a search, these decide the pairs that `screening.py` leaves in doubt."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager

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
from mgdense.backends.cuda.device.gpu import Gpu, words
from mgdense.backends.cuda.distances import screening
from mgdense.backends.cuda.distances.screen_codegen import TILE
from mgdense.backends.cuda.distances.screening import FEW_QUERIES, Screen, Screened, form_of, points
from mgdense.backends.cuda.jit.codegen import THREADS, ceil_div
from mgdense.expr.distances import Ball, Metric
from mgdense.expr.dtypes import FLOAT64, INT32, HostArray
from mgdense.layout import as_slice, spans

_BEST, _COUNT, _ANY, _LIST = range(4)
_MOST_ROWS_AT_ONCE = 256 * TILE
"""For one neighbour among so few, thresholds come from the screen itself."""
_TEAM, _ENTRIES = 8, 8
"""The threads that centre a row, and the distances that one thread finishes."""


def _at(array: Block | None, row: int) -> int:
    return 0 if array is None else int(array.data.ptr + row * array.strides[0])


class CudaPairs(PairKernels):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.scratch_bytes = gpu, screening.scratch_bytes(gpu)

    def centred(self, metric: Metric, values: Block, centre: HostArray) -> Centred:
        gpu, kernel = self._gpu, form_of(metric, values, values).kernel("centre_rows")
        moved, squares = gpu.empty(values.shape, FLOAT64), gpu.empty((len(values),), FLOAT64)
        arrays = gpu.upload(centre, "C"), moved, squares
        parameters = points(values) + words(*(x.data.ptr for x in arrays))
        gpu.launch(kernel, (ceil_div(len(values) * _TEAM, THREADS),), parameters)
        return Centred(values, moved, squares)

    def measure(
        self, metric: Metric, queries: Centred, rows: Centred, doubt: Doubt, out: Block
    ) -> None:
        gpu, products = self._gpu, self._gpu.empty(out.shape, FLOAT64)
        a, b = Matrix.of(queries.moved), Matrix.of(rows.moved).T
        gpu.cublas.gemm(a, b, Matrix.of(products), False, False)
        form = form_of(metric, queries.values, rows.values)
        arrays = products, rows.squares, queries.squares, out
        gpu.launch(
            form.kernel("finish_distances", ENTRIES=_ENTRIES),
            (ceil_div(out.size, THREADS * _ENTRIES),),
            Space(out.shape, "C", packs=False).packed()
            + (points(rows.values) + points(queries.values))
            + words(*(x.data.ptr for x in arrays), Matrix.of(out).row_stride)
            + struct.pack("<2d", *doubt),
        )

    @contextmanager
    def _checking(self, rows: Rows, waits: bool = True) -> Iterator[bytes]:
        """The arguments that every deciding kernel has after those of the screen."""
        is_bad = cupy.zeros(1, INT32)
        yield words(rows.first, is_bad.data.ptr)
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

    def _decide(self, screen: Screen, screened: Screened, goal: int, rest: bytes) -> None:
        threads = 512 if len(screened.queries) <= 2 * self._gpu.multiprocessors else 64
        kernel = screen.form.kernel("decide", threads, GOAL=goal, BLOCK=threads)
        self._gpu.launch(kernel, (len(screened.queries),), screened.parameters + rest)

    def improve(
        self, metric: Metric, queries: Block, rows: Rows, distances: Block, indices: Block
    ) -> None:
        if (k := distances.shape[1]) == 1 and self._is_one_slab(queries, rows):
            return self._nearest(metric, queries, rows, distances, indices)
        with self._checking(rows) as shared:
            for start, group in self._groups(queries):
                lasts = _at(distances, start) + 8 * (k - 1), k
                screen = Screen(self._gpu, metric, group, rows.values, lasts)
                for screened in (x for slab in screen.slabs(k) for x in screen.screened(slab)):
                    lists = (_at(x, start + screened.queries.start) for x in (distances, indices))
                    self._decide(screen, screened, _BEST, shared + words(k, *lists, *[0] * 5))

    def assign(self, metric: Metric, queries: Block, rows: Rows, indices: Block) -> None:
        if self._is_one_slab(queries, rows):
            self._nearest(metric, queries, rows, None, indices)
        else:
            self.improve(metric, queries, rows, cupy.full(indices.shape, np.inf), indices)

    def _nearest(
        self, metric: Metric, queries: Block, rows: Rows, distances: Block | None, indices: Block
    ) -> None:
        with self._checking(rows, waits=distances is not None) as shared:
            for start, group in self._groups(queries):
                screen = Screen(self._gpu, metric, group, rows.values, None)
                for span, parameters in screen.screened_for_nearest():
                    lists = words(*(_at(x, start + span.start) for x in (distances, indices)))
                    kernel, grid = (
                        screen.form.kernel("decide_nearest"),
                        ceil_div(len(span), THREADS),
                    )
                    self._gpu.launch(kernel, (grid,), parameters + shared + lists)

    def _within(
        self, ball: Ball, queries: Block, rows: Rows
    ) -> Iterator[tuple[Screen, Screened, int]]:
        """Each part of the screen, with the position of its first query."""
        radius = cupy.full(1, ball.radius)
        for start, group in self._groups(queries):
            screen = Screen(self._gpu, ball.metric, group, rows.values, (radius.data.ptr, 0))
            for slab in screen.slabs(None):
                for screened in screen.screened(slab):
                    yield screen, screened, start + screened.queries.start

    def count(
        self, ball: Ball, queries: Block, ids: Block, rows: Rows, counts: Block, stops_at_one: bool
    ) -> None:
        with self._checking(rows) as shared:
            shared += struct.pack("<3qdq", 0, 0, 0, ball.radius, ball.side)
            for screen, screened, first in self._within(ball, queries, rows):
                rest = shared + words(_at(ids, first), _at(counts, first), 0)
                self._decide(screen, screened, _ANY if stops_at_one else _COUNT, rest)

    def list(self, ball: Ball, queries: Block, ids: Block, rows: Rows, listing: Listing) -> None:
        room = len(listing.ids), listing.distances.data.ptr, listing.indices.data.ptr
        with self._checking(rows) as shared:
            shared += struct.pack("<3qdq", *room, ball.radius, ball.side)
            for screen, screened, first in self._within(ball, queries, rows):
                rest = words(_at(ids, first), listing.count.data.ptr, listing.ids.data.ptr)
                self._decide(screen, screened, _LIST, shared + rest)
