"""What block primitives need of a back end: work on one tile, in the back end's own library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from mgdense.expr.dtypes import DType
from mgdense.expr.formula import Fused

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
FIRST_LOW = -DIGITS // 2  # keys are signed

Combine = Literal["add", "multiply", "minimum", "maximum"]


def identity(combine: Combine, dtype: DType) -> Any:
    if combine in ("add", "multiply"):
        return dtype.type(combine == "multiply")
    ends = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(ends[combine == "minimum"])


class Digit(NamedTuple):
    """One pass of a search by rank, which finds the bits of a key from `shift` up."""

    shift: int
    gap: int
    """The bits between `shift` and the next pass's shift, or bit 0 after the last pass."""
    nan: int | None = None
    """NaN's key, if it is not counted. A line with fewer counts than `length` then has a NaN, and
    all its ranks become the last."""
    length: int = 0


class Tile(ABC):
    """Part of a block's values, in whichever form the back end reads best."""

    scratch: ClassVar[int]
    """How many elements a temporary array should have at most."""
    streams: ClassVar[bool]
    """Whether it reads a tile without storing it."""

    @abstractmethod
    def __init__(self, backend: Any, values: Fused, inputs: Sequence[Any]) -> None: ...

    @abstractmethod
    def count_bins(self, edges: Any, counts: Any) -> None:
        """Adds to `counts`, as `CountBins` says."""

    @abstractmethod
    def count_digits(self, axis: int | None, lows: Any, digit: Digit, counts: Any) -> None:
        """Adds to `counts`, as `CountDigits` says."""

    @staticmethod
    @abstractmethod
    def choose_digits(
        backend: Any, digit: Digit, counts: Any, lows: Any, ranks: Any
    ) -> tuple[Any, Any]:
        """As `ChooseDigit` says. A rank that the counts do not reach becomes -1, and stays so."""

    @staticmethod
    def best_gain(length: int, k: int, dtype: DType) -> int:
        """How many elements `best` reads for each one of scratch that it takes."""
        return 1

    @abstractmethod
    def sort(self, axis: int) -> Any:
        """Stably, with NaN last."""

    @abstractmethod
    def argsort(self, axis: int) -> Any: ...

    @abstractmethod
    def best(self, axis: int, k: int, largest: bool) -> Any:
        """The positions of each line's `k` best, the lower first among equals."""

    @abstractmethod
    def take(self, axis: int, positions: Any) -> Any: ...

    @abstractmethod
    def scan(self, axis: int, combine: Combine, carry: Any, out: Any) -> Any:
        """Fills `out`, working in the type of `carry`, and returns the carry for the next tile."""

    @abstractmethod
    def fold_rows(self, combine: Combine, picks: Any, starts: Any, centres: Any) -> Any:
        """The listed rows, combined in 64 bits from each start to the next. No run is empty.

        Given a row of `centres` for each run, it combines the squared distances from that.
        """
