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
    steps = [b - a for a, b in pairwise(_finite(first))]
    return bool(steps) and (min(steps) > 0 or max(steps) < 0)


def looks_like_axis(first: Cells, below: Sequence[Cells], *, labelled: bool) -> bool:
    """Whether they rise or fall, unlike the values below.

    It takes more in a table with no text, which programs write with no header.
    """
    if not is_ordered(first):
        return False
    columns = [j for j, cell in enumerate(first) if is_number(cell)]
    axis, rows = _finite(first), [_finite([x[j] for j in columns if j < len(x)]) for x in below]
    # The writer sees only the first few rows. The others can only clear the doubt.
    return all(_stands_out(axis, part, labelled) for part in (rows[:TELLING_ROWS], rows))


def _stands_out(axis: list[float], rows: list[list[float]], labelled: bool) -> bool:
    if not (sizes := [abs(value) for row in rows for value in row]):
        return False
    low, high, even = min(map(abs, axis)), max(map(abs, axis)), _is_even(axis)
    years = all(value.is_integer() and int(value) in _YEARS for value in axis)
    rare = 2 * sum(_YEARS.start - 100 <= size < _YEARS.stop + 100 for size in sizes) < len(sizes)
    if years and rare and (labelled or even or len(axis) > 3 or high - low == 1):
        return True
    above, long = low > _FAR * max(sizes), len(axis) >= _LEAST_RISING
    if not labelled:
        return above and (even or long) and len(rows) > 1 and min(sizes) < max(sizes)
    beneath = _FAR * high < min(sizes)
    return (above and any(sizes)) or (even and (long or beneath) and not any(map(_is_even, rows)))


def _is_even(values: list[float]) -> bool:
    steps = [b - a for a, b in pairwise(values)]
    return len(steps) > 1 and all(math.isclose(step, steps[0], rel_tol=0.02) for step in steps)


def _finite(cells: Cells) -> list[float]:
    values = (float(cell.replace(",", ".")) for cell in cells if is_number(cell))
    return list(filter(math.isfinite, values))
