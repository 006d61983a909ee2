"""A block that stays in its file, so that a pass over it holds only a tile at a time."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from mgdense.backends.loading import PIECE_BYTES, read_pieces, readers
from mgdense.expr import work
from mgdense.expr.dtypes import HostArray
from mgdense.expr.formula import Elements
from mgdense.layout import Order, as_index, part_of, region_shape


class Unread:
    """Whoever reads tiles calls `check` before and after."""

    def __init__(self, spec: work.Load, threads: int | None) -> None:
        self._spec, self._threads, self.shape = spec, threads, region_shape(spec.region)

    @cached_property
    def values(self) -> HostArray:
        spec = self._spec
        out = np.empty(self.shape, spec.dtype, spec.order)
        with readers(self._threads) as pool:
            read_pieces(
                spec, pool, lambda region, at: spec.source.read_into(region, out[as_index(at)])
            )
        return out

    @property
    def can_wait(self) -> bool:
        spec = self._spec
        is_large = math.prod(self.shape) * spec.dtype.itemsize > PIECE_BYTES
        return is_large and spec.source.seekable and not spec.lasting

    def check(self) -> None:
        self._spec.source.check(self._spec.region)

    def streams(self, read: Elements, ndim: int, order: Order) -> bool:
        """Whether tiles in `order` go through the file once, as it is stored."""
        dims = [axis.dim for axis in read.axes]
        along = ndim == 1 or (dims == [0, 1]) == (order == self._spec.source.piece_order)
        return (
            along
            and len(dims) == ndim == len(set(dims) - {None})
            and all(axis.step for axis in read.axes)
        )

    def tile(self, read: Elements, rows: range, cols: range) -> HostArray:
        """What a `read` that streams sees, as (outer, inner)."""
        spec, flipped = self._spec, self._spec.source.piece_order == "F"
        spans = (cols,) if len(read.axes) == 1 else (cols, rows) if flipped else (rows, cols)
        seen = tuple(
            range(start + step * span.start, start + step * span.stop, step)
            for (start, step, _), span in zip(read.axes, spans, strict=True)
        )
        out = np.empty((len(rows), len(cols)), spec.dtype)
        target = out[0] if len(spans) == 1 else out.T if flipped else out
        spec.source.read_into(part_of(spec.region, seen), target)
        return out
