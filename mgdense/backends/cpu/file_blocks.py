"""A block that stays in its file, so that a pass over it holds only a tile at a time."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from mgdense.backends.loading import read_pieces, readers
from mgdense.expr.dtypes import HostArray
from mgdense.expr.formula import Elements
from mgdense.expr.work import Load
from mgdense.layout import Order, Region, as_index, part_of, region_shape


class FileBlock:
    """Work that reads its tiles must call `check` before and after, in case the file changes."""

    def __init__(self, work: Load, threads: int | None, piece_bytes: int) -> None:
        self._work, self._threads, self.shape = work, threads, region_shape(work.region)
        self._piece_bytes = piece_bytes

    @cached_property
    def values(self) -> HostArray:
        work = self._work
        out = np.empty(self.shape, work.dtype, work.order)

        def read(region: Region, positions: Region) -> None:
            work.source.read_into(region, out[as_index(positions)])

        with readers(self._threads) as pool:
            read_pieces(work, pool, self._piece_bytes, read)
        return out

    @property
    def stays_in_file(self) -> bool:
        work = self._work
        is_large = math.prod(self.shape) * work.dtype.itemsize > self._piece_bytes
        return is_large and work.source.seekable and not work.lasting

    def check(self) -> None:
        self._work.source.check(self._work.region)

    def streams(self, read: Elements, ndim: int, order: Order) -> bool:
        """Whether tiles in `order` go through the file once, as it is stored."""
        dims = [axis.dim for axis in read.axes]
        along = ndim == 1 or (dims == [0, 1]) == (order == self._work.source.piece_order)
        return (
            along
            and 0 < len(dims) == ndim == len(set(dims) - {None})
            and all(axis.step for axis in read.axes)
        )

    def tile(self, read: Elements, rows: range, cols: range) -> HostArray:
        """One tile, as (outer, inner), of a `read` for which `streams` holds."""
        work, flipped = self._work, self._work.source.piece_order == "F"
        spans = (cols,) if len(read.axes) == 1 else (cols, rows) if flipped else (rows, cols)
        seen = tuple(
            range(start + step * span.start, start + step * span.stop, step)
            for (start, step, _), span in zip(read.axes, spans, strict=True)
        )
        out = np.empty((len(rows), len(cols)), work.dtype)
        target = out[0] if len(spans) == 1 else out.T if flipped else out
        work.source.read_into(part_of(work.region, seen), target)
        return out
