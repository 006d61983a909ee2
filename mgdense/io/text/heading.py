"""Tells a table's titles and column names from its data, or asks where it cannot."""

from __future__ import annotations

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

from mgdense.errors import InvalidDataError
from mgdense.io.text.cells import MISSING, Row, is_number, is_word

_SPREADSHEET_ERROR = re.compile(r"#.*[!?]|\?")
_INTEGER = re.compile(r"-?[0-9]+")
_FIRST_YEAR = 1900


def title_count(rows: list[Row]) -> int:
    """Leading rows that start with a word, and have too few cells to be a header."""
    width = Counter(len(row.cells) for row in rows[::-1]).most_common(1)[0][0]
    for count, (row, following) in enumerate(pairwise(rows)):
        used = [cell for cell in row.cells if cell.strip()]
        padded = len(used) == 1 and not any(map(is_number, following.cells))
        title = (len(row.cells) < width or padded) and is_word(used[0])
        if not title or (width == 1 and not is_word(following.cells[0])):
            return count
    return len(rows) - 1


def looks_numbered(first: list[str], second: list[str]) -> bool:
    """Whether a row of 0, 1, 2 or of years, above unlike rows, may be names."""
    if not all(map(_INTEGER.fullmatch, first)) or all(
        map(_INTEGER.fullmatch, filter(None, second))
    ):
        return False
    start = int(first[0])
    starts_well = not start or (len(first) > 1 and _FIRST_YEAR <= start < _FIRST_YEAR + 200)
    return starts_well and list(map(int, first)) == list(range(start, start + len(first)))


def is_header(path: Path, first: Row, second: Row | None) -> bool:
    below = second.cells if second else []
    # Only the columns that hold numbers further down can tell.
    telling = [x for j, x in enumerate(first.cells) if not any(map(is_word, below[j : j + 1]))]
    telling = telling or first.cells
    words, numbers = [*filter(is_word, telling)], [*filter(is_number, telling)]
    gaps = [x for x in telling if (x and x in MISSING) or _SPREADSHEET_ERROR.fullmatch(x)]
    whole = all(map(_INTEGER.fullmatch, numbers))
    if first.quoted and whole and not (second and second.quoted) and (second or words):
        return True
    if words and not numbers and not gaps:
        return True
    if first.cells[1:] and first.cells == ["", *map(str, range(len(first.cells) - 1))]:
        return True  # pandas, with its index
    if words or looks_numbered(telling, below):
        why = f"holds {words[0]!r} among values" if words else "counts upwards"
        raise InvalidDataError(
            f"{path}: line {first.line + 1} {why}, so it may be names or data; "
            "settle it with header=True or False (--header, --no-header)"
        )
    return False
