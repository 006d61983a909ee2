"""Where keys are stored, and how rows of them are looked up in bounded memory."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from mgdense.expr.dtypes import HostArray
from mgdense.io.common.row_labels import UNNAMED_INDEX, marked
from mgdense.io.common.tables import type_name
from mgdense.io.common.text_cells import unescaped

_UNNAMED_TEXT = re.compile(r"(Unnamed: )?0")
"""What the text reader calls a first column that has no name."""

Chunks: TypeAlias = list[pa.Array]
Cursors: TypeAlias = dict[Any, Any]
"""Where a store stopped reading, so that later rows are not decoded from the start again."""


@dataclass(frozen=True, eq=False)
class Store:
    """The keys of one file, or of a table in memory."""

    height: int

    def take(self, rows: HostArray, columns: Sequence[int], cursors: Cursors) -> list[Chunks]:
        """Each of the columns, at these ascending rows."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class MemoryStore(Store):
    """Values that are sent with each task."""

    table: pa.Table

    def take(self, rows: HostArray, columns: Sequence[int], cursors: Cursors) -> list[Chunks]:
        return [self.table[j].take(rows).chunks for j in columns]


@dataclass(frozen=True, eq=False)
class KeyTable:
    stores: tuple[Store, ...]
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
        columns = [unescaped(x) if self.from_text else x for x in self.cells(rows, cursors)]
        return pa.Table.from_arrays(columns, schema=self.schema)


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
