"""Block primitives' work on one tile, in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgdense.backends.block_primitives.line_kernels import DIGITS, Combine, Digit, Tile
from mgdense.backends.cpu.tiles import Tiled
from mgdense.expr.dtypes import INT64, TYPES, HostArray
from mgdense.expr.formula import Fused
from mgdense.expr.keys import order_key


class CpuTile(Tile):
    scratch = 1 << 18
    streams = False

    def __init__(self, backend: Any, values: Fused, inputs: Sequence[HostArray]) -> None:
        self.array = Tiled(values, "C").new(inputs)

    def count_bins(self, edges: HostArray | None, counts: HostArray) -> None:
        tile = self.array
        if edges is None:
            np.add.at(counts, tile[(tile >= 0) & (tile < len(counts))], 1)
        else:
            ascending = np.sort(tile[tile == tile])  # faster than a search for each value
            counts += np.diff(np.searchsorted(ascending, edges), prepend=0, append=len(ascending))

    def count_digits(
        self, axis: int | None, lows: HostArray, digit: Digit, counts: HostArray
    ) -> None:
        keys = self.array.reshape(1, -1) if axis is None else self.array if axis else self.array.T
        tops, lows = keys >> digit.shift, np.sort(lows, axis=1)
        near = (tops >= lows[:, :1]) & (tops <= lows[:, -1:] + (DIGITS - 1))
        if digit.nan is not None:
            near &= keys != digit.nan
        lines, tops = np.nonzero(near)[0], tops[near]
        places = _first_at_least(lows + (DIGITS - 1), tops, lines)
        starts = lows[lines, places]
        cells = (lines * lows.shape[1] + places) * DIGITS + (tops - starts)
        np.add.at(counts.reshape(-1), cells[tops >= starts], counts.dtype.type(1))

    @staticmethod
    def choose_digits(
        backend: Any, digit: Digit, counts: HostArray, lows: HostArray, ranks: HostArray
    ) -> tuple[HostArray, HostArray]:
        lines = np.arange(len(lows))[:, None]
        windows = lines * lows.shape[1] + _first_at_least(np.sort(lows, axis=1), lows, lines)
        # One running sum through all the windows lets one search serve every rank.
        reached = np.zeros(counts.size + 1, INT64)
        np.cumsum(counts.ravel(), dtype=INT64, out=reached[1:])
        first, end = windows * DIGITS, (windows + 1) * DIGITS
        total, wanted = reached[end] - reached[first], reached[first] + ranks
        cells = np.clip(np.searchsorted(reached, wanted, "right") - 1, first, end - 1)
        left = np.where((ranks < 0) | (ranks >= total), -1, wanted - reached[cells])
        if (has_nan := total < digit.length).any():
            cells = np.where(has_nan, end - 1, cells)
            left = np.where(has_nan, digit.length - 1 - (reached[end - 1] - reached[first]), left)
        return (lows + (cells - first)) << digit.gap, left

    def sort(self, axis: int) -> HostArray:
        # Only the order of the two zeros could show that the much faster sort is not stable.
        has_negative_zero = np.signbit(self.array[self.array == 0]).any()
        self.array.sort(axis, kind="stable" if has_negative_zero else None)
        return self.array

    def argsort(self, axis: int) -> HostArray:
        return np.argsort(self.array, axis, kind="stable")

    def best(self, axis: int, k: int, largest: bool) -> HostArray:
        keys = np.ascontiguousarray(order_key(self.array) if axis else order_key(self.array).T)
        keys = ~keys if largest else keys
        last = np.partition(keys, k - 1)[:, k - 1, None]
        chosen, tied = keys < last, keys == last
        chosen |= tied & (np.cumsum(tied, axis=1) <= k - chosen.sum(axis=1, keepdims=True))
        places = np.nonzero(chosen)[1].reshape(-1, k)
        order = np.argsort(np.take_along_axis(keys, places, 1), kind="stable")
        places = np.take_along_axis(places, order, 1)
        return places if axis else places.T

    def take(self, axis: int, positions: HostArray) -> HostArray:
        return np.take_along_axis(self.array, positions, axis)

    def scan(self, axis: int, combine: Combine, carry: HostArray, out: HostArray) -> HostArray:
        function: np.ufunc = getattr(np, combine)
        steps = np.moveaxis(self.array, axis, 0).astype(carry.dtype)
        function(carry, steps[0], out=steps[0])
        np.moveaxis(out, axis, 0)[...] = function.accumulate(steps, out=steps)
        return np.array(steps[-1])

    def fold_rows(
        self, combine: Combine, picks: HostArray, starts: HostArray, centres: HostArray | None
    ) -> Any:
        rows = self.array[picks].astype(TYPES[self.array.dtype].accumulator, copy=False)
        if centres is not None:
            rows = np.square(rows - np.repeat(centres, np.diff(starts, append=len(rows)), axis=0))
        return getattr(np, combine).reduceat(rows, starts)


def _first_at_least(ascending: HostArray, values: HostArray, rows: HostArray) -> HostArray:
    """For each value, the first position in its row that is not below it, or else the last."""
    found, length = np.zeros(values.shape, INT64), ascending.shape[1]
    while length > 1:
        half = length // 2
        found += half * (ascending[rows, found + (half - 1)] < values)
        length -= half
    return found
