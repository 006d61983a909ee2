"""What a cell's text can mean, and how it is quoted."""

from __future__ import annotations

import re
from functools import cache
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from mgdense.io.common.tables import is_text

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
_FORMULA = re.compile(r"^'*[=+\-@\t\r]")
_DOUBLED = rb'[^"]*(?:""[^"]*)*'
_ESCAPED = rb'[^"\\]*(?:\\.[^"\\]*)*'
_SIGNED_NUMBER = r"^'*[-+]([0-9.]+([eE][-+]?[0-9]+)?)?$"  # or a sign alone: no spreadsheet runs it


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
    """The thousands separator that would make the cell a number, if any would."""
    return next((mark for mark in ",. '" if grouped(mark).fullmatch(cell.strip(" \t"))), None)


def is_any_number(cell: str) -> bool:
    return is_number(cell) or separator_in(cell) is not None


def is_value(cell: str) -> bool:
    """Whether the cell can be read with no thousands separator."""
    return is_number(cell) or cell.strip() in (*MISSING, *TRUE, *FALSE)


def is_word(cell: str) -> bool:
    return not is_value(cell) and separator_in(cell) is None


def escaped(name: str) -> str:
    """Adds the apostrophe that keeps a spreadsheet from running it as a formula."""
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


def _is_formula(texts: Any) -> Any:
    starts = pc.match_substring_regex(texts, _FORMULA.pattern)
    return pc.and_not(starts, pc.match_substring_regex(texts, _SIGNED_NUMBER))


def from_cells(texts: Any) -> Any:
    """Removes the apostrophe that `as_cells` adds."""
    is_escaped = pc.and_(pc.starts_with(texts, "'"), _is_formula(texts))
    return pc.if_else(is_escaped, pc.utf8_slice_codeunits(texts, 1), texts)


def as_cells(values: pa.ChunkedArray, from_text: bool) -> pa.Array:
    """Keys as cells: text in quotes, and a null empty. A text file's are not escaped again."""
    if values.type == pa.uuid():
        return pa.array([str(x or "") for x in values.to_pylist()], "string")
    texts = values.cast(pa.string()).combine_chunks()
    if is_text(values.type):
        if not from_text:
            marked = pc.binary_join_element_wise("'", texts, "")
            texts = pc.if_else(_is_formula(texts), marked, texts)
        texts = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
    return texts.fill_null("")
