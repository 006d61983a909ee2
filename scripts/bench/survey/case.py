"""One row of the table of operations, at one size and type."""

from __future__ import annotations

from typing import NamedTuple


class Case(NamedTuple):
    row: str
    shape: tuple[int, int]
    dtype: str = "float32"
    k: int = 8
    parts: int | None = None

    @property
    def data(self) -> tuple[object, ...]:
        """Cases that are alike in this share their operands."""
        return self[1:]

    def __str__(self) -> str:
        extras = f", k={self.k}" * (self.k != 8) + f", {self.parts} blocks" * bool(self.parts)
        return f"{self.row} ({self.shape[0]} x {self.shape[1]} {self.dtype}{extras})"
