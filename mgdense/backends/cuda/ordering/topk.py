"""Launches top-k. One pass rules out most of a line, whatever the order of its values."""

from __future__ import annotations

import math

import cupy

from mgdense.backends.base import Block
from mgdense.backends.cuda.binding import Space
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.jit.codegen import THREADS, ceil_div
from mgdense.backends.cuda.ordering import runs, sorting
from mgdense.backends.cuda.ordering.ordering_codegen import constants
from mgdense.backends.cuda.ordering.runs import Tile
from mgdense.expr.dtypes import INT64, DType
from mgdense.layout import as_index, power_at_least, power_at_most, resized, whole

_HELD_BYTES = 4096  # of a warp's keys, in shared memory
_LEAST_RUN, _MOST_ROUNDS = 4, 128


def take(gpu: Gpu, tile: Tile, axis: int, positions: Block) -> Block:
    positions = cupy.ascontiguousarray(positions)
    out, bound = gpu.empty(positions.shape, tile.values.dtype), tile.bound()
    kernel, grid = bound.kernel("take_along", constants(axis)), ceil_div(out.size, THREADS)
    listed = Space(positions.shape, "C", packs=False).fields
    gpu.launch(kernel, grid, **bound.fields, listed=listed, positions=positions, out=out)
    return out


def fits_in_shared_memory(length: int, keys: DType) -> bool:
    """Whether a line is so short that selection takes no scratch."""
    return length * keys.itemsize <= _HELD_BYTES


def least(gpu: Gpu, keys: Tile, axis: int, k: int) -> Block:
    """The positions of each line's `k` least keys, the lower first among equals."""
    length = keys.shape[axis]
    # A tournament's rounds are serial, so a single line with a large k is sorted.
    if fits_in_shared_memory(length, keys.values.dtype) and (
        k <= _MOST_ROUNDS or keys.shape[1 - axis] > 1
    ):
        return _by_tournament(gpu, keys, axis, k)
    run = power_at_most(math.isqrt(length // k))
    if run >= _LEAST_RUN and (keys.shape[1 - axis] > 1 or length > gpu.tuning.sorted_topk_length):
        places = _candidates(gpu, keys, axis, k, run)
        order = least(gpu, Tile.of(take(gpu, keys, axis, places)), axis, k)
        return take(gpu, Tile.of(places), axis, order)
    order = sorting.argsort(gpu, keys, axis)
    return order[as_index(whole(resized(keys.shape, axis, k)))]


def _candidates(gpu: Gpu, keys: Tile, axis: int, k: int, run: int) -> Block:
    """The k least lie in the k runs with the least minima, or after the last whole run."""
    length, lines = keys.shape[axis], keys.shape[1 - axis]
    tail = length - length % run
    whole_runs = keys._replace(values=keys.values.part(whole(resized(keys.shape, axis, tail))))
    minima = runs.fold(gpu, whole_runs, axis, "minimum", keys.values.dtype, run)
    chosen = least(gpu, Tile.of(minima), axis, k)
    chosen = take(gpu, Tile.of(chosen), axis, least(gpu, Tile.of(chosen), axis, k))
    starts = (chosen if axis else chosen.T) * run
    places = gpu.empty((lines, k * run + length - tail), INT64)
    places[:, : k * run] = (starts[:, :, None] + cupy.arange(run)).reshape(lines, -1)
    places[:, k * run :] = cupy.arange(tail, length)
    return places if axis else cupy.ascontiguousarray(places.T)


def _by_tournament(gpu: Gpu, keys: Tile, axis: int, k: int) -> Block:
    length, lines, bound = keys.shape[axis], keys.shape[1 - axis], keys.bound()
    lanes = power_at_least(math.isqrt(length - 1) + 1)
    out = gpu.empty(resized(keys.shape, axis, k), INT64)
    fixed = constants(axis, LANES=lanes, GROUPS=power_at_least(ceil_div(length, lanes)))
    grid = ceil_div(lines * lanes, THREADS)
    gpu.launch(bound.kernel("least_keys", fixed), grid, **bound.fields, k=k, out=out)
    return out
