"""An array that lies in a file as it would in memory: the body of `.npy` and of plain HDF5."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mgdense.backends.base import in_order
from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import HostArray
from mgdense.io.source import FileSource
from mgdense.layout import Box, Order, Shape, as_index, box_shape, oriented, slabs


def _runs(
    shape: Shape, order: Order, box: Box, values: HostArray
) -> Iterator[tuple[int, HostArray]]:
    """Contiguous `values` as stretches of the file, each with its offset in bytes."""
    _, length = oriented(shape, order, 1)
    row, col = oriented(tuple(span.start for span in box), order, 0)
    height, width = oriented(box_shape(box), order, 1)
    for number, run in enumerate(values.ravel(order).reshape(1 if width == length else height, -1)):
        yield ((row + number) * length + col) * values.itemsize, run


@dataclass(frozen=True)
class RawSource(FileSource):
    offset: int

    kind = "a plain array"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (held := self.stamp.path.stat().st_size - self.offset) < self.nbytes:
            raise InvalidDataError(
                f"{self.stamp.path} is truncated: shape {self.shape} of {self.dtype} needs "
                f"{self.nbytes} bytes of data and the file has {held}; copy or save it again"
            )

    def mapped(self, box: Box) -> HostArray:
        shape = self.shape or (1,)
        values = np.memmap(self.stamp.path, self.dtype, "r", self.offset, shape, self.order)
        return np.asarray(values.reshape(self.shape)[as_index(box)])

    def fill(self, box: Box, out: HostArray) -> None:
        view = self.mapped(box)
        if not (
            in_order(view, self.order) and in_order(out, self.order) and out.dtype == self.dtype
        ):
            out[...] = view
            return
        # A plain read is faster than a map's page faults.
        with self.stamp.path.open("rb") as file:
            for start, run in _runs(self.shape, self.order, box, out):
                file.seek(self.offset + start)
                file.readinto(run.data)


@dataclass(frozen=True)
class RawSink:
    path: Path
    shape: Shape
    order: Order
    offset: int

    def pieces(self, box: Box, most: int) -> list[Box]:
        return list(slabs(box_shape(box), self.order, most))

    def write(self, block: int, pieces: Iterable[tuple[Box, HostArray]]) -> None:
        # Plain writes: pages of a shared map would be torn where two hosts' parts meet.
        with self.path.open("r+b") as file:
            for box, values in pieces:
                for start, run in _runs(self.shape, self.order, box, values):
                    file.seek(self.offset + start)
                    file.write(run.data)
            file.flush()
            os.fsync(file.fileno())
