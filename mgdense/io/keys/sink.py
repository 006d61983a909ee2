"""Puts keys in place of their row numbers, on the way to a Parquet or text file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from mgdense.expr.dtypes import HostArray
from mgdense.io.common.row_labels import is_unnamed
from mgdense.io.common.text_cells import as_cells
from mgdense.io.keys.table import Cursors, KeyTable
from mgdense.io.storage.staging import StagedSink
from mgdense.layout import Region
from mgdense.tuning import Tuning


@dataclass(frozen=True, eq=False)
class KeyedSink(StagedSink):
    tables: tuple[KeyTable | None, ...]
    """For each member of the table that is written, the keys whose row numbers it holds."""
    as_text: bool
    tuning: Tuning

    def write(self, block: int, pieces: Iterable[tuple[Region, Any]]) -> None:
        super().write(block, self._looked_up(pieces))

    def _looked_up(
        self, pieces: Iterable[tuple[Region, Any]]
    ) -> Iterator[tuple[Region, list[Any]]]:
        """Rows out of order cost a reading of the keys for each batch, so batches are large."""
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
