"""Takes rows of keys from one Parquet or text file, or from a table in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mgdense.expr.dtypes import HostArray
from mgdense.io.common.source import library_errors
from mgdense.io.parquet.footer import check_range_index, footer_of, leaf_count
from mgdense.io.storage.versions import FileVersion, unchanged
from mgdense.io.text.reader import TextSource

_BUFFER_BYTES = 1 << 20

Chunks: TypeAlias = list[pa.Array]
Cursors: TypeAlias = dict[Any, Any]
"""Where a store stopped reading, so that later rows are not decoded from the start again."""
Origin: TypeAlias = int | pa.Scalar
"""A column's number in its file, or the value that a `key=value` folder gives all its rows."""


@dataclass(frozen=True, eq=False)
class MemoryStore:
    """Values that are sent with each task."""

    height: int
    table: pa.Table

    def take(self, rows: HostArray, columns: Sequence[int], cursors: Cursors) -> list[Chunks]:
        return [self.table[j].take(rows).chunks for j in columns]


@dataclass(frozen=True, eq=False)
class FileStore:
    height: int
    version: FileVersion
    origins: list[Origin]

    def take(self, rows: HostArray, columns: Sequence[int], cursors: Cursors) -> list[Chunks]:
        """Each of the columns, at these ascending rows."""
        wanted = [self.origins[j] for j in columns]
        stored = [*dict.fromkeys(x for x in wanted if isinstance(x, int))]
        with unchanged([self.version]), library_errors(self.version.path, "a table"):
            values = self._read(rows, stored, cursors) if stored else []
        found = dict(zip(stored, values, strict=True))
        return [found[x] if isinstance(x, int) else [pa.repeat(x, len(rows))] for x in wanted]

    def field(self, number: int) -> pa.Field:
        raise NotImplementedError

    def _read(self, rows: HostArray, numbers: list[int], cursors: Cursors) -> list[Chunks]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class TextStore(FileStore):
    source: TextSource

    def field(self, number: int) -> pa.Field:
        return pa.field(self.source.dialect.names[number], pa.string())

    def _read(self, rows: HostArray, numbers: list[int], cursors: Cursors) -> list[Chunks]:
        groups = split_at(rows, self.source.edges)
        table = pa.concat_tables(self.source.verbatim(n, numbers).take(own) for n, own in groups)
        return [column.chunks for column in table.columns]


class _Cursor(NamedTuple):
    """A column's last batch, and those that follow it."""

    group: int
    top: int
    values: pa.Array
    rest: Iterator[pa.RecordBatch]


def _opened(version: FileVersion) -> pq.ParquetFile:
    options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False}
    return pq.ParquetFile(version.path, metadata=footer_of(version).metadata, **options)


@lru_cache(maxsize=1)
def _schema(version: FileVersion) -> pa.Schema:
    with library_errors(version.path, "Parquet"), _opened(version) as file:
        return file.schema_arrow


@dataclass(frozen=True, eq=False)
class ParquetStore(FileStore):
    batch_rows: int

    def field(self, number: int) -> pa.Field:
        column = footer_of(self.version).columns[number]
        check_range_index(self.version, column)
        if isinstance(column.leaf, range):
            return pa.field(column.name, column.kind)
        own = _schema(self.version).field(column.name)
        return own.with_type(joinable_type(own.type)).with_nullable(True)

    def _read(self, rows: HostArray, numbers: list[int], cursors: Cursors) -> list[Chunks]:
        if self not in cursors:
            cursors.clear()  # which closes the file before this one
            cursors[self] = _opened(self.version)
        return [[*self._pieces(number, rows, cursors)] for number in numbers]

    def _pieces(self, number: int, rows: HostArray, cursors: Cursors) -> Iterator[pa.Array]:
        """In batches, since one row group may hold the whole file."""
        column = (footer := footer_of(self.version)).columns[number]
        if isinstance(leaf := column.leaf, range):
            yield pa.array(leaf.start + leaf.step * rows)
            return
        leaves, reader = [*range(leaf, leaf + leaf_count(column.kind))], cursors[self].reader
        for group, left in split_at(rows, footer.edges):
            at = cursors.get(number)
            if at is None or at.group != group or at.top > left[0]:
                rest = reader.iter_batches(self.batch_rows, [group], leaves, use_threads=False)
                at = _Cursor(group, 0, next(rest)[0], rest)
            while True:
                if count := left.searchsorted(bottom := at.top + len(at.values)):
                    yield at.values.cast(joinable_type(at.values.type)).take(left[:count] - at.top)
                if not len(left := left[count:]):
                    break
                at = at._replace(top=bottom, values=next(at.rest)[0])
            cursors[number] = at


def split_at(rows: HostArray, edges: Any) -> Iterator[tuple[int, HostArray]]:
    """Splits ascending rows at `edges`, into each group's number and its own row numbers."""
    cuts = np.searchsorted(rows, edges)
    for number in np.flatnonzero(np.diff(cuts)).tolist():
        yield number, rows[cuts[number] : cuts[number + 1]] - edges[number]


def joinable_type(kind: pa.DataType) -> pa.DataType:
    """A type for the same values, whose rows Arrow can take and whose pieces it can join."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind
