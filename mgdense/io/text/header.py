"""Tells a table's titles and column names from its data, or asks where it cannot."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from mgdense.errors import InvalidDataError, Remedy
from mgdense.io.text.cells import MISSING, Row, is_any_number, is_number, is_word

_SPREADSHEET_ERROR = re.compile(r"#.*[!?]|\?")
# Marks for a missing value, and numbers in forms that we do not read.
_LIKE_A_VALUE = re.compile(
    r"[-\u2013\u2014.*]+|[-+\u2212]?[$€£]?\d+([ .,']\d{3})*([.,]\d*)?([dD][-+]\d+)? ?[%€]?"
)
# Common names for a column of labels, which are unlikely to be labels themselves.
_LABEL_COLUMN = re.compile(
    r"(\w+[ _])?(id|name)|sample|label|class|index|year|date|time|country|region|species|gene"
    r"|wave(length|number)\b.*",
    re.IGNORECASE,
)
INTEGER = re.compile(r"-?[0-9]+")
COMPARED_ROWS = 4
_YEARS = range(1900, 2100)
_LEAST_ORDERED = 5  # fewer are often in order by chance
_FAR = 10

Cells = Sequence[str]


def title_count(rows: list[Row]) -> int:
    """Leading rows that start with a word, and have too few cells to be a header."""
    width = Counter(len(row.cells) for row in rows[::-1]).most_common(1)[0][0]
    if width == 1 or not any("".join(row.cells[1:]).strip() for row in rows):
        return 0  # in a single column, nothing tells a title from a word among the data
    for count, (row, following) in enumerate(pairwise(rows)):
        used = [cell for cell in row.cells if cell.strip()]
        padded = len(used) == 1 and not any(map(is_any_number, following.cells))
        title = (len(row.cells) < width or padded) and is_word(used[0])
        if not title:
            return count
    return 0  # no rows would be left under the header


def names_columns(first: Row, rest: list[Row]) -> bool:
    """Whether the first row has a word above a column of numbers."""
    for j, cell in enumerate(first.cells):
        if _is_name(cell):
            below = [x for row in rest[:COMPARED_ROWS] for x in row.cells[j : j + 1]]
            if any(map(is_any_number, below)) and not any(map(is_word, below)):
                return True
    return False


def is_short_header(first: Row, rest: list[Row], header: bool | None) -> bool:
    """Whether the first row names every column but the first, as R's write.table does."""
    if header is False or not rest or len(rest[0].cells) != len(first.cells) + 1:
        return False
    if names_columns(rest[0], rest[1:]):
        return False  # it is a title
    if first.quoted and all(row.starts_quoted for row in rest):
        return not is_word(rest[0].cells[0]) or not _names_label_column(rest[0], rest[1:], [0])
    return bool(header) and len(first.cells) > 1 and any(map(is_any_number, rest[0].cells))


def is_header(path: Path, first: Row, rest: list[Row]) -> bool:
    second = rest[0] if rest else None
    below = second.cells if second else []
    # Only the columns that hold numbers further down can tell.
    texts = [j for j, cell in enumerate(below[: len(first.cells)]) if is_word(cell)]
    unwanted = set(texts)
    decisive = [cell for j, cell in enumerate(first.cells) if j not in unwanted] or first.cells
    words, numbers = [*filter(is_word, decisive)], [*filter(is_any_number, decisive)]
    gaps = [x for x in decisive if (x and x in MISSING) or _SPREADSHEET_ERROR.fullmatch(x)]
    needs_quotes = any("," in number for number in numbers)
    if first.quoted and not needs_quotes and not (second and second.quoted):
        if second or words or counts_from_zero(first.cells):
            return True
        raise ambiguous_header(path, first.line, "is in quotes, with no value below it")
    if first.quoted and not first.cells[0] and not numbers and any(below[:1]):
        return True  # R, with its row names
    if not numbers and not gaps and not all(_LIKE_A_VALUE.fullmatch(x.strip()) for x in words):
        return True
    names_labels = _names_label_column(first, rest, texts)
    spelled = all(x.strip().replace("/", "").isalpha() for x in (*numbers, *gaps))
    if spelled and (names_labels or names_columns(first, rest) or (not rest and len(words) > 1)):
        return True  # inf or na among other names
    if first.cells[1:] and first.cells == ["", *map(str, range(len(first.cells) - 1))]:
        return True  # pandas, with its index
    if words:
        raise ambiguous_header(path, first.line, f"holds {words[0]!r} among values")
    _check_is_data(path, first, rest, texts, decisive, names_labels)
    return False


def _check_is_data(
    path: Path, first: Row, rest: list[Row], texts: list[int], decisive: Cells, names_labels: bool
) -> None:
    """Refuses a first row of numbers that may be names, such as years or wavelengths."""
    top = rest[:COMPARED_ROWS]
    numbers = [*filter(is_number, decisive)]
    indexed = not first.cells[0] and all(map(INTEGER.fullmatch, numbers))
    if indexed and top and [row.cells[0] for row in top] == list(map(str, range(len(top)))):
        raise ambiguous_header(path, first.line, "is empty above row numbers")
    if looks_numbered(numbers if indexed else decisive, [row.cells[indexed:] for row in top]):
        raise ambiguous_header(
            path, first.line, "looks like the numbers of columns", "numbered_header"
        )
    labelled, below = bool(texts) or not first.cells[0], [row.cells for row in rest]
    if (
        names_labels
        or (0 in texts and not first.cells[0])
        or looks_like_axis(first.cells, below, labelled=labelled)
        or any(_is_odd_label(first, rest, j) for j in texts)
    ):
        label = f"{first.cells[texts[0]][:60]!r} and " if texts else ""
        raise ambiguous_header(
            path, first.line, f"holds {label}numbers such as years or wavelengths"
        )


