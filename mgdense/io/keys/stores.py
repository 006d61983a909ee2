"""Takes rows of keys from one Parquet or text file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import HostArray
from mgdense.io.keys.table import dealt, plain
from mgdense.io.parquet.footer import Column, footer_of, leaf_count
from mgdense.io.source import Stamp, library_errors
from mgdense.io.stamp import unchanged
from mgdense.io.text.reader import TextSource

_BATCH_ROWS, _BUFFER_BYTES = 1 << 14, 1 << 20

Place: TypeAlias = int | pa.Scalar
"""A column's number in its file, or the value that a `key=value` folder gives all its rows."""


@dataclass(frozen=True, eq=False)
class FileStore:
    stamp: Stamp
    height: int
    places: tuple[Place, ...]

    def take(self, rows: HostArray, columns: Sequence[int]) -> list[list[pa.Array]]:
        wanted = [self.places[j] for j in columns]
        stored = [*dict.fromkeys(x for x in wanted if isinstance(x, int))]
        with unchanged([self.stamp]), library_errors(self.stamp.path, "a table"):
            found = dict(zip(stored, self._read(rows, stored) if stored else (), strict=True))
        return [found[x] if isinstance(x, int) else [pa.repeat(x, len(rows))] for x in wanted]

    def field(self, number: int) -> pa.Field:
        raise NotImplementedError

    def _read(self, rows: HostArray, numbers: list[int]) -> list[list[pa.Array]]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class TextStore(FileStore):
    source: TextSource

    def field(self, number: int) -> pa.Field:
        return pa.field(self.source.dialect.names[number], pa.string())

    def _read(self, rows: HostArray, numbers: list[int]) -> list[list[pa.Array]]:
        groups = dealt(rows, self.source.edges)
        table = pa.concat_tables(self.source.verbatim(n, numbers).take(own) for n, own in groups)
        return [column.chunks for column in table.columns]


@dataclass(frozen=True, eq=False)
class ParquetStore(FileStore):
    @contextmanager
    def _file(self) -> Iterator[pq.ParquetFile]:
        metadata = footer_of(self.stamp).metadata
        options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False}
        with pq.ParquetFile(self.stamp.path, metadata=metadata, **options) as file:
            yield file

    def field(self, number: int) -> pa.Field:
        name, kind, leaf = footer_of(self.stamp).columns[number]
        if isinstance(leaf, range):
            if len(leaf) != self.height:
                raise InvalidDataError(
                    f"{self.stamp.path} does not store the index {name!r}, and pandas's note of "
                    f"it, {leaf}, is not for its {self.height} rows; write it with index=True"
                )
            return pa.field(name, kind)
        with library_errors(self.stamp.path, "Parquet"), self._file() as file:
            own = file.schema_arrow.field(name)
        return own.with_type(plain(own.type)).with_nullable(True)

    def _read(self, rows: HostArray, numbers: list[int]) -> list[list[pa.Array]]:
        with self._file() as file:
            return [[*self._pieces(file, footer_of(self.stamp).columns[n], rows)] for n in numbers]

    def _pieces(self, file: pq.ParquetFile, column: Column, rows: HostArray) -> Iterator[pa.Array]:
        """In batches, since one row group may hold the whole file."""
        if isinstance(leaf := column.leaf, range):
            yield pa.array(leaf.start + leaf.step * rows)
            return
        leaves = [*range(leaf, leaf + leaf_count(column.kind))]
        for group, left in dealt(rows, footer_of(self.stamp).edges):
            top = 0
            for batch in file.reader.iter_batches(_BATCH_ROWS, [group], leaves, use_threads=False):
                values, count = batch[0], left.searchsorted(top + len(batch))
                if count:
                    yield values.cast(plain(values.type)).take(left[:count] - top)
                left, top = left[count:], top + len(batch)
                if not len(left):
                    break
