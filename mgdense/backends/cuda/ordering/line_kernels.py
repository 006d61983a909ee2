"""The block primitives' work on one tile. Counts use integer atomics, which change no result."""

from __future__ import annotations

import math

import cupy

from mgdense.backends.base import Block
from mgdense.backends.block_primitives.line_kernels import Digit, Tile
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.jit.codegen import THREADS, Kernel, ceil_div
from mgdense.backends.cuda.ordering import runs, sorting
from mgdense.backends.cuda.ordering.ordering_codegen import COUNTERS, constants, counting
from mgdense.layout import power_at_least, power_at_most

_MOST_HELD_WINDOWS = 8
_BLOCKS_PER_MULTIPROCESSOR = 16
_LEAST_SEGMENT, _MOST_SEGMENT = 16 * THREADS, 1 << 31  # the counters have 32 bits
_SECTOR = 8  # 4-byte values in the least that memory delivers


class CudaTile(runs.LazyTile, Tile):
    scratch = 1 << 24
    streams = True

    sort = sorting.sort
    argsort = sorting.argsort
    best = sorting.best
    best_gain = staticmethod(sorting.best_gain)
    take = sorting.take
    scan = runs.scan
    fold_rows = runs.fold_rows

    def count_bins(self, edges: Block | None, counts: Block) -> None:
        binner = "OwnValue" if edges is None else "BetweenEdges"
        self._count(None, binner, edges, counts[None], Digit(shift=0, gap=0))

    def count_digits(self, axis: int | None, lows: Block, digit: Digit, counts: Block) -> None:
        held = lows.shape[1] * (lows.shape[1] <= _MOST_HELD_WINDOWS)
        binner = f"InWindows<{held}, {digit.nan is not None:d}>"
        lows, counts = lows if held else cupy.sort(lows, axis=1), counts.reshape(len(lows), -1)
        self._count(axis, binner, lows, counts, digit)

    def _count(
        self, axis: int | None, binner: str, entries: Block, counts: Block, digit: Digit
    ) -> None:
        """Adds to `counts`, which has a row for each line. `binner` is a struct of `bins.cuh`."""
        lines, bins = counts.shape
        slots = min(32, power_at_most(COUNTERS // bins))
        together = 1 if axis != 0 else min(power_at_least(lines), slots or _SECTOR)
        groups, length = ceil_div(lines, together), math.prod(self.shape) // lines
        wanted = ceil_div(self.gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR, groups)
        segment = min(ceil_div(length, wanted * _LEAST_SEGMENT) * _LEAST_SEGMENT, _MOST_SEGMENT)
        segments = ceil_div(length, segment)
        definitions = (
            constants(axis, LINES=together, SLOTS=slots, COUNTERS=COUNTERS),
            counting(counts.dtype),
            f"typedef {'int' if slots else 'i64'} Bin;\n#define BINNER {binner}",
        )
        table = {"entries": entries, "length": 0 if entries is None else entries.shape[-1]}
        table |= {"shift": digit.shift, "skipped": digit.nan or 0}
        fields = {"table": table, "bins": bins, "segments": segments, "segment": segment}
        self.launch("count_bins", groups * segments, *definitions, **fields, counts=counts)

    @staticmethod
    def choose_digits(
        backend: Gpu, digit: Digit, counts: Block, lows: Block, ranks: Block
    ) -> tuple[Block, Block]:
        next_lows, next_ranks = (backend.empty(ranks.shape, ranks.dtype) for _ in range(2))
        kernel = Kernel("choose_digits", definitions=(counting(counts.dtype),))
        fields = {"items": ranks.size, "windows": lows.shape[1], "width": ranks.shape[1]}
        fields |= {"gap": digit.gap, "length": digit.length, "counts": counts}
        fields |= {"lows": lows, "ranks": ranks, "next_lows": next_lows, "next_ranks": next_ranks}
        backend.launch(kernel, ceil_div(ranks.size * 32, THREADS), **fields)
        return next_lows, next_ranks
