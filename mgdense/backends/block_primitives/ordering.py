"""The block primitives that order, count or scan, through either back end's `Tile`."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from mgdense.backends.block_primitives.line_kernels import (
    DIGITS,
    FIRST_LOW,
    Combine,
    Digit,
    Tile,
    identity,
)
from mgdense.backends.block_primitives.tiles import BlockTiles
from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import INT64, DType
from mgdense.expr.formula import Fused
from mgdense.expr.work import BlockPrimitive, ReduceBlock, Result, RunPrimitive
from mgdense.layout import Region, as_index, as_slice, replaced, whole
from mgdense.reducers import find

_ANY = sys.maxsize

Side = Literal["left", "right", "equal"]
"""Which sorted keys are counted for a key: the smaller, those not larger, or the equal ones."""


class CountBins(BlockPrimitive):
    """How often each integer from 0 occurs.

    With a table of edges, how many values have 0, 1, ... edges at or below them. NaN is left out.
    """

    def run(self, block: BlockTiles, edges: Any = None) -> Any:
        counts = block.xp.zeros(block.work.shape, INT64)
        for region in block.tiles(1, gain=_ANY):
            block.tile(region).count_bins(edges, counts[0])
        return counts


class CountDigits(BlockPrimitive):
    """For each line and each `low` in its row of the table, the counts of `(key >> shift) - low`.

    Only differences from 0 to `DIGITS` are counted. The counts for one low are a *window*, and the
    windows are in the order of their lows. With no axis, the whole block is one line.
    """

    axis: int | None
    digit: Digit
    counter: DType
    """Two int32 counts share each int64 of the result, which halves what is merged."""

    def run(self, block: BlockTiles, lows: Any) -> Any:
        return self.counts(block, lows).view(INT64).reshape(block.work.shape)

    def counts(self, block: BlockTiles, lows: Any) -> Any:
        axis, counts = self.axis, block.xp.zeros((*lows.shape, DIGITS), self.counter)
        # Every pass takes the same tiles, since a product's last bits depend on them.
        for region in block.tiles(1 if axis is None else axis, DIGITS, _ANY):
            own = slice(1) if axis is None else as_slice(region[1 - axis])
            block.tile(region).count_digits(axis, lows[own], self.digit, counts[own])
        return counts


class ChooseDigit(BlockPrimitive):
    """Finds the digit at each rank, from the counts of `CountDigits` and tables of lows and ranks.

    It gives the next pass's lows, or after the last pass the keys, and the ranks within those.
    """

    digit: Digit
    counter: DType

    def run(self, block: BlockTiles, lows: Any, ranks: Any) -> Any:
        counts = block.xp.ascontiguousarray(block.stored(whole(block.shape))).view(self.counter)
        lows, ranks = block.tile_type.choose_digits(block.backend, self.digit, counts, lows, ranks)
        _check_reached(ranks)
        return lows, ranks


class AtRanks(BlockPrimitive):
    """The keys at the table's ranks, by counting and choosing every digit. Lines must be whole."""

    axis: int | None
    digits: tuple[Digit, ...]

    def run(self, block: BlockTiles, ranks: Any) -> Any:
        lows = block.xp.full((len(ranks), 1), FIRST_LOW, INT64)
        for digit in self.digits:
            counts = CountDigits(self.axis, digit, INT64).counts(block, lows)
            lows, ranks = block.tile_type.choose_digits(block.backend, digit, counts, lows, ranks)
        _check_reached(ranks)
        return lows


def _check_reached(ranks: Any) -> None:
    if ranks.min() < 0:
        raise InvalidDataError(
            "the values changed between the passes of a quantile, as those of a function with "
            "random results do; persist() the array first"
        )


class Sort(BlockPrimitive):
    """Each line in order, or with a table of ranks only the values at those ranks."""

    axis: int
    spreads_nan: bool = False
    """Whether a line with a NaN has it at every rank."""

    def temporary_bytes(self, work: RunPrimitive) -> int:
        length = work.values.shape[self.axis]
        is_the_result = math.prod(work.shape) == length
        return 0 if is_the_result else length * work.values.dtype.itemsize

    def run(self, block: BlockTiles, ranks: Any = None) -> Any:
        xp, axis = block.xp, self.axis

        def ordered(region: Region) -> Any:
            values = block.tile(region).sort(axis)
            if ranks is None:
                return values
            own = _lines_of(ranks, region, axis)
            if self.spreads_nan:
                last = values[:, -1:] if axis else values[-1:]
                own = xp.where(xp.isnan(last), values.shape[axis] - 1, own)
            return xp.take_along_axis(values, own, axis)

        return block.by_lines(axis, ordered)


class Argsort(BlockPrimitive):
    axis: int

    def temporary_bytes(self, work: RunPrimitive) -> int:
        return work.values.shape[self.axis] * work.values.dtype.itemsize

    def run(self, block: BlockTiles) -> Any:
        return block.by_lines(self.axis, lambda x: block.tile(x).argsort(self.axis))


class TakeAlong(BlockPrimitive):
    """The elements at the table's positions in each line."""

    axis: int
    from_start: bool = False
    """Whether positions count from the start of the whole array, and not of the block."""

    def run(self, block: BlockTiles, positions: Any) -> Any:
        def taken(region: Region) -> Any:
            own = _lines_of(positions, region, self.axis)
            if self.from_start:
                own = own - block.work.region[self.axis].start
            return block.tile(region).take(self.axis, own)

        return block.by_lines(self.axis, taken, _ANY)


