"""Screens queries in float16 against slabs of a matrix, and decides the candidates in float64."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mgdense.backends.base import Block
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.distances.screen_codegen import (
    PACKED_TILE_BYTES,
    RUN,
    TILE,
    PointTypes,
    query_tiles,
    screen_kernel,
)
from mgdense.backends.cuda.jit.codegen import THREADS, Kernel, ceil_div
from mgdense.backends.cuda.jit.parameters import Fields, Pointer
from mgdense.backends.cuda.tensor_cores import launch
from mgdense.expr.distances import Metric
from mgdense.expr.dtypes import BOOL
from mgdense.layout import as_slice, power_at_least, spans

FEW_QUERIES = 64
"""Up to so many queries are screened as the rows are read, so the rows need no packing."""
_ROWS, _QUERIES = 0, 1
_FRAME_BYTES, _ROW_TERM_BYTES, _QUERY_TERM_BYTES, CANDIDATE_BYTES = 64, 8, 16, TILE // 8
_GROUP = 2 * TILE  # queries are padded and cut by it
_MOST_CANDIDATE_BYTES, _MOST_SPAN = 1 << 28, 32
_GOLDEN = 0.6180339887


class Goal(NamedTuple):
    """What a search finds. `number` is a `Goal` of `decide.cu`, or None for `decide_nearest.cu`."""

    number: int | None
    fields: Fields
    """The last of that kernel's parameters."""
    by_query: Fields
    """Further ones, which are arrays with a row for each query."""
    bounds: Pointer | None = None
    """The distance that rows must be within: one for all queries, or the last of each list."""
    k: int = 0
    """The length of each query's list of its nearest rows, if it has one."""


