"""Sorts and top-k. The sorts are CuPy's: stable, by radix for a vector, and else by slower merges.

For top-k, one pass rules out most of a line, whatever the order of its values.
"""

from __future__ import annotations

import math

import cupy

from mgdense.backends.base import Block
from mgdense.backends.cuda.binding import Space
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.elementwise import maps
from mgdense.backends.cuda.jit.codegen import THREADS, ceil_div
from mgdense.backends.cuda.ordering import runs
from mgdense.backends.cuda.ordering.ordering_codegen import constants
from mgdense.backends.cuda.ordering.runs import LazyTile
from mgdense.expr.dtypes import INT64, TYPES, DType
from mgdense.expr.keys import ORDER_KEY, POSITIVE_NAN, key_type
from mgdense.layout import as_index, power_at_least, power_at_most, resized, whole

_HELD_BYTES = 4096  # of a warp's keys, in shared memory
_LEAST_RUN, _MOST_ROUNDS = 4, 128


def sort(tile: LazyTile, axis: int) -> Block:
    values = tile.values if axis else tile.values.T
    if TYPES[values.dtype].is_real:  # radix goes by the bits, and would put a negative NaN first
        values = values.then(POSITIVE_NAN, values.dtype)
    rows = maps.evaluated(tile.gpu, values, tile.inputs, "C")
    for lines in rows if _are_sorted_alone(tile.gpu, rows) else [rows]:
        lines.sort()
    return rows if axis else rows.T


def argsort(keys: LazyTile, axis: int) -> Block:
    rows = maps.contiguous(keys.gpu, keys.values if axis else keys.values.T, keys.inputs, "C")
    if len(rows) == 1:
        order = rows[0].argsort()[None]
    elif _are_sorted_alone(keys.gpu, rows):
        order = keys.gpu.empty(rows.shape, INT64)
        for number, line in enumerate(rows):
            order[number] = line.argsort()
    else:
        order = rows.argsort()
    return order if axis else order.T


def _are_sorted_alone(gpu: Gpu, rows: Block) -> bool:
    return len(rows) == 1 or rows.shape[1] >= gpu.tuning.radix_length


def take(tile: LazyTile, axis: int, positions: Block) -> Block:
    positions = cupy.ascontiguousarray(positions)
    out = tile.gpu.empty(positions.shape, tile.values.dtype)
    listed, grid = Space(positions.shape, "C", packs=False).fields, ceil_div(out.size, THREADS)
    tile.launch("take_along", grid, constants(axis), listed=listed, positions=positions, out=out)
    return out


def best_gain(length: int, k: int, dtype: DType) -> int:
    return length if length * dtype.itemsize <= _HELD_BYTES else math.isqrt(length // k)


def best(tile: LazyTile, axis: int, k: int, largest: bool) -> Block:
    keys = tile.values.then(ORDER_KEY, key_type(tile.values.dtype))
    return _least(tile.with_values(keys.then("invert", keys.dtype) if largest else keys), axis, k)


def _least(keys: LazyTile, axis: int, k: int) -> Block:
    """The positions of each line's `k` least keys, the lower first among equals."""
    length, lines = keys.shape[axis], keys.shape[1 - axis]
    # A tournament's rounds are serial, so a single line with a large k is sorted.
    if length * keys.values.dtype.itemsize <= _HELD_BYTES and (k <= _MOST_ROUNDS or lines > 1):
        return _by_tournament(keys, axis, k)
    run = power_at_most(math.isqrt(length // k))
    if run >= _LEAST_RUN and (lines > 1 or length > keys.gpu.tuning.sorted_topk_length):
        places = _candidates(keys, axis, k, run)
        order = _least(keys.of(take(keys, axis, places)), axis, k)
        return take(keys.of(places), axis, order)
    order = argsort(keys, axis)
    return order[as_index(whole(resized(keys.shape, axis, k)))]


def _candidates(keys: LazyTile, axis: int, k: int, run: int) -> Block:
    """The k least lie in the k runs with the least minima, or after the last whole run."""
    length, lines = keys.shape[axis], keys.shape[1 - axis]
    tail = length - length % run
    whole_runs = keys.with_values(keys.values.part(whole(resized(keys.shape, axis, tail))))
    minima = runs.fold(whole_runs, axis, "minimum", keys.values.dtype, run)
    chosen = _least(keys.of(minima), axis, k)
    chosen = take(keys.of(chosen), axis, _least(keys.of(chosen), axis, k))
    starts = (chosen if axis else chosen.T) * run
    places = keys.gpu.empty((lines, k * run + length - tail), INT64)
    places[:, : k * run] = (starts[:, :, None] + cupy.arange(run)).reshape(lines, -1)
    places[:, k * run :] = cupy.arange(tail, length)
    return places if axis else cupy.ascontiguousarray(places.T)


def _by_tournament(keys: LazyTile, axis: int, k: int) -> Block:
    length, lines = keys.shape[axis], keys.shape[1 - axis]
    lanes = power_at_least(math.isqrt(length - 1) + 1)
    out = keys.gpu.empty(resized(keys.shape, axis, k), INT64)
    fixed = constants(axis, LANES=lanes, GROUPS=power_at_least(ceil_div(length, lanes)))
    keys.launch("least_keys", ceil_div(lines * lanes, THREADS), fixed, k=k, out=out)
    return out
