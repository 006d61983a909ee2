"""What a cell's text can mean."""

from __future__ import annotations

import re
from typing import NamedTuple

MISSING = ("", "NA", "N/A", "n/a", "na", "#N/A", "#NA", "<NA>", "NULL", "null", "None", "\\N")
TRUE, FALSE = ("True", "true", "TRUE"), ("False", "false", "FALSE")

_NUMBER = r"[+-]?((\d+{0}?\d*|{0}\d+)(e[+-]?\d+)?|nan|inf|infinity)"
_NUMBERS = {
    mark: re.compile(_NUMBER.format(f"[{mark}]"), re.IGNORECASE | re.ASCII)
    for mark in (".", ",", ".,")
}
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


class Row(NamedTuple):
    line: int
    """The lines before this one."""
    end: int
    cells: list[str]
    quoted: bool
    """Whether every cell is in quotes."""


def is_number(cell: str, decimal: str = ".,") -> bool:
    return bool(_NUMBERS[decimal].fullmatch(cell.strip(" \t")))


def is_word(cell: str) -> bool:
    return not is_number(cell) and cell.strip() not in (*MISSING, *TRUE, *FALSE)


def escaped(name: str) -> str:
    """With the apostrophe that keeps a spreadsheet from running it as a formula."""
    return f"'{name}" if _FORMULA.match(name) else name


def unescaped(name: str) -> str:
    return name[1:] if name.startswith("'") and _FORMULA.match(name) else name
