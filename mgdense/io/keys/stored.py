"""What a table has and its matrix lacks: row labels, and a type for each column."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from mgdense.errors import InvalidDataError
from mgdense.io.common.columns import Selection
from mgdense.io.common.row_labels import marked
from mgdense.io.common.source import Stamp, library_errors
from mgdense.io.formats import PARQUET, TEXT
from mgdense.io.keys.table import KeyTable
from mgdense.io.parquet.footer import UNNAMED_INDEX
from mgdense.io.parquet.index import index_names
from mgdense.io.parts.listing import Found
from mgdense.io.text.dialect import examine
from mgdense.io.text.options import Options


def stored_tables(
    found: Found,
    selection: Selection,
    options: dict[str, Any],
    open_keys: Callable[[Selection], KeyTable],
) -> tuple[KeyTable | None, KeyTable | None]:
    """The row labels that `selection` neither lists nor excludes, and Parquet's own columns."""
    labels = None
    if selection.columns is None and (index := _index(found, options)):
        table = open_keys(Selection(index, selection.exclude))
        fields = [
            marked(field, named=found.format is PARQUET and not UNNAMED_INDEX.fullmatch(field.name))
            for field in table.schema
        ]
        labels = replace(table, schema=pa.schema(fields)) if fields else None
    return labels, open_keys(selection) if found.format is PARQUET else None


def _index(found: Found, options: dict[str, Any]) -> list[str | int]:
    paths = found.parts or [found.path]
    if found.format is PARQUET:
        return [*index_names([Stamp.of(path, len(paths)) for path in paths])]
    if found.format is TEXT:
        # R writes no empty part, and `read` reports any other fault.
        with suppress(InvalidDataError), library_errors(paths[0], "a text table"):
            return [0] if examine(paths[0], Options(**options))[0].row_names else []
    return []
