"""Takes rows of keys from one Parquet or text file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from mgdense.expr.dtypes import HostArray
from mgdense.io.common.source import library_errors
from mgdense.io.keys.table import Chunks, Cursors, Store, joinable_type, split_at
from mgdense.io.parquet.footer import check_range_index, footer_of, leaf_count
from mgdense.io.storage.versions import FileVersion, unchanged
from mgdense.io.text.reader import TextSource

_BUFFER_BYTES = 1 << 20

Origin: TypeAlias = int | pa.Scalar
"""A column's number in its file, or the value that a `key=value` folder gives all its rows."""


@dataclass(frozen=True, eq=False)
class FileStore(Store):
    version: FileVersion
    origins: tuple[Origin, ...]

    def take(self, rows: HostArray, columns: Sequence[int], cursors: Cursors) -> list[Chunks]:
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
