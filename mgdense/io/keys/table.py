"""A table of keys, whose rows are looked up by number and written in bounded memory."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from mgdense.expr.dtypes import HostArray
from mgdense.io.common.tables import UNNAMED_INDEX, is_unnamed, marked, type_name
from mgdense.io.keys.stores import Chunks, Cursors, FileStore, MemoryStore, split_at
from mgdense.io.storage.staging import StagedSink
from mgdense.io.text.cells import as_cells, from_cells
from mgdense.layout import Region
from mgdense.tuning import Tuning

_UNNAMED_TEXT = re.compile(r"(Unnamed: )?0")
"""What the text reader calls a first column that has no name."""


@dataclass(frozen=True, eq=False)
class KeyTable:
    stores: tuple[MemoryStore | FileStore, ...]
    schema: pa.Schema
    picks: tuple[int, ...]
    """Each field's position among the stores' columns."""
    from_text: bool = False
    """Whether the cells are those of a text file, as they were written."""

    @property
    def height(self) -> int:
        return sum(store.height for store in self.stores)

    def picked(self, positions: Sequence[int]) -> KeyTable:
        schema = pa.schema([self.schema.field(j) for j in positions])
        return replace(self, schema=schema, picks=tuple(self.picks[j] for j in positions))

    def renamed(self, names: Sequence[str]) -> KeyTable:
        fields = (field.with_name(name) for field, name in zip(self.schema, names, strict=True))
        return replace(self, schema=pa.schema(fields))

    def type_names(self) -> tuple[str, ...]:
        return tuple(map(type_name, self.schema.types))

    def as_index(self) -> KeyTable:
        unnamed = _UNNAMED_TEXT if self.from_text else UNNAMED_INDEX
        fields = (marked(x, named=not unnamed.fullmatch(x.name)) for x in self.schema)
        return replace(self, schema=pa.schema(fields))

    def cells(self, rows: HostArray, cursors: Cursors) -> list[pa.ChunkedArray]:
        """Each column at these rows, in any order. No part of a file is read twice."""
        is_ascending = bool((rows[1:] > rows[:-1]).all())
        distinct, positions = (rows, None) if is_ascending else np.unique(rows, return_inverse=True)
        edges = np.cumsum([0, *(store.height for store in self.stores)])
        pieces: list[Chunks] = [[] for _ in self.picks]
        for number, own in split_at(distinct, edges):
            found = self.stores[number].take(own, self.picks, cursors)
            for column, more, kind in zip(pieces, found, self.schema.types, strict=True):
                column += (x if x.type == kind else x.cast(kind) for x in more)
        columns = map(pa.chunked_array, pieces, self.schema.types)
        return [x if positions is None else x.take(positions) for x in columns]

    def values(self, rows: HostArray, cursors: Cursors) -> pa.Table:
        columns = [from_cells(x) if self.from_text else x for x in self.cells(rows, cursors)]
        return pa.Table.from_arrays(columns, schema=self.schema)


@dataclass(frozen=True, eq=False)
class KeyedSink(StagedSink):
    """Puts keys in place of their row numbers, on the way to a Parquet or text file."""

    tables: tuple[KeyTable | None, ...]
    """For each member of the table that is written, the keys whose row numbers it holds."""
    as_text: bool
    tuning: Tuning

    def write(self, block: int, pieces: Iterable[tuple[Region, Any]]) -> None:
        super().write(block, self._looked_up(pieces))

    def _looked_up(
        self, pieces: Iterable[tuple[Region, Any]]
    ) -> Iterator[tuple[Region, list[Any]]]:
        """Looks keys up in large batches, since each may have to read the whole file."""
        height, cursors = self.tuning.first_key_rows, [Cursors() for _ in self.tables]
        for (rows, *rest), values in pieces:
            members, top = values if isinstance(values, list) else [values], 0
            while batch := rows[top : top + height]:
                cut = (x[top : top + height] for x in members)
                each = zip(self.tables, cut, cursors, strict=True)
                columns = [y for member in each for y in self._columns(*member)]
                yield (batch, *rest), columns
                top += len(batch)
                nbytes = max(sum(x.nbytes for x in columns), 1)
                height = max(1, self.tuning.key_bytes * len(batch) // nbytes)

    def _columns(self, table: KeyTable | None, values: HostArray, cursors: Cursors) -> list[Any]:
        if table is None:
            return [values]
        if self.as_text:
            # In quotes, as R writes them, row labels stay out of the matrix when they are read.
            each = zip(table.cells(values[:, 0], cursors), table.schema, strict=True)
            columns = (x.cast("string") if is_unnamed(field) else x for x, field in each)
            return [as_cells(x, table.from_text) for x in columns]
        return list(table.values(values[:, 0], cursors).columns)
