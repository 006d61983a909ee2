"""Launches the float16 screen of some queries against a matrix, a slab of its rows at a time."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from mgdense.backends.base import Block
from mgdense.backends.cuda.device.gpu import Gpu, words
from mgdense.backends.cuda.distances.screen_codegen import (
    IMAGE_BYTES,
    RUN,
    TILE,
    Form,
    query_images,
    screen_kernel,
)
from mgdense.backends.cuda.jit.codegen import THREADS, ceil_div
from mgdense.backends.cuda.tensor_cores import tensor_kernels
from mgdense.expr.distances import Metric
from mgdense.expr.dtypes import BOOL
from mgdense.layout import power_at_least, spans

FEW_QUERIES = 64
"""So many are screened as the rows are read, with no image of those."""
_ROWS, _QUERIES = 0, 1
_FRAME_BYTES, _ROW_TERM_BYTES, _QUERY_TERM_BYTES, DOUBT_BYTES = 64, 8, 16, TILE // 8
_GROUP = 2 * TILE  # queries are padded and cut by it
_MOST_DOUBT_BYTES, _MOST_SPAN = 1 << 28, 32
_GOLDEN = 0.6180339887


class Slab(NamedTuple):
    """As in `screening.cuh`."""

    first: int
    tiles: int
    stride: int
    all: int


class Screened(NamedTuple):
    """The bits of some queries against one slab, as the first arguments of `decide`."""

    queries: range
    parameters: bytes


def scratch_bytes(gpu: Gpu) -> int:
    """The most that images of queries, of rows, or the bits take, each."""
    return min(max(gpu.capacity // 64, 1 << 22), 1 << 30)


def most_queries(gpu: Gpu, width: int) -> int:
    return max(scratch_bytes(gpu) // (2 * RUN * ceil_div(width, RUN)) // _GROUP, 1) * _GROUP


def has_pipeline(gpu: Gpu) -> bool:
    return gpu.architecture >= 80


def points(array: Block, span: range | None = None) -> bytes:
    width = array.shape[1]
    span = range(len(array)) if span is None else span
    return words(array.data.ptr + span.start * width * array.itemsize, len(span), width)


def _grain(array: Block) -> int:
    return math.gcd(16, array.data.ptr, array.shape[1] * array.itemsize) // int(array.itemsize)


def form_of(metric: Metric, queries: Block, rows: Block) -> Form:
    return Form(metric, rows.dtype, _grain(rows), queries.dtype, _grain(queries))


class Screen:
    def __init__(
        self, gpu: Gpu, metric: Metric, queries: Block, rows: Block, bounds: tuple[int, int] | None
    ) -> None:
        """`bounds` has the address and stride of each query's distance. None is for the nearest."""
        self._gpu, self._queries, self._rows = gpu, queries, rows
        self.form = form_of(metric, queries, rows)
        self.tiles, self._runs = ceil_div(len(rows), TILE), ceil_div(rows.shape[1], RUN)
        self.is_direct = bool(bounds) and (len(queries) <= FEW_QUERIES or not has_pipeline(gpu))
        self._frame = self._scratch(_FRAME_BYTES + 2 * self._runs * RUN * self.form.wide.itemsize)
        self._sides = points(rows) + points(queries)
        frame = words(self._runs * RUN, self._frame.data.ptr)
        gpu.launch(self.form.kernel("choose_frame", 2 * THREADS), (1,), self._sides + frame)
        padded = ceil_div(len(queries), _GROUP) * _GROUP // TILE
        self._images, self._terms = self._imaged(_QUERIES, Slab(0, padded, 1, padded), bounds)

    def _scratch(self, nbytes: int) -> Block:
        return self._gpu.empty((nbytes,), BOOL)

    def _imaged(
        self, side: int, slab: Slab, bounds: tuple[int, int] | None = None
    ) -> tuple[Block, Block]:
        images = self._scratch(slab.tiles * self._runs * IMAGE_BYTES)
        terms = self._scratch(slab.tiles * TILE * (_ROW_TERM_BYTES, _QUERY_TERM_BYTES)[side])
        rest = (self._frame.data.ptr, *slab, self._runs, images.data.ptr, terms.data.ptr)
        kernel = self.form.kernel("make_images", SIDE=side)
        self._gpu.launch(kernel, (slab.tiles,), self._sides + words(*rest, *bounds or (0, 0)))
        return images, terms

    def _doubt_bytes(self) -> int:
        return min(scratch_bytes(self._gpu), _MOST_DOUBT_BYTES)

    def _padded(self, count: int) -> int:
        unit = _GROUP if not self.is_direct else min(max(power_at_least(count), 16), FEW_QUERIES)
        return ceil_div(count, unit) * unit

    def slabs(self, first_rows: int | None) -> Iterator[Slab]:
        """With `first_rows`, they start with so many and grow, as the thresholds get tighter."""
        together = min(self._padded(len(self._queries)), 16 * _GROUP)
        most = self._doubt_bytes() // (DOUBT_BYTES * together)
        if not self.is_direct:
            most = min(most, scratch_bytes(self._gpu) // (self._runs * IMAGE_BYTES))
        stride = int(self.tiles * _GOLDEN)
        while math.gcd(stride, self.tiles) > 1:
            stride += 1
        # Few queries wait for launches, and many for float64 work, which short steps lessen.
        first, (least, growth) = 0, (4, 24) if len(self._queries) <= FEW_QUERIES else (1, 3)
        while first < self.tiles:
            wanted = most
            if first_rows is not None:
                wanted = first * growth or max(ceil_div(first_rows, TILE), least)
            tiles = max(min(wanted, most, self.tiles - first), 1)
            yield Slab(first, tiles, stride, self.tiles)
            first += tiles

    def _spans(self, tiles: int) -> list[range]:
        most = max(self._doubt_bytes() // (DOUBT_BYTES * tiles * _GROUP), 1) * _GROUP
        return list(spans(len(self._queries), min(most, 1 << 21)))

    def screened(self, slab: Slab) -> Iterator[Screened]:
        """The scratch of each lasts until the next is asked for."""
        images = None if self.is_direct else self._imaged(_ROWS, slab)
        for span in self._spans(slab.tiles):
            bits = self._scratch(slab.tiles * (padded := self._padded(len(span))) * DOUBT_BYTES)
            doubts = words(bits.data.ptr, padded)
            if images is None:
                self._screen_few(slab, span, doubts)
            else:
                self._screen_many(images, slab.tiles, span, doubts, 0)
            place = words(self._frame.data.ptr, *slab) + doubts + words(self._terms_of(span))
            yield Screened(span, points(self._rows) + points(self._queries, span) + place)

    def screened_for_nearest(self) -> Iterator[Screened]:
        """The same for `decide_nearest`, with all the rows as one slab."""
        images = self._imaged(_ROWS, Slab(0, self.tiles, 1, self.tiles))
        for span in self._spans(self.tiles):
            bits = self._scratch(self.tiles * (padded := self._padded(len(span))) * DOUBT_BYTES)
            first_tiles, doubts = self._scratch(8 * padded), words(bits.data.ptr, padded)
            self._screen_many(images, self.tiles, span, doubts, first_tiles.data.ptr)
            place = doubts + words(first_tiles.data.ptr)
            yield Screened(span, points(self._rows) + points(self._queries, span) + place)

    def _terms_of(self, span: range) -> int:
        return int(self._terms.data.ptr) + span.start * _QUERY_TERM_BYTES

    def _images_of(self, span: range) -> int:
        return int(self._images.data.ptr) + span.start // TILE * self._runs * IMAGE_BYTES

    def _screen_few(self, slab: Slab, span: range, doubts: bytes) -> None:
        padded = self._padded(len(span))
        together = min(padded, FEW_QUERIES)
        own = words(self._frame.data.ptr, *slab, self._runs, self._images_of(span))
        self._gpu.launch(
            self.form.kernel("screen_few", GROUPS=together // 16),
            (slab.tiles, padded // together),
            points(self._rows) + own + words(self._terms_of(span)) + doubts,
        )

    def _screen_many(
        self, rows: tuple[Block, Block], tiles: int, span: range, doubts: bytes, first_tiles: int
    ) -> None:
        gpu, wgmma = self._gpu, tensor_kernels.uses_wgmma(self._gpu)
        height = self._padded(len(span)) // (query_images(wgmma) * TILE)
        # Many items for each thread block even out their last turn.
        length = min(max(height * tiles // (16 * gpu.multiprocessors), 1), _MOST_SPAN)
        count = ceil_div(tiles, length := tiles if first_tiles else length)
        addresses = rows[0].data.ptr, self._images_of(span), rows[1].data.ptr, self._terms_of(span)
        sizes = struct.pack(
            "<qq4i", first_tiles, self._rows.shape[1], self._runs, tiles, length, count
        )
        gpu.launch(
            screen_kernel(bool(first_tiles), wgmma),
            (min(height * count, gpu.multiprocessors),),
            words(*addresses) + doubts + sizes,
        )
