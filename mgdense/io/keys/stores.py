"""Takes rows of keys from one Parquet or text file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import HostArray
from mgdense.io.common.source import Stamp, library_errors
from mgdense.io.keys.table import Cursors, dealt, plain
from mgdense.io.parquet.footer import footer_of, leaf_count
from mgdense.io.storage.versions import unchanged
from mgdense.io.text.reader import TextSource

_BATCH_ROWS, _BUFFER_BYTES = 1 << 14, 1 << 20

Place: TypeAlias = int | pa.Scalar
"""A column's number in its file, or the value that a `key=value` folder gives all its rows."""


@dataclass(frozen=True, eq=False)
class FileStore:
    stamp: Stamp
    height: int
    places: tuple[Place, ...]

    def take(
        self, rows: HostArray, columns: Sequence[int], cursors: Cursors
    ) -> list[list[pa.Array]]:
        wanted = [self.places[j] for j in columns]
        stored = [*dict.fromkeys(x for x in wanted if isinstance(x, int))]
        with unchanged([self.stamp]), library_errors(self.stamp.path, "a table"):
            found = dict(
                zip(stored, self._read(rows, stored, cursors) if stored else (), strict=True)
            )
        return [found[x] if isinstance(x, int) else [pa.repeat(x, len(rows))] for x in wanted]

    def field(self, number: int) -> pa.Field:
        raise NotImplementedError

    def _read(self, rows: HostArray, numbers: list[int], cursors: Cursors) -> list[list[pa.Array]]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class TextStore(FileStore):
    source: TextSource

    def field(self, number: int) -> pa.Field:
        return pa.field(self.source.dialect.names[number], pa.string())

    def _read(self, rows: HostArray, numbers: list[int], cursors: Cursors) -> list[list[pa.Array]]:
        groups = dealt(rows, self.source.edges)
        table = pa.concat_tables(self.source.verbatim(n, numbers).take(own) for n, own in groups)
        return [column.chunks for column in table.columns]


class _Cursor(NamedTuple):
    """A column's last batch, and those that follow it."""

    group: int
    top: int
    values: pa.Array
    rest: Iterator[pa.RecordBatch]


def _opened(stamp: Stamp) -> pq.ParquetFile:
    options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False}
    return pq.ParquetFile(stamp.path, metadata=footer_of(stamp).metadata, **options)


@lru_cache(maxsize=1)
def _schema(stamp: Stamp) -> pa.Schema:
    with library_errors(stamp.path, "Parquet"), _opened(stamp) as file:
        return file.schema_arrow


@dataclass(frozen=True, eq=False)
class ParquetStore(FileStore):
    def field(self, number: int) -> pa.Field:
        name, kind, leaf = footer_of(self.stamp).columns[number]
        if isinstance(leaf, range):
            if len(leaf) != self.height:
                raise InvalidDataError(
                    f"{self.stamp.path} does not store the index {name!r}, and pandas's note of "
                    f"it, {leaf}, is not for its {self.height} rows; write it with index=True"
                )
            return pa.field(name, kind)
        own = _schema(self.stamp).field(name)
        return own.with_type(plain(own.type)).with_nullable(True)

    def _read(self, rows: HostArray, numbers: list[int], cursors: Cursors) -> list[list[pa.Array]]:
        if self not in cursors:
            cursors.clear()  # which closes the file before this one
            cursors[self] = _opened(self.stamp)
        return [[*self._pieces(number, rows, cursors)] for number in numbers]

    def _pieces(self, number: int, rows: HostArray, cursors: Cursors) -> Iterator[pa.Array]:
        """In batches, since one row group may hold the whole file."""
        column = (footer := footer_of(self.stamp)).columns[number]
        if isinstance(leaf := column.leaf, range):
            yield pa.array(leaf.start + leaf.step * rows)
            return
        leaves, reader = [*range(leaf, leaf + leaf_count(column.kind))], cursors[self].reader
        for group, left in dealt(rows, footer.edges):
            at = cursors.get(number)
            if at is None or at.group != group or at.top > left[0]:
                rest = reader.iter_batches(_BATCH_ROWS, [group], leaves, use_threads=False)
                at = _Cursor(group, 0, next(rest)[0], rest)
            while True:
                if count := left.searchsorted(bottom := at.top + len(at.values)):
                    yield at.values.cast(plain(at.values.type)).take(left[:count] - at.top)
                if not len(left := left[count:]):
                    break
                at = at._replace(top=bottom, values=next(at.rest)[0])
            cursors[number] = at
