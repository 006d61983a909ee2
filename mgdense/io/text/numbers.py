"""How the first rows of a text table write their values."""

from __future__ import annotations

import re
from decimal import Decimal
from pathlib import Path

from mgdense.errors import InvalidDataError
from mgdense.io.text.cells import FALSE, TRUE, Row, is_number

_LONG_INTEGER = re.compile(r"-?[0-9]{16,}")


def decimal_mark(path: Path, rows: list[Row], columns: list[int], delimiter: str) -> str:
    cells = [
        (row.line, row.cells[j].strip()) for row in rows for j in columns if j < len(row.cells)
    ]
    marked = {
        mark: [(line, cell) for line, cell in cells if mark in cell and is_number(cell)]
        for mark in ".,"
    }
    mark = "," if len(marked[","]) > len(marked["."]) else "."
    grouped = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
    doubtful = marked[mark] and (mark == "," or delimiter == ";")
    if doubtful and all(grouped.fullmatch(cell) for _, cell in marked[mark]):
        line, cell = marked[mark][0]
        raise InvalidDataError(
            f"{path}: in {cell!r} on line {line + 1}, {mark!r} may mark decimals or thousands; "
            f"give decimal={mark!r} (--decimal), or save the file with no thousands separator"
        )
    return mark


def truth_columns(rows: list[Row], columns: list[int]) -> frozenset[int]:
    words = {*TRUE, *FALSE}
    return frozenset(
        j for row in rows for j in columns if j < len(row.cells) and row.cells[j] in words
    )


def rounded_integer(rows: list[Row], columns: list[int]) -> tuple[int, str] | None:
    """A column and its cell with more digits than float64 keeps, such as an identifier's."""
    for row in rows:
        for j in columns:
            cell = "".join(row.cells[j : j + 1]).strip()
            if _LONG_INTEGER.fullmatch(cell) and Decimal(cell) not in (
                Decimal(float(cell)),
                Decimal(repr(float(cell))),
            ):
                return j, cell
    return None
