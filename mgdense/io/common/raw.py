"""An array that lies in a file as it would in memory: the body of `.npy` and of plain HDF5.

It is never mapped: a writer can change a map's values, or end the process by truncating the file.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import HostArray
from mgdense.io.common.source import FileSource
from mgdense.io.storage.pages import write_runs
from mgdense.layout import Order, Region, Shape, as_slice, oriented, region_shape, slabs, spans

Reader = Callable[[int, memoryview], None]
"""Fills a buffer from an offset in the array's bytes."""


def _bytes_of(values: HostArray) -> memoryview:
    return values.reshape(-1).view(np.uint8).data


def lines_of(array: FileSource | RawSink, region: Region) -> tuple[range, range, int]:
    """A region's lines in storage order, its positions in each, and the length of a whole line."""
    padded = (range(1), range(1), *(region[::-1] if array.order == "F" else region))
    return padded[-2], padded[-1], oriented(array.shape, array.order, 1)[1]


def gather(source: FileSource, region: Region, out: HostArray, read: Reader) -> None:
    """Fills `out` with `region`, by calls of `read` at rising offsets."""
    if not all(region):
        return
    rows, cols, length = lines_of(source, region)
    lines = (out.T if source.order == "F" else out)[(*(None,) * (2 - out.ndim), ...)]
    size, down, across = source.dtype.itemsize, rows.step * length, cols.step

    def extent(height: int, width: int) -> int:
        return (height - 1) * down + (width - 1) * across + 1

    def is_direct(target: HostArray) -> bool:
        alike = target.flags.c_contiguous and target.dtype == source.dtype
        return alike and extent(*target.shape) == target.size

    room, gap = source.tuning.read_scratch_bytes // size, source.tuning.gap_bytes // size
    height, width = lines.shape
    if not is_direct(lines):
        width = min(width, 1 if across > gap else room // across)
        apart = width < len(cols) or down - extent(1, width) > gap
        height = 1 if apart else min(height, max(1, room // down))
    scratch = np.empty(0 if is_direct(lines) else extent(height, width), source.dtype)
    strides = (down * size * (height > 1), across * size * (width > 1))
    for some_rows in spans(len(rows), height):
        for some_cols in spans(len(cols), width):
            target = lines[as_slice(some_rows), as_slice(some_cols)]
            start = (rows[some_rows.start] * length + cols[some_cols.start]) * size
            if is_direct(target):
                read(start, _bytes_of(target))
            else:
                read(start, _bytes_of(scratch[: extent(*target.shape)]))
                target[...] = np.ndarray(target.shape, source.dtype, scratch, 0, strides)


@dataclass(frozen=True)
class RawSource(FileSource):
    offset: int
    seekable: bool = field(default=True, kw_only=True)

    kind = "a plain array"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_holds(self, self.path.stat().st_size - self.offset)

    def pieces(self, region: Region, most: int) -> list[Region]:
        """Fewer elements where gaps are read with them, so that the threads share that work."""
        rows, cols, length = lines_of(self, region)
        gap = self.tuning.gap_bytes // self.dtype.itemsize
        line = len(cols) * min(abs(cols.step), gap)
        if len(rows) > 1:
            line = min(abs(rows.step) * length, line + gap)
        most = max(1, min(most, most * len(cols) // max(line, 1)))
        return list(slabs(region_shape(region), self.order, most))

    def fill(self, region: Region, out: HostArray) -> None:
        with self.path.open("rb", buffering=0) as file:
            gather(self, region, out, partial(self._read, file.fileno()))

    def _read(self, file: int, start: int, buffer: memoryview) -> None:
        while buffer:
            if not (count := os.preadv(file, [buffer], self.offset + start)):
                raise self.version.changed()
            start, buffer = start + count, buffer[count:]


def check_holds(source: FileSource, held: int) -> None:
    if held < source.nbytes:
        raise InvalidDataError(
            f"{source.path} is truncated: shape {source.shape} of {source.dtype} needs "
            f"{source.nbytes} bytes of data and the file has {held}; copy or save it again"
        )


@dataclass(frozen=True)
class RawSink:
    """For a file in a staging folder, whose partial pages are merged before it is published."""

    path: Path
    shape: Shape
    order: Order
    offset: int

    def pieces(self, region: Region, most: int) -> list[Region]:
        return list(slabs(region_shape(region), self.order, most))

    def write(self, block: int, pieces: Iterable[tuple[Region, HostArray]]) -> None:
        write_runs(self.path, block, (run for piece in pieces for run in self._runs(*piece)))

    def _runs(self, region: Region, values: HostArray) -> Iterator[tuple[int, memoryview]]:
        """`values` as stretches of the file, each with its offset."""
        rows, cols, length = lines_of(self, region)
        runs = values.ravel(self.order).reshape(1 if len(cols) == length else len(rows), -1)
        for row, run in zip(rows, runs, strict=False):
            yield self.offset + (row * length + cols.start) * values.itemsize, _bytes_of(run)
