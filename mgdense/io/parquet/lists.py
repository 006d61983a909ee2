"""Columns whose cells are lists of one length, as embeddings are kept."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path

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
