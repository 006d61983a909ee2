"""What is done to the fibers of a block, its rows or columns, to order, count or scan them.

A routine reads one matrix, with any elementwise work fused in, and some small *tables*. `axis` runs
along the fibers. Results keep the matrix's orientation, but for partial ones, which are flat.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from mgdense.expr.dtypes import DType

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
FIRST_LOW = -DIGITS // 2  # keys are signed

Combine = Literal["add", "multiply", "minimum", "maximum"]
Side = Literal["left", "right", "equal"]
"""Which sorted keys are counted for a key: the smaller, those not larger, or the equal ones."""


def identity(combine: Combine, dtype: DType) -> Any:
    if combine in ("add", "multiply"):
        return dtype.type(combine == "multiply")
    ends = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(ends[combine == "minimum"])


@dataclass(frozen=True)
class Routine:
    pass


@dataclass(frozen=True)
class CountBins(Routine):
    """How often each integer from 0 occurs.

    With a table of edges, how many values have 0, 1, ... edges at or below them. NaN is left out.
    """


class Digit(NamedTuple):
    """One pass of a search by rank, which finds the bits of a key from `shift` up."""

    shift: int
    gap: int
    """From there down to the next pass's shift, or after the last to bit 0."""
    nan: int | None = None
    """NaN's key, if it is not counted. A fiber with fewer counts than `length` then has a NaN, and
    all its ranks become the last."""
    length: int = 0


@dataclass(frozen=True)
class CountDigits(Routine):
    """For each fiber and each `low` in its row of the table, the counts of `(key >> shift) - low`.

    Only those from 0 to `DIGITS` count, in a *window* whose number is how many lows are smaller.
    With no axis, the whole block is one fiber.
    """

    axis: int | None
    digit: Digit
    counter: DType
    """Two int32 counts share each int64 of the result, which halves what is merged."""


@dataclass(frozen=True)
class ChooseDigit(Routine):
    """For those counts, and tables of the lows and of ranks within them: the digit at each rank.

    It gives the next pass's lows, or after the last the keys, and the ranks among those.
    """

    digit: Digit
    counter: DType


@dataclass(frozen=True)
class AtRanks(Routine):
    """The keys at the table's ranks: all the passes of those two, for fibers that are whole."""

    axis: int | None
    digits: tuple[Digit, ...]


@dataclass(frozen=True)
class Sort(Routine):
    """Each fiber in order, or with a table of ranks only the values that have them."""

    axis: int
    spreads_nan: bool = False
    """Whether a fiber with a NaN has it at every rank."""


@dataclass(frozen=True)
class Argsort(Routine):
    axis: int


@dataclass(frozen=True)
class TakeAlong(Routine):
    """The elements at the table's positions in each fiber."""

    axis: int
    from_start: bool = False
    """Whether those count from the start of the whole array, and not of the block."""


@dataclass(frozen=True)
class Top(Routine):
    """The best values of each fiber, and their positions in the whole array."""

    axis: int
    largest: bool


@dataclass(frozen=True)
class Search(Routine):
    """For each key of the block, a count of the table's sorted keys."""

    side: Side


@dataclass(frozen=True)
class Locate(Routine):
    """For each key of the table, a count of the block's sorted keys."""

    side: Side


@dataclass(frozen=True)
class Total(Routine):
    """Each fiber's sum or product."""

    axis: int
    combine: Combine


@dataclass(frozen=True)
class Scan(Routine):
    """Running sums or products, each of which starts from its fiber's entry in the table."""

    axis: int
    combine: Combine


@dataclass(frozen=True)
class FoldGroups(Routine):
    """The rows combined by their labels, for tables of the labels and of the block's first group.

    With a third table, which has a row for each group, the squared distances from that are.
    """

    combine: Combine