def scratch_bytes(gpu: Gpu) -> int:
    """The most bytes for each of: the packed queries, the packed rows, the candidates' bits."""
    return min(max(gpu.capacity // 64, 1 << 22), 1 << 30)


def most_queries(gpu: Gpu, width: int) -> int:
    return max(scratch_bytes(gpu) // (2 * RUN * ceil_div(width, RUN)) // _GROUP, 1) * _GROUP


def has_pipeline(gpu: Gpu) -> bool:
    return gpu.architecture >= 80


def points(array: Block, span: range | None = None) -> Fields:
    """Some rows of an array, as the `Points` of `points.cuh`."""
    width = array.shape[1]
    span = range(len(array)) if span is None else span
    data = Pointer(array, span.start * width * array.itemsize)
    return {"data": data, "count": len(span), "width": width}


def _slab(first: int, tiles: int, stride: int, of: int) -> Fields:
    return {"first": first, "tiles": tiles, "stride": stride, "all": of}


def _grain(array: Block) -> int:
    return math.gcd(16, array.data.ptr, array.shape[1] * array.itemsize) // int(array.itemsize)


def types_of(metric: Metric, queries: Block, rows: Block) -> PointTypes:
    return PointTypes(metric, rows.dtype, _grain(rows), queries.dtype, _grain(queries))


class Screen:
    def __init__(
        self, gpu: Gpu, metric: Metric, queries: Block, group: range, rows: Block, goal: Goal
    ) -> None:
        """For a group of the queries."""
        self._gpu, self._first, self._rows, self._goal = gpu, group.start, rows, goal
        self._queries = queries = queries[as_slice(group)]
        bounds = goal.bounds and goal.bounds.moved(8 * group.start * goal.k)
        self.types = types_of(metric, queries, rows)
        self.tiles, self._runs = ceil_div(len(rows), TILE), ceil_div(rows.shape[1], RUN)
        self.is_direct = bool(bounds) and (len(queries) <= FEW_QUERIES or not has_pipeline(gpu))
        self._frame = self._scratch(_FRAME_BYTES + 2 * self._runs * RUN * self.types.wide.itemsize)
        self._sides = {"rows": points(rows), "queries": points(queries)}
        kernel = self.types.kernel("choose_frame", 2 * THREADS)
        gpu.launch(kernel, 1, **self._sides, padded_width=self._runs * RUN, frame=self._frame)
        padded = ceil_div(len(queries), _GROUP) * _GROUP // TILE
        self._packed, self._terms = self._pack(_QUERIES, _slab(0, padded, 1, padded), bounds)

    def _scratch(self, nbytes: int) -> Block:
        return self._gpu.empty((nbytes,), BOOL)

    def _pack(self, side: int, slab: Fields, bounds: Pointer | None = None) -> tuple[Block, Block]:
        tiles, stride = slab["tiles"], self._goal.k if bounds else 0
        packed = self._scratch(tiles * self._runs * PACKED_TILE_BYTES)
        terms = self._scratch(tiles * TILE * (_ROW_TERM_BYTES, _QUERY_TERM_BYTES)[side])
        fields = {"frame": self._frame, "slab": slab, "runs": self._runs, "packed": packed}
        fields |= {"terms": terms, "bounds": bounds, "bounds_stride": stride}
        self._gpu.launch(self.types.kernel("pack_tiles", SIDE=side), tiles, **self._sides, **fields)
        return packed, terms

    def _candidate_bytes(self) -> int:
        return min(scratch_bytes(self._gpu), _MOST_CANDIDATE_BYTES)

    def _padded(self, count: int) -> int:
        unit = _GROUP if not self.is_direct else min(max(power_at_least(count), 16), FEW_QUERIES)
        return ceil_div(count, unit) * unit

    def _slabs(self) -> Iterator[Fields]:
        """To find each query's k best, the slabs start with k rows and grow as the bounds fall."""
        together = min(self._padded(len(self._queries)), 16 * _GROUP)
        most = self._candidate_bytes() // (CANDIDATE_BYTES * together)
        if not self.is_direct:
            most = min(most, scratch_bytes(self._gpu) // (self._runs * PACKED_TILE_BYTES))
        stride = int(self.tiles * _GOLDEN)
        while math.gcd(stride, self.tiles) > 1:
            stride += 1
        # Launches bound the time of few queries. For many, small slabs save float64 work.
        first, (least, growth) = 0, (4, 24) if len(self._queries) <= FEW_QUERIES else (1, 3)
        while first < self.tiles:
            wanted = most
            if k := self._goal.k:
                wanted = first * growth or max(ceil_div(k, TILE), least)
            tiles = max(min(wanted, most, self.tiles - first), 1)
            yield _slab(first, tiles, stride, self.tiles)
            first += tiles

    def _spans(self, tiles: int) -> list[range]:
        most = max(self._candidate_bytes() // (CANDIDATE_BYTES * tiles * _GROUP), 1) * _GROUP
        return list(spans(len(self._queries), min(most, 1 << 21)))

    def search(self) -> None:
        if self._goal.number is None:
            return self._find_nearest()
        for slab in self._slabs():
            self._search_slab(slab)

    def _search_slab(self, slab: Fields) -> None:
        packed = None if self.is_direct else self._pack(_ROWS, slab)
        for span in self._spans(tiles := slab["tiles"]):
            candidates = self._new_candidates(tiles, span)
            if packed is None:
                self._screen_few(slab, span, candidates)
            else:
                self._screen_many(packed, tiles, span, candidates, None)
            threads = 512 if len(span) <= 2 * self._gpu.multiprocessors else 64
            kernel = self.types.kernel("decide", threads, GOAL=self._goal.number, BLOCK=threads)
            fields = {"frame": self._frame, "slab": slab, "candidates": candidates}
            self._decide(kernel, len(span), span, **fields, terms=self._terms_of(span))

    def _find_nearest(self) -> None:
        """Screens the queries against all the rows at once."""
        packed = self._pack(_ROWS, _slab(0, self.tiles, 1, self.tiles))
        for span in self._spans(self.tiles):
            candidates = self._new_candidates(self.tiles, span)
            first_tiles = self._scratch(8 * candidates["queries"])
            self._screen_many(packed, self.tiles, span, candidates, first_tiles)
            kernel, grid = self.types.kernel("decide_nearest"), ceil_div(len(span), THREADS)
            self._decide(kernel, grid, span, candidates=candidates, first_tiles=first_tiles)

    def _decide(self, kernel: Kernel, grid: int, span: range, **own: Any) -> None:
        fields = self._sides | {"queries": points(self._queries, span)} | own | self._goal.fields
        first = self._first + span.start
        for name, array in self._goal.by_query.items():
            fields[name] = None if array is None else Pointer(array, first * array.strides[0])
        self._gpu.launch(kernel, grid, **fields)

    def _new_candidates(self, tiles: int, span: range) -> Fields:
        padded = self._padded(len(span))
        return {"bits": self._scratch(tiles * padded * CANDIDATE_BYTES), "queries": padded}

    def _terms_of(self, span: range) -> Pointer:
        return Pointer(self._terms, span.start * _QUERY_TERM_BYTES)

    def _packed_queries(self, span: range) -> Pointer:
        return Pointer(self._packed, span.start // TILE * self._runs * PACKED_TILE_BYTES)

    def _screen_few(self, slab: Fields, span: range, candidates: Fields) -> None:
        together = min(candidates["queries"], FEW_QUERIES)
        kernel = self.types.kernel("screen_few", GROUPS=together // 16)
        fields = {"rows": self._sides["rows"], "frame": self._frame, "slab": slab}
        fields |= {"runs": self._runs, "packed": self._packed_queries(span)}
        fields |= {"terms": self._terms_of(span), "candidates": candidates}
        self._gpu.launch(kernel, (slab["tiles"], candidates["queries"] // together), **fields)

    def _screen_many(
        self,
        rows: tuple[Block, Block],
        tiles: int,
        span: range,
        candidates: Fields,
        first_tiles: Block,
    ) -> None:
        gpu, wgmma = self._gpu, launch.uses_wgmma(self._gpu)
        height = candidates["queries"] // (query_tiles(wgmma) * TILE)
        # Many items for each thread block even out their last turn.
        length = min(max(height * tiles // (16 * gpu.multiprocessors), 1), _MOST_SPAN)
        count = ceil_div(tiles, length := length if first_tiles is None else tiles)
        sizes = {"runs": self._runs, "tiles": tiles, "span": length, "spans": count}
        gpu.launch(
            screen_kernel(first_tiles is not None, wgmma),
            min(height * count, gpu.multiprocessors),
            rows=rows[0],
            queries=self._packed_queries(span),
            row_terms=rows[1],
            query_terms=self._terms_of(span),
            candidates=candidates,
            first_tiles=first_tiles,
            width=self._rows.shape[1],
            **{name: np.int32(size) for name, size in sizes.items()},
        )