def _names_label_column(first: Row, rest: list[Row], texts: list[int]) -> bool:
    """Whether the first row has a word such as "sample" above labels that are no such words."""
    return bool(rest) and any(
        _LABEL_COLUMN.fullmatch(first.cells[j].strip())
        and not any(
            _LABEL_COLUMN.fullmatch(x.strip()) for row in rest for x in row.cells[j : j + 1]
        )
        for j in texts
    )


def _is_odd_label(first: Row, rest: list[Row], column: int) -> bool:
    """Whether only the first label lacks a digit or a capital, as "probe" does above s1, s2."""
    own, *others = ("".join(row.cells[column : column + 1]).strip() for row in (first, *rest))
    return (len(others) > 1 and is_word(own)) and any(
        not any(map(has, own)) and all(any(map(has, label)) for label in others)
        for has in (str.isdigit, str.isupper)
    )


def _is_name(cell: str) -> bool:
    marks = (_LIKE_A_VALUE, _SPREADSHEET_ERROR)
    return is_word(cell) and not any(mark.fullmatch(cell.strip()) for mark in marks)


def ambiguous_header(path: Path, line: int, why: str, code: str | None = None) -> InvalidDataError:
    fault = f"{path}: line {line + 1} {why}, so it may be names or data"
    remedy = Remedy("settle it with {header}", header=(True, False))
    return InvalidDataError(fault, remedy, code=code)


def counts_from_zero(first: Cells) -> bool:
    """Whether the row is the header that pandas writes for frames that have no names."""
    return bool(first) and all(cell.strip() == str(j) for j, cell in enumerate(first[:3]))


def looks_numbered(first: Cells, below: Sequence[Cells]) -> bool:
    """Whether a row counts from 0, or has even steps or rising integers unlike those below."""
    axis, rows = _finite(first), [_finite(row) for row in below[:COMPARED_ROWS]]
    whole = [bool(INTEGER.fullmatch(x)) for row in below[:COMPARED_ROWS] for x in row if x]
    rising = all(map(INTEGER.fullmatch, first)) and all(a < b for a, b in pairwise(axis))
    unlike = len(below) >= COMPARED_ROWS and 10 * sum(whole) < len(whole)
    if counts_from_zero(first) or (rising and unlike and len(axis) > 2):
        return True
    step, are_years = _step(axis), rising and all(int(x) in _YEARS for x in axis)
    # Short rows often step evenly by chance.
    decisive = len(axis) > 3 or axis == [1, 2, 3] or (are_years and (step == 1 or len(axis) > 2))
    if not (step and decisive and len(axis) == len(first) and any(rows)):
        return False
    goes_on = rows[0][:1] == [axis[-1] + step]  # as in 1,2,3 above 4,5,9
    alike = (_step(row) and (len(row) > 2 or _step(row) == step) for row in rows)
    return not goes_on and 2 * sum(map(bool, alike)) < len(rows)


def _step(values: list[float]) -> float:
    """The difference between neighbours, or 0 if it varies."""
    steps = [b - a for a, b in pairwise(values)] or [0.0]
    return steps[0] * all(math.isclose(step, steps[0], rel_tol=1e-6) for step in steps)


def looks_like_axis(first: Cells, below: Sequence[Cells], *, labelled: bool) -> bool:
    """Whether a row's numbers are years, or rise or fall, unlike the values below.

    More evidence is needed in a table with no text, since programs write those with no header.
    """
    if len(axis := _finite(first)) + labelled < 2:
        return False
    columns = [j for j, cell in enumerate(first) if is_number(cell)]
    rows = [_finite([x[j] for j in columns if j < len(x)]) for x in below]
    # The writer sees only the first few rows. The others can only clear the doubt.
    return all(_stands_out(axis, part, labelled) for part in (rows[:COMPARED_ROWS], rows))


def _stands_out(axis: list[float], rows: list[list[float]], labelled: bool) -> bool:
    if not (sizes := [abs(value) for row in rows for value in row]):
        return False
    if all(value.is_integer() and int(value) in _YEARS for value in axis):
        return 2 * sum(_YEARS.start <= x < _YEARS.stop and x % 1 == 0 for x in sizes) < len(sizes)
    if len(axis) == 1 or axis not in (rising := sorted({*axis}), rising[::-1]):
        return False
    low, high = min(map(abs, axis)), max(map(abs, axis))
    if labelled:
        return len(axis) >= _LEAST_ORDERED or low > _FAR * max(sizes) or _FAR * high < min(sizes)
    return low > _FAR * max(sizes) and len(rows) > 1 and min(sizes) < max(sizes)


def _finite(cells: Cells) -> list[float]:
    values = (float(cell.replace(",", ".")) for cell in cells if is_number(cell))
    return list(filter(math.isfinite, values))