def _lines_of(table: Any, region: Region, axis: int) -> Any:
    return table[as_index(replaced(region, axis, range(table.shape[axis])))]


class Topk(BlockPrimitive):
    """The largest or smallest values of each line, and their positions in the whole array."""

    axis: int
    largest: bool

    def run(self, block: BlockTiles) -> Any:
        xp, axis = block.xp, self.axis
        k, results = block.work.shape[axis], [None, None]

        def best(tile: Tile, length: int) -> tuple[Any, Any]:
            order = tile.best(axis, min(k, length), self.largest)
            return tile.take(axis, order), order

        gain = block.tile_type.best_gain(block.shape[axis], k, block.work.values.dtype)
        for strip in block.strips(axis, 4 * k, gain):
            so_far: Sequence[Any] = ()
            for region in strip:
                values, positions = best(block.tile(region), len(region[axis]))
                if start := block.work.region[axis].start + region[axis].start:
                    positions = positions + start
                if so_far:  # the earlier come first, and so win ties
                    pairs = zip(so_far, (values, positions), strict=True)
                    values, positions = (xp.concatenate(pair, axis) for pair in pairs)
                    both = Fused.reading(0, values.shape, values.dtype), [values]
                    values, order = best(block.tile_type(block.backend, *both), values.shape[axis])
                    positions = xp.take_along_axis(positions, order, axis)
                so_far = values, positions
            target = replaced(region, axis, range(k))
            results = [block.put(results[n], target, so_far[n], n) for n in range(2)]
        return tuple(results)


class Search(BlockPrimitive):
    """For each key of the block, a count of the table's sorted keys."""

    side: Side

    def run(self, block: BlockTiles, ascending: Any) -> Any:
        out, xp = None, block.xp
        for region in block.tiles(1):
            out = block.put(out, region, _count(xp, ascending, block.stored(region), self.side))
        return out


class Locate(BlockPrimitive):
    """For each key of the table, a count of the block's sorted keys."""

    side: Side

    def run(self, block: BlockTiles, keys: Any) -> Any:
        counts = block.xp.zeros(block.work.shape, INT64)
        for region in block.tiles(1, keys.size):
            counts += _count(block.xp, block.stored(region).ravel(), keys, self.side)
        return counts


def _count(xp: Any, ascending: Any, keys: Any, side: Side) -> Any:
    if side != "equal":
        return xp.searchsorted(ascending, keys, side)
    return xp.searchsorted(ascending, keys, "right") - xp.searchsorted(ascending, keys, "left")


class Total(BlockPrimitive):
    """Each line's sum or product."""

    axis: int
    combine: Combine

    def run(self, block: BlockTiles) -> Any:
        work, (dtype,) = block.work, block.work.dtypes
        if not all(block.shape):
            return block.xp.full(work.shape, identity(self.combine, dtype))
        total = find("sum" if self.combine == "add" else "prod", work.values.dtype, dtype)
        finish = (Result(0, total, 0.0, (math.prod(work.shape),)),)
        reduce = ReduceBlock(work.values, (total.reducer,), self.axis, "C", finish)
        return block.backend.run(reduce, block.inputs).reshape(work.shape)


class Scan(BlockPrimitive):
    """Running sums or products, each of which starts from its line's entry in the table."""

    axis: int
    combine: Combine

    def run(self, block: BlockTiles, starts: Any) -> Any:
        axis, out = self.axis, block.xp.empty(block.shape, block.work.dtypes[0])
        for strip in block.strips(axis, gain=_ANY):
            carry = None
            for region in strip:
                if carry is None:
                    carry = starts.ravel()[as_slice(region[1 - axis])]
                target = out[as_index(region)]
                carry = block.tile(region).scan(axis, self.combine, carry, target)
        return out


class FoldGroups(BlockPrimitive):
    """Combines the rows by their labels, given tables of the labels and of the block's first group.

    Given a third table with a centre for each group, it combines the squared distances from those.
    """

    combine: Combine

    def run(self, block: BlockTiles, labels: Any, first: Any, centres: Any = None) -> Any:
        xp, combine, (dtype,) = block.xp, self.combine, block.work.dtypes
        totals = xp.full(block.work.shape, identity(combine, dtype)).reshape(-1, block.shape[1])
        # Sorting the labels takes scratch for each row, and a tile may meet every group.
        gain = block.shape[1] if totals.size <= block.tile_type.scratch else 1
        for region in block.tiles(0, gain=gain):
            rows, cols = map(as_slice, region)
            # Clipped, so that labels that were lost and came back different stay within `totals`.
            own = xp.clip(labels[rows] - first, 0, len(totals) - 1)
            own = own.astype(np.min_scalar_type(len(totals)))  # for a faster radix sort
            picks = xp.argsort(own, kind="stable")
            own, is_first = own[picks], xp.ones(len(own), bool)
            is_first[1:] = own[1:] != own[:-1]
            met = own[starts := block.flagged(is_first)].astype(INT64), cols
            around = None if centres is None else centres[met]
            folded = block.tile(region).fold_rows(combine, picks, starts, around)
            totals[met] = getattr(xp, combine)(totals[met], folded)
        return totals.reshape(block.work.shape)
