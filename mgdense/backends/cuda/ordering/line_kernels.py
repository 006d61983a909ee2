"""The block primitives' work on one tile, whose formula the kernels evaluate as they read it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import cupy

from mgdense.backends.base import Block
from mgdense.backends.block_primitives.line_kernels import Combine, Digit, LineKernels
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.ordering import counting, runs, sorting, topk
from mgdense.backends.cuda.ordering.runs import Tile
from mgdense.expr.dtypes import DType
from mgdense.expr.formula import Fused
from mgdense.expr.keys import ORDER_KEY, key_type

_MOST_HELD_WINDOWS = 8


class CudaLines(LineKernels):
    scratch = 1 << 24
    streams = True

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def tile(self, values: Fused, inputs: Sequence[Block]) -> Tile:
        return Tile(values, inputs)

    def count_bins(self, tile: Tile, edges: Block | None, counts: Block) -> None:
        binner = "OwnValue" if edges is None else "BetweenEdges"
        counting.count(self._gpu, *tile, None, binner, edges, counts[None])

    def count_digits(
        self, tile: Tile, axis: int | None, lows: Block, digit: Digit, counts: Block
    ) -> None:
        held = lows.shape[1] * (lows.shape[1] <= _MOST_HELD_WINDOWS)
        binner = f"InWindows<{held}, {digit.nan is not None:d}>"
        lows, counts = lows if held else cupy.sort(lows, axis=1), counts.reshape(len(lows), -1)
        counting.count(self._gpu, *tile, axis, binner, lows, counts, digit.shift, digit.nan or 0)

    def choose_digits(
        self, digit: Digit, counts: Block, lows: Block, ranks: Block
    ) -> tuple[Block, Block]:
        return counting.choose(self._gpu, digit, counts, lows, ranks)

    def best_gain(self, length: int, k: int, dtype: DType) -> int:
        return length if topk.fits_in_shared_memory(length, dtype) else math.isqrt(length // k)

    def sort(self, tile: Tile, axis: int) -> Block:
        return sorting.sort(self._gpu, tile, axis)

    def argsort(self, keys: Tile, axis: int) -> Block:
        return sorting.argsort(self._gpu, keys, axis)

    def best(self, tile: Tile, axis: int, k: int, largest: bool) -> Block:
        keys = tile.values.then(ORDER_KEY, key_type(tile.values.dtype))
        keys = keys.then("invert", keys.dtype) if largest else keys
        return topk.least(self._gpu, tile._replace(values=keys), axis, k)

    def take(self, tile: Tile, axis: int, positions: Block) -> Block:
        return topk.take(self._gpu, tile, axis, positions)

    def scan(self, tile: Tile, axis: int, combine: Combine, carry: Block, out: Block) -> Block:
        return runs.scan(self._gpu, tile, axis, combine, carry, out)

    def fold_rows(
        self,
        tile: Tile,
        combine: Combine,
        picks: Block,
        starts: Block,
        centres: Block | None = None,
    ) -> Block:
        return runs.fold_rows(self._gpu, tile, combine, picks, starts, centres)
