"""Where keys are stored, and how rows of them are looked up in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from mgdense.expr.dtypes import HostArray
from mgdense.io.common.text_cells import unescaped

Cursors: TypeAlias = dict[Any, Any]
"""Where a store stopped reading, so that later rows are not decoded from the start again."""


class Store(Protocol):
    """The keys of one file."""

    @property
    def height(self) -> int: ...

    def take(
        self, rows: HostArray, columns: Sequence[int], cursors: Cursors
    ) -> list[list[pa.Array]]:
        """The pieces of each column, at these ascending rows."""


@dataclass(frozen=True, eq=False)
class Held:
    """Values that travel with each task."""

    table: pa.Table

    @property
    def height(self) -> int:
        return len(self.table)

    def take(
        self, rows: HostArray, columns: Sequence[int], cursors: Cursors
    ) -> list[list[pa.Array]]:
        return [self.table[j].take(rows).chunks for j in columns]


@dataclass(frozen=True, eq=False)
class KeyTable:
    stores: tuple[Store, ...]
    schema: pa.Schema
    picks: tuple[int, ...]
    """Each field's place among the stores' columns."""
    from_text: bool = False
    """Whether the cells are those of a text file, as they were written."""

    @property
    def height(self) -> int:
        return sum(store.height for store in self.stores)

    def picked(self, places: Sequence[int]) -> KeyTable:
        schema = pa.schema([self.schema.field(j) for j in places])
        return replace(self, schema=schema, picks=tuple(self.picks[j] for j in places))

    def renamed(self, names: Sequence[str]) -> KeyTable:
        fields = (field.with_name(name) for field, name in zip(self.schema, names, strict=True))
        return replace(self, schema=pa.schema(fields))

    def cells(self, rows: HostArray, cursors: Cursors) -> list[pa.ChunkedArray]:
        """Each column at these rows, in any order. No part of a file is read twice."""
        is_ascending = bool((rows[1:] > rows[:-1]).all())
        distinct, places = (rows, None) if is_ascending else np.unique(rows, return_inverse=True)
        edges = np.cumsum([0, *(store.height for store in self.stores)])
        pieces: list[list[pa.Array]] = [[] for _ in self.picks]
        for number, own in dealt(distinct, edges):
            found = self.stores[number].take(own, self.picks, cursors)
            for column, more, kind in zip(pieces, found, self.schema.types, strict=True):
                column += (x if x.type == kind else x.cast(kind) for x in more)
        columns = map(pa.chunked_array, pieces, self.schema.types)
        return [x if places is None else x.take(places) for x in columns]

    def values(self, rows: HostArray, cursors: Cursors) -> pa.Table:
        columns = [unescaped(x) if self.from_text else x for x in self.cells(rows, cursors)]
        return pa.Table.from_arrays(columns, schema=self.schema)


def dealt(rows: HostArray, edges: Any) -> Iterator[tuple[int, HostArray]]:
    """Each span between edges that holds any of these ascending rows, and their places in it."""
    cuts = np.searchsorted(rows, edges)
    for number in np.flatnonzero(np.diff(cuts)).tolist():
        yield number, rows[cuts[number] : cuts[number + 1]] - edges[number]


def plain(kind: pa.DataType) -> pa.DataType:
    """A type for the same values, whose rows Arrow can take and whose pieces it can join."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind
