"""Cuts a matrix into runs of rows that fit in memory, so that a file of any size can be read."""

from __future__ import annotations

from dataclasses import dataclass

import mgdense as mg

_MEMORY_SHARE = 0.3  # a slice, its kept rows and a product's scratch all have to fit
_MOST_HOST_BYTES = 1 << 30


def row_slices(x: mg.Array) -> list[tuple[int, mg.Array]]:
    """Lazy slices, each with its first row."""
    if not x.reads_files:
        return [(0, x)]
    ctx = mg.Context.of(x)
    room = sum(
        min(
            _MEMORY_SHARE * worker.memory, _MOST_HOST_BYTES if ctx.device == "cpu" else x.nbytes + 1
        )
        for worker in ctx.workers()
    )
    if x.nbytes <= room:
        return [(0, x)]
    # A power of two, so that the bits do not follow small changes in free memory.
    height = 1 << max(int(len(x) * room / x.nbytes).bit_length() - 1, 0)
    return [(start, x[start : start + height].repartition()) for start in range(0, len(x), height)]


def in_blocks_that_fit(x: mg.Array) -> mg.Array:
    """An embedded context works through a lazily read array one block at a time."""
    count = len(row_slices(x))
    return x.repartition(parts=count) if count > len(x.parts) else x


@dataclass
class BadValues:
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    first_bad: tuple[int, ...] | None = None

    def add(self, start: int, report: mg.ValidityReport) -> None:
        self.nan += report.nan
        self.posinf += report.posinf
        self.neginf += report.neginf
        if self.first_bad is None and report.first is not None:
            self.first_bad = (start + report.first[0], *report.first[1:])
