"""What a cell's text can mean, and how it is quoted."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

MISSING = ("", "NA", "N/A", "n/a", "na", "#N/A", "#NA", "<NA>", "NULL", "null", "None", "\\N")
TRUE, FALSE = ("True", "true", "TRUE"), ("False", "false", "FALSE")
_SPACES, _APOSTROPHES = " \u00a0\u202f", "'\u2019"
ALIKE = {mark: alike for alike in (",", ".", _SPACES, _APOSTROPHES) for mark in alike}
"""Each thousands separator, and those that look the same."""

_NUMBER = r"[+-]?((\d+{0}?\d*|{0}\d+)(e[+-]?\d+)?|nan|inf|infinity)"
_NUMBERS = {
    mark: re.compile(_NUMBER.format(f"[{mark}]"), re.IGNORECASE | re.ASCII)
    for mark in (".", ",", ".,")
}
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_DOUBLED = rb'[^"]*(?:""[^"]*)*'
_ESCAPED = rb'[^"\\]*(?:\\.[^"\\]*)*'


class Row(NamedTuple):
    line: int
    """The lines before this one."""
    end: int
    cells: list[str]
    quoted: bool
    """Whether every cell is in quotes."""
    starts_quoted: bool = False


def is_number(cell: str, decimal: str = ".,") -> bool:
    return bool(_NUMBERS[decimal].fullmatch(cell.strip(" \t")))


@cache
def grouped(thousands: str) -> re.Pattern[str]:
    """A number with its digits in threes or, as in India, in twos before the last three."""
    mark, decimal = f"[{ALIKE[thousands]}]", f"[{'.,'.replace(thousands, '')}]"
    groups = rf"(\d{{0,2}}({mark}\d{{3}})+|\d?({mark}\d\d)+{mark}\d{{3}})"
    return re.compile(rf"[+-]?[1-9]{groups}({decimal}\d*)?", re.ASCII)


def ungrouped(cell: str, thousands: str | None) -> str:
    if thousands and grouped(thousands).fullmatch(cell.strip(" \t")):
        return re.sub(f"[{ALIKE[thousands]}]", "", cell)
    return cell


def separator_in(cell: str) -> str | None:
    """What would make this a number, if it were the thousands separator."""
    return next((mark for mark in ",. '" if grouped(mark).fullmatch(cell.strip(" \t"))), None)


def is_any_number(cell: str) -> bool:
    """Whether it is a number in any notation."""
    return is_number(cell) or separator_in(cell) is not None


def is_value(cell: str) -> bool:
    """Whether it can be read with no thousands separator."""
    return is_number(cell) or cell.strip() in (*MISSING, *TRUE, *FALSE)


def is_word(cell: str) -> bool:
    return not is_value(cell) and separator_in(cell) is None


def escaped(name: str) -> str:
    """With the apostrophe that keeps a spreadsheet from running it as a formula."""
    return f"'{name}" if _FORMULA.match(name) else name


def unescaped(name: str) -> str:
    return name[1:] if name.startswith("'") and _FORMULA.match(name) else name


def quoted_field(delimiter: str, content: bytes = _DOUBLED) -> re.Pattern[bytes]:
    mark = re.escape(delimiter.encode())
    return re.compile(rb'"(?<![^%b\r\n]")%b"(?![^%b\r\n])' % (mark, content, mark), re.DOTALL)


def with_doubled_quotes(text: bytes, delimiter: str) -> bytes:
    """Doubles the quotes that Spark and R escape with a backslash.

    A path may end in a backslash, so it counts as an escape only if nothing else fits the quotes.
    """
    if b"\\" not in text or b'\\"' not in text:
        return text
    escaped = quoted_field(delimiter, _ESCAPED)
    if b'"' not in quoted_field(delimiter).sub(b"", text) or b'"' in escaped.sub(b"", text):
        return text
    return escaped.sub(lambda field: b'"%b"' % field[0][1:-1].replace(b'\\"', b'""'), text)
