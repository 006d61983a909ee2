"""Columns of equally long lists, such as embeddings, decoded in order, a batch at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mgdense.errors import InvalidDataError, Remedy
from mgdense.expr.dtypes import HostArray
from mgdense.expr.rounding import out_of_range
from mgdense.io.common.source import FileSource
from mgdense.io.parquet.footer import reader_of
from mgdense.io.storage.versions import FileVersion
from mgdense.ops.interop.frames import arrow_as
from mgdense.tuning import Tuning

_BUFFER_BYTES = 1 << 20  # without a buffer, PyArrow holds a row group's whole column
Batches = Iterator[tuple[int, Any]]


def batch_height(tuning: Tuning, length: int) -> int:
    return max(1, tuning.list_batch_values // max(length, 1))


def batches(
    version: FileVersion, group: int, leaf: int, height: int
) -> Generator[pa.Array, None, None]:
    with reader_of(version, _BUFFER_BYTES) as reader:
        for batch in reader.iter_batches(height, [group], [leaf], use_threads=False):
            yield getattr(batch[0], "storage", batch[0])


def check_lengths(path: Path, name: str, cells: pa.Array, length: int, first_row: int) -> None:
    if pa.types.is_null(cells.type) or getattr(cells.type, "list_size", None) == length:
        return
    lengths = pc.list_value_length(cells)
    if (row := pc.index(pc.not_equal(lengths, length), True).as_py()) >= 0:
        raise InvalidDataError(
            f"{path}, row {first_row + row}: the column {name!r} holds a list of {lengths[row]} "
            f"values, and its first list has {length}",
            Remedy("give them all one length, or leave it out with {exclude}", exclude=[name]),
        )


def as_matrix(source: FileSource, name: str, cells: pa.Array, length: int) -> HostArray:
    """A view of the values, if they have its type and no nulls. A null list is a row of NaN."""
    path, dtype = source.path, source.dtype
    if cells.null_count and dtype.kind != "f":
        raise out_of_range(path, name, np.nan, dtype)
    if cells.null_count == len(cells):
        return np.full((len(cells), length), np.nan)
    flat = arrow_as(cells.flatten(), pa.from_numpy_dtype(dtype), path, name, source.may_round)
    values: HostArray = flat.to_numpy(zero_copy_only=False).reshape(-1, length)
    if not cells.null_count:
        return values
    matrix = np.full((len(cells), length), np.nan, dtype)
    matrix[cells.is_valid().to_numpy(zero_copy_only=False)] = values
    return matrix


class _Cursor:
    """Hands each numbered batch to the thread that asks for it, in whatever order they come."""

    def __init__(self, batches: Batches) -> None:
        self._batches, self._lock = batches, threading.Lock()
        self._ready: dict[int, Any] = {}
        self._failure: Exception | None = None

    def take(self, number: int) -> Any:
        with self._lock:
            while number not in self._ready:
                if self._failure is not None:
                    raise self._failure
                try:
                    self._ready.update([next(self._batches)])
                except Exception as error:
                    self._failure = error
            return self._ready.pop(number)


class Cursors:
    """A source's open list columns, which the threads of one reading at a time share."""

    def __init__(self) -> None:
        self._in_use, self._rows = threading.Lock(), range(0)
        self._open: dict[Hashable, _Cursor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursors, ()

    @contextmanager
    def over(self, rows: range) -> Iterator[None]:
        with self._in_use:
            self._rows = rows
            try:
                yield
            finally:
                self._open.clear()

    def take(self, stream: Hashable, number: int, batches: Callable[[range], Batches]) -> Any:
        """`batches` lazily gives those that hold any of the reading's rows."""
        return self._open.setdefault(stream, _Cursor(batches(self._rows))).take(number)
