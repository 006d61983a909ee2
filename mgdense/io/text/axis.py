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
_LEAST_ORDERED = 5  # fewer are often in order by chance
_FAR = 10

Cells = Sequence[str]


def may_be_names(first: Cells, below: Sequence[Cells]) -> bool:
    """For a table of numbers alone. The writer asks too, and then adds a header."""
    return looks_numbered(first, below) or looks_like_axis(first, below, labelled=False)


def counts_from_zero(first: Cells) -> bool:
    """As the header that pandas writes for a frame with no names, or for several side by side."""
    return bool(first) and all(cell.strip() == str(j) for j, cell in enumerate(first[:3]))


def looks_numbered(first: Cells, below: Sequence[Cells]) -> bool:
    """Whether they count from 0, or are even steps or rising integers unlike the rows below."""
    axis, rows = _finite(first), [_finite(row) for row in below[:TELLING_ROWS]]
    whole = [bool(INTEGER.fullmatch(x)) for row in below[:TELLING_ROWS] for x in row if x]
    rising = all(map(INTEGER.fullmatch, first)) and all(a < b for a, b in pairwise(axis))
    unlike = len(below) >= TELLING_ROWS and 10 * sum(whole) < len(whole)
    if counts_from_zero(first) or (rising and unlike and len(axis) > 2):
        return True
    step, are_years = _step(axis), rising and all(int(x) in _YEARS for x in axis)
    # Short rows often step evenly by chance.
    telling = len(axis) > 3 or axis == [1, 2, 3] or (are_years and (step == 1 or len(axis) > 2))
    if not (step and telling and len(axis) == len(first) and any(rows)):
        return False
    goes_on = rows[0][:1] == [axis[-1] + step]  # as in 1,2,3 above 4,5,9
    alike = (_step(row) and (len(row) > 2 or _step(row) == step) for row in rows)
    return not goes_on and 2 * sum(map(bool, alike)) < len(rows)


def _step(values: list[float]) -> float:
    """The difference between neighbours, or 0 if it varies."""
    steps = [b - a for a, b in pairwise(values)] or [0.0]
    return steps[0] * all(math.isclose(step, steps[0], rel_tol=1e-6) for step in steps)


def looks_like_axis(first: Cells, below: Sequence[Cells], *, labelled: bool) -> bool:
    """Whether they are years, or rise or fall, unlike the values below.

    It takes more in a table with no text, which programs write with no header.
    """
    if len(axis := _finite(first)) + labelled < 2:
        return False
    columns = [j for j, cell in enumerate(first) if is_number(cell)]
    rows = [_finite([x[j] for j in columns if j < len(x)]) for x in below]
    # The writer sees only the first few rows. The others can only clear the doubt.
    return all(_stands_out(axis, part, labelled) for part in (rows[:TELLING_ROWS], rows))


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
