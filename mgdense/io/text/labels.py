"""Opens a text table for a column of words, which gives no sign of where the data starts."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

from mgdense.expr.dtypes import FLOAT64
from mgdense.io.common.columns import Selection
from mgdense.io.common.source import Stamp, library_errors
from mgdense.io.text.cells import MISSING, Row, is_word
from mgdense.io.text.dialect import examine
from mgdense.io.text.header import doubt
from mgdense.io.text.opening import source_and_sample
from mgdense.io.text.options import Options
from mgdense.io.text.reader import TextSource
from mgdense.runtime.base import Runtime

# "None" is a common name for a class.
MISSING_LABELS = (*(cell for cell in MISSING if cell != "None"), "nan", "NaN")


def open_keys(stamp: Stamp, selection: Selection, runtime: Runtime, **given: Any) -> TextSource:
    """With the rows that `open_source` finds, whatever the file holds, so that the two line up."""
    return _opened(stamp, selection, runtime, given)[0]


def _opened(
    stamp: Stamp, selection: Selection, runtime: Runtime, given: dict[str, Any]
) -> tuple[TextSource, list[Row]]:
    # No number is read, so the decimal mark is in no doubt.
    given = given | {"decimal": Options(**given).decimal_mark or "."}
    return source_and_sample(stamp, selection, runtime, FLOAT64, given)


def open_labels(stamp: Stamp, selection: Selection, runtime: Runtime, **given: Any) -> TextSource:
    with library_errors(stamp.path, TextSource.kind):
        dialect, rows = examine(stamp.path, Options(**given))
    if not _has_column_of_values(rows):
        if "header" not in given:
            raise doubt(stamp.path, 0, "starts a table with no column of numbers")
        # Nothing tells a title from a label, nor spaces in a label from delimiters.
        given = {"skip_rows": 0} | ({"delimiter": "\t"} if dialect.delimiter == " " else {}) | given
    source, rows = _opened(stamp, selection, runtime, given)
    if "header" not in given and rows and not source.dialect.headed:
        for j in source.fields[:1]:
            first, *later = ("".join(row.cells[j : j + 1]).strip() for row in rows)
            if later and is_word(first) and first not in later:
                raise doubt(stamp.path, rows[0].line, f"holds the only {first[:60]!r}")
    return source


def _has_column_of_values(rows: list[Row]) -> bool:
    return any(
        not any(map(is_word, cells)) and any(cell.strip() not in MISSING for cell in cells)
        for cells in zip_longest(*(row.cells for row in rows), fillvalue="")
    )
