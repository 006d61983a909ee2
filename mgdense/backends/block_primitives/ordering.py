"""Runs a routine on a block tile by tile, through either back end's `FiberKernels`."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mgdense.backends.block_primitives import searches
from mgdense.backends.block_primitives.ordering_kernels import Tile
from mgdense.backends.block_primitives.tiles import BlockTiles
from mgdense.errors import InvalidDataError
from mgdense.expr import block_primitives, distances, work
from mgdense.expr.block_primitives import DIGITS, FIRST_LOW, Digit, identity
from mgdense.expr.dtypes import INT64, DType
from mgdense.expr.formula import Fused
from mgdense.layout import Region, as_index, as_slice, replaced, whole
from mgdense.reducers import find

_ANY = sys.maxsize


def run_routine(backend: Any, spec: work.RunRoutine, inputs: Sequence[Any]) -> Any:
    inputs = backend.resident(inputs)
    with backend.library() as xp:
        block = BlockTiles(backend, xp, spec, inputs)
        tables = [block.evaluated(table, inputs) for table in spec.tables]
        return _RUNNERS[type(spec.routine)](block, spec.routine, *tables)


def _fibers_of(table: Any, region: Region, axis: int) -> Any:
    return table[as_index(replaced(region, axis, range(table.shape[axis])))]


def _count_bins(block: BlockTiles, routine: block_primitives.CountBins, edges: Any = None) -> Any:
    counts = block.xp.zeros(block.spec.shape, INT64)
    for region in block.tiles(1, gain=_ANY):
        block.kernels.count_bins(block.tile(region), edges, counts[0])
    return counts


def _digit_counts(
    block: BlockTiles, axis: int | None, digit: Digit, lows: Any, dtype: DType
) -> Any:
    counts = block.xp.zeros((*lows.shape, DIGITS), dtype)
    # Every pass takes the same tiles, since a product's last bits depend on them.
    for region in block.tiles(1 if axis is None else axis, DIGITS, _ANY):
        own = slice(1) if axis is None else as_slice(region[1 - axis])
        block.kernels.count_digits(block.tile(region), axis, lows[own], digit, counts[own])
    return counts


def _check_reached(ranks: Any) -> None:
    if ranks.min() < 0:
        raise InvalidDataError(
            "the values changed between the passes of a quantile, as those of a function with "
            "random results do; persist() the array first"
        )


def _count_digits(block: BlockTiles, routine: block_primitives.CountDigits, lows: Any) -> Any:
    counts = _digit_counts(block, routine.axis, routine.digit, lows, routine.counter)
    return counts.view(INT64).reshape(block.spec.shape)


def _choose_digit(
    block: BlockTiles, routine: block_primitives.ChooseDigit, lows: Any, ranks: Any
) -> Any:
    counts = block.xp.ascontiguousarray(block.stored(whole(block.shape))).view(routine.counter)
    lows, ranks = block.kernels.choose_digits(routine.digit, counts, lows, ranks)
    _check_reached(ranks)
    return lows, ranks


def _at_ranks(block: BlockTiles, routine: block_primitives.AtRanks, ranks: Any) -> Any:
    lows = block.xp.full((len(ranks), 1), FIRST_LOW, INT64)
    for digit in routine.digits:
        counts = _digit_counts(block, routine.axis, digit, lows, INT64)
        lows, ranks = block.kernels.choose_digits(digit, counts, lows, ranks)
    _check_reached(ranks)
    return lows


def _sort(block: BlockTiles, routine: block_primitives.Sort, ranks: Any = None) -> Any:
    xp, axis = block.xp, routine.axis

    def ordered(region: Region) -> Any:
        values = block.kernels.sort(block.tile(region), axis)
        if ranks is None:
            return values
        own = _fibers_of(ranks, region, axis)
        if routine.spreads_nan:
            last = values[:, -1:] if axis else values[-1:]
            own = xp.where(xp.isnan(last), values.shape[axis] - 1, own)
        return xp.take_along_axis(values, own, axis)

    return block.by_fibers(axis, ordered)


def _argsort(block: BlockTiles, routine: block_primitives.Argsort) -> Any:
    def order(region: Region) -> Any:
        return block.kernels.argsort(block.tile(region), routine.axis)

    return block.by_fibers(routine.axis, order)


def _take_along(block: BlockTiles, routine: block_primitives.TakeAlong, positions: Any) -> Any:
    def taken(region: Region) -> Any:
        own = _fibers_of(positions, region, routine.axis)
        if routine.from_start:
            own = own - block.spec.region[routine.axis].start
        return block.kernels.take(block.tile(region), routine.axis, own)

    return block.by_fibers(routine.axis, taken, _ANY)


def _top(block: BlockTiles, routine: block_primitives.Top) -> Any:
    xp, kernels, axis, largest = block.xp, block.kernels, routine.axis, routine.largest
    k, results = block.spec.shape[axis], [None, None]

    def best(tile: Tile, length: int) -> tuple[Any, Any]:
        order = kernels.best(tile, axis, min(k, length), largest)
        return kernels.take(tile, axis, order), order

    gain = kernels.best_gain(block.shape[axis], k, block.spec.values.dtype)
    for strip in block.strips(axis, 4 * k, gain):
        so_far: Sequence[Any] = ()
        for region in strip:
            values, positions = best(block.tile(region), len(region[axis]))
            if start := block.spec.region[axis].start + region[axis].start:
                positions = positions + start
            if so_far:  # the earlier come first, and so win ties
                pairs = zip(so_far, (values, positions), strict=True)
                values, positions = (xp.concatenate(pair, axis) for pair in pairs)
                both = kernels.tile(Fused.reading(0, values.shape, values.dtype), [values])
                values, order = best(both, values.shape[axis])
                positions = xp.take_along_axis(positions, order, axis)
            so_far = values, positions
        target = replaced(region, axis, range(k))
        results = [block.put(results[n], target, so_far[n], n) for n in range(2)]
    return tuple(results)


def _counted(xp: Any, ascending: Any, keys: Any, side: block_primitives.Side) -> Any:
    if side != "equal":
        return xp.searchsorted(ascending, keys, side)
    return xp.searchsorted(ascending, keys, "right") - xp.searchsorted(ascending, keys, "left")


def _search(block: BlockTiles, routine: block_primitives.Search, ascending: Any) -> Any:
    out = None
    for region in block.tiles(1):
        out = block.put(
            out, region, _counted(block.xp, ascending, block.stored(region), routine.side)
        )
    return out


def _locate(block: BlockTiles, routine: block_primitives.Locate, keys: Any) -> Any:
    counts = block.xp.zeros(block.spec.shape, INT64)
    for region in block.tiles(1, keys.size):
        counts += _counted(block.xp, block.stored(region).ravel(), keys, routine.side)
    return counts


def _total(block: BlockTiles, routine: block_primitives.Total) -> Any:
    spec, (dtype,) = block.spec, block.spec.dtypes
    if not all(block.shape):
        return block.xp.full(spec.shape, identity(routine.combine, dtype))
    total = find("sum" if routine.combine == "add" else "prod", spec.values.dtype, dtype)
    finish = (work.Result(0, total, 0.0, (math.prod(spec.shape),)),)
    reduce = work.ReduceBlock(spec.values, (total.reducer,), routine.axis, "C", finish)
    return block.backend.run(reduce, block.inputs).reshape(spec.shape)


def _scan(block: BlockTiles, routine: block_primitives.Scan, starts: Any) -> Any:
    axis, out = routine.axis, block.xp.empty(block.shape, block.spec.dtypes[0])
    for strip in block.strips(axis, gain=_ANY):
        carry = None
        for region in strip:
            if carry is None:
                carry = starts.ravel()[as_slice(region[1 - axis])]
            target = out[as_index(region)]
            carry = block.kernels.scan(block.tile(region), axis, routine.combine, carry, target)
    return out


def _fold_groups(
    block: BlockTiles,
    routine: block_primitives.FoldGroups,
    labels: Any,
    first: Any,
    centres: Any = None,
) -> Any:
    xp, combine, (dtype,) = block.xp, routine.combine, block.spec.dtypes
    totals = xp.full(block.spec.shape, identity(combine, dtype)).reshape(-1, block.shape[1])
    # Sorting the labels takes scratch for each row, and a tile may meet every group.
    gain = block.shape[1] if totals.size <= block.kernels.scratch else 1
    for region in block.tiles(0, gain=gain):
        rows, cols = map(as_slice, region)
        # Clipped, so that even labels that are lost and come back different touch nothing else.
        own = xp.clip(labels[rows] - first, 0, len(totals) - 1)
        own = own.astype(np.min_scalar_type(len(totals)))  # a radix sort's time goes by the bytes
        picks = xp.argsort(own, kind="stable")
        own, is_first = own[picks], xp.ones(len(own), bool)
        is_first[1:] = own[1:] != own[:-1]
        met = own[starts := block.flagged(is_first)].astype(INT64), cols
        around = None if centres is None else centres[met]
        folded = block.kernels.fold_rows(block.tile(region), combine, picks, starts, around)
        totals[met] = getattr(xp, combine)(totals[met], folded)
    return totals.reshape(block.spec.shape)


_RUNNERS: dict[type[block_primitives.Routine], Callable[..., Any]] = {
    block_primitives.CountBins: _count_bins,
    block_primitives.CountDigits: _count_digits,
    block_primitives.ChooseDigit: _choose_digit,
    block_primitives.AtRanks: _at_ranks,
    block_primitives.Sort: _sort,
    block_primitives.Argsort: _argsort,
    block_primitives.TakeAlong: _take_along,
    block_primitives.Top: _top,
    block_primitives.Search: _search,
    block_primitives.Locate: _locate,
    block_primitives.Total: _total,
    block_primitives.Scan: _scan,
    block_primitives.FoldGroups: _fold_groups,
    distances.Nearest: searches.nearest,
    distances.CountWithin: searches.count_within,
    distances.ListWithin: searches.list_within,
}
