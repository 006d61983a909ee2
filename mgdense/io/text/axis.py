"""Tells whether a first row of numbers may be names, such as years or wavelengths."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from itertools import pairwise

from mgdense.io.text.cells import is_number

INTEGER = re.compile(r"-?[0-9]+")
TELLING_ROWS = 4
_YEARS = range(1900, 2100)
_LEAST_RISING = 5  # fewer are common where a table starts at round values
_LEAST_UNEVEN = 8  # one row in 20,000 is in order by chance
_FAR = 10

Cells = Sequence[str]


def may_be_names(first: Cells, below: Sequence[Cells]) -> bool:
    """For a table of numbers alone. The writer asks too, and then adds a header."""
    return looks_numbered(first, below) or looks_like_axis(first, below, labelled=False)


def looks_numbered(first: Cells, below: Sequence[Cells]) -> bool:
    """Whether they are rising integers, above rows that are not integers."""
    if not below or not first or not all(map(INTEGER.fullmatch, first)):
        return False
    numbers = list(map(int, first))
    whole = [[bool(INTEGER.fullmatch(x)) for x in row if x] for row in below[:TELLING_ROWS]]
    if all(whole[0]) or any(a >= b for a, b in pairwise(numbers)):
        return False
    if numbers == list(range(len(numbers))):
        return True
    years = numbers[0] in _YEARS and numbers[-1] in _YEARS
    unlike = len(whole) == TELLING_ROWS and 10 * sum(map(sum, whole)) < sum(map(len, whole))
    return (len(numbers) > 1 and years) or (len(numbers) >= _LEAST_RISING and unlike)


def is_ordered(first: Cells) -> bool:
    return len(values := _finite(first)) > 1 and _is_ordered(values)


def looks_like_axis(first: Cells, below: Sequence[Cells], *, labelled: bool) -> bool:
    """Whether they rise or fall, unlike the values below.

    It takes more in a table with no text, which programs write with no header.
    """
    axis = _finite(first)
    if len(axis) + labelled < 2 or not (_is_ordered(axis) or _are_years(axis)):
        return False
    columns = [j for j, cell in enumerate(first) if is_number(cell)]
    rows = [_finite([x[j] for j in columns if j < len(x)]) for x in below]
    # The writer sees only the first few rows. The others can only clear the doubt.
    return all(_stands_out(axis, part, labelled) for part in (rows[:TELLING_ROWS], rows))


def is_outside(first: Cells, below: Sequence[Cells]) -> bool:
    """Whether they rise or fall, and at least half lie outside the range of their columns."""
    outside = [
        not min(column) <= value <= max(column)
        for j, cell in enumerate(first)
        for value in _finite([cell])
        if (column := _finite([x[j] for x in below if j < len(x)]))
    ]
    return _is_ordered(_finite(first)) and 2 * sum(outside) >= len(outside) > 0


def _stands_out(axis: list[float], rows: list[list[float]], labelled: bool) -> bool:
    if not (sizes := [abs(value) for row in rows for value in row]):
        return False
    low, high, even = min(map(abs, axis)), max(map(abs, axis)), _is_even(axis)
    years = _are_years(axis)
    rare = 2 * sum(_YEARS.start - 100 <= size < _YEARS.stop + 100 for size in sizes) < len(sizes)
    above, long = low > _FAR * max(sizes), len(axis) >= _LEAST_RISING
    if len(axis) == 1 or not _is_ordered(axis):
        return years and above
    if years and rare and (labelled or above or even or len(axis) > 3 or high - low == 1):
        return True
    if not labelled:
        close = low > _FAR**2 * max(sizes) and high < _FAR * low
        return above and (even or long or close) and len(rows) > 1 and min(sizes) < max(sizes)
    if len(axis) >= _LEAST_UNEVEN and not any(map(_is_ordered, rows)):
        return True
    beneath = _FAR * high < min(sizes)
    return (above and any(sizes)) or (even and (long or beneath) and not any(map(_is_even, rows)))


def _is_ordered(values: list[float]) -> bool:
    return all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values))


def _are_years(values: list[float]) -> bool:
    return all(value.is_integer() and int(value) in _YEARS for value in values)


def _is_even(values: list[float]) -> bool:
    steps = [b - a for a, b in pairwise(values)]
    return len(steps) > 1 and all(math.isclose(step, steps[0], rel_tol=0.02) for step in steps)


def _finite(cells: Cells) -> list[float]:
    values = (float(cell.replace(",", ".")) for cell in cells if is_number(cell))
    return list(filter(math.isfinite, values))
