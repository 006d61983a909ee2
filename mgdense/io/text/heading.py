"""Tells a table's titles and column names from its data, or asks where it cannot."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from mgdense.errors import InvalidDataError
from mgdense.io.text.cells import MISSING, Row, is_number, is_word

_SPREADSHEET_ERROR = re.compile(r"#.*[!?]|\?")
_INTEGER = re.compile(r"-?[0-9]+")
# Marks for a missing value, and numbers in forms that we do not read.
_LIKE_A_VALUE = re.compile(
    r"[-\u2013\u2014.*]+|[-+\u2212]?[$€£]?\d+([ .,']\d{3})*([.,]\d*)?([dD][-+]\d+)? ?[%€]?"
)
_YEARS = range(1900, 2100)
_LEAST_RISING = 5  # fewer are common where a table starts at round values
TELLING_ROWS = 4


def title_count(rows: list[Row]) -> int:
    """Leading rows that start with a word, and have too few cells to be a header."""
    width = Counter(len(row.cells) for row in rows[::-1]).most_common(1)[0][0]
    if width == 1 or not any("".join(row.cells[1:]).strip() for row in rows):
        return 0  # in a single column, nothing tells a title from a word among the data
    for count, (row, following) in enumerate(pairwise(rows)):
        used = [cell for cell in row.cells if cell.strip()]
        padded = len(used) == 1 and not any(map(is_number, following.cells))
        title = (len(row.cells) < width or padded) and is_word(used[0])
        if not title:
            return count
    return 0  # no rows would be left under the header


def looks_numbered(first: list[str], below: Sequence[list[str]]) -> bool:
    """Whether a row of rising integers, above unlike rows, may be names: years, say."""
    if not below or not first or not all(map(_INTEGER.fullmatch, first)):
        return False
    numbers = list(map(int, first))
    whole = [[bool(_INTEGER.fullmatch(x)) for x in row if x] for row in below[:TELLING_ROWS]]
    if all(whole[0]) or any(a >= b for a, b in pairwise(numbers)):
        return False
    if numbers == list(range(len(numbers))):
        return True
    years = numbers[0] in _YEARS and numbers[-1] in _YEARS
    unlike = len(whole) == TELLING_ROWS and 10 * sum(map(sum, whole)) < sum(map(len, whole))
    return (len(numbers) > 1 and years) or (len(numbers) >= _LEAST_RISING and unlike)


def is_header(path: Path, first: Row, rest: list[Row]) -> bool:
    second, rest = rest[0] if rest else None, rest[:TELLING_ROWS]
    below = second.cells if second else []
    # Only the columns that hold numbers further down can tell.
    telling = [x for j, x in enumerate(first.cells) if not any(map(is_word, below[j : j + 1]))]
    telling = telling or first.cells
    words, numbers = [*filter(is_word, telling)], [*filter(is_number, telling)]
    gaps = [x for x in telling if (x and x in MISSING) or _SPREADSHEET_ERROR.fullmatch(x)]
    needs_quotes = any("," in number for number in numbers)
    if first.quoted and not needs_quotes and not (second and second.quoted) and (second or words):
        return True
    if not numbers and not gaps and not all(_LIKE_A_VALUE.fullmatch(x.strip()) for x in words):
        return True
    if first.cells[1:] and first.cells == ["", *map(str, range(len(first.cells) - 1))]:
        return True  # pandas, with its index
    if words:
        raise _doubt(path, first, f"holds {words[0]!r} among values")
    indexed = not first.cells[0] and all(map(_INTEGER.fullmatch, numbers))
    if indexed and rest and [row.cells[0] for row in rest] == list(map(str, range(len(rest)))):
        raise _doubt(path, first, "is empty above row numbers")
    if looks_numbered(numbers if indexed else telling, [row.cells[indexed:] for row in rest]):
        raise _doubt(path, first, "counts upwards")
    return False


def _doubt(path: Path, row: Row, why: str) -> InvalidDataError:
    return InvalidDataError(
        f"{path}: line {row.line + 1} {why}, so it may be names or data; "
        "settle it with header=True or False (--header, --no-header)"
    )
