"""Launches folds and scans over runs of each line. Their order follows from the shape alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cupy

from mgdense.backends.base import Block
from mgdense.backends.block_primitives.line_kernels import Combine, identity
from mgdense.backends.cuda.binding import Bound, Space
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.jit.codegen import THREADS, ceil_div
from mgdense.backends.cuda.jit.parameters import Fields, Pointer
from mgdense.backends.cuda.ordering.ordering_codegen import combining, constants
from mgdense.expr.dtypes import INT64, TYPES, DType
from mgdense.expr.formula import Fused
from mgdense.layout import Shape, power_at_least, resized, whole

_STEPS = 256  # the most values that one thread combines
_FEW_COLUMNS = 8  # below it, a thread for each column would use a part of each sector
_ENOUGH_THREADS = 1 << 18
_LONG_TILE = 16 * THREADS

_Scan = tuple[int, str, Fields]
"""A scan kernel's grid, its constants, and the fields that the other one lacks."""


class LazyTile:
    """A tile as a formula, which each kernel evaluates as it reads."""

    def __init__(self, gpu: Gpu, values: Fused, inputs: Sequence[Block]) -> None:
        self.gpu, self.values, self.inputs, self.shape = gpu, values, inputs, values.shape

    def with_values(self, values: Fused) -> LazyTile:
        return LazyTile(self.gpu, values, self.inputs)

    def of(self, array: Block) -> LazyTile:
        """An array on the same GPU, as a tile."""
        return LazyTile(self.gpu, Fused.reading(0, array.shape, array.dtype), [array])

    def launch(self, template: str, grid: int, *definitions: str, **fields: Any) -> None:
        """Starts a kernel whose parameters are the space, the formula and then `fields`."""
        bound = Bound(self.values, self.inputs, Space(self.shape, "C", packs=False))
        self.gpu.launch(bound.kernel(template, *definitions), grid, **bound.fields, **fields)


def _lanes(shape: Shape, axis: int, run: int) -> int:
    """How many threads share a run, so that neighbours read neighbouring values."""
    return (
        1 if axis == 0 and shape[1] >= _FEW_COLUMNS else min(32, power_at_least(ceil_div(run, 8)))
    )


def fold(
    tile: LazyTile,
    axis: int,
    combine: Combine,
    dtype: DType,
    runs: int | Block,
    picks: Block | None = None,
    centres: Block | None = None,
) -> Block:
    """One value for each run. `runs` is their size, or where each starts."""
    length, starts = tile.shape[axis], None if isinstance(runs, int) else runs
    count = ceil_div(length, runs) if starts is None else len(starts)
    size = runs if starts is None else ceil_div(length, count)
    out = tile.gpu.empty(resized(tile.shape, axis, count), dtype)
    lanes = _lanes(tile.shape, axis, size)
    fixed = constants(axis, LANES=lanes, PICKED=picks is not None, CENTRED=centres is not None)
    tile.launch(
        "fold_runs",
        ceil_div(out.size * lanes, THREADS),
        fixed,
        combining(combine, dtype),
        runs={"count": count, "size": size, "starts": starts},
        identity={"value": identity(combine, dtype)},
        picks=picks,
        centres=centres,
        out=out,
    )
    return out


def fold_rows(
    tile: LazyTile, combine: Combine, picks: Block | None, starts: Block, centres: Block | None
) -> Block:
    """Long runs are cut, and their parts folded in turn, so skewed groups take no longer."""
    dtype = TYPES[tile.values.dtype].accumulator if centres is None else centres.dtype
    length = tile.shape[0]
    most = _STEPS * _lanes(tile.shape, 0, length // len(starts))
    may_be_short = length <= most * len(starts)  # looking waits for the GPU
    if length <= most or (may_be_short and int(cupy.diff(starts, append=length).max()) <= most):
        return fold(tile, 0, combine, dtype, starts, picks, centres)
    # A cut that repeats a start makes an empty part, which gives the identity.
    cuts = cupy.sort(cupy.concatenate([starts, cupy.arange(most, length, most)]))
    if centres is not None:
        centres = centres[cupy.searchsorted(starts, cuts, "right") - 1]
    parts = fold(tile, 0, combine, dtype, cuts, picks, centres)
    return fold_rows(tile.of(parts), combine, None, cupy.searchsorted(cuts, starts), None)


def scan(tile: LazyTile, axis: int, combine: Combine, carry: Block, out: Block) -> Block:
    last = tile.gpu.empty(carry.shape, carry.dtype)
    output, target = Space(tile.shape, "C", packs=False).output(out, whole(out.shape))
    types = f"typedef {output} Output; typedef {TYPES[out.dtype].c_name} Element;"
    if axis == 1 and tile.shape[1] >= _LONG_TILE:
        template, (grid, fixed, own) = "scan_long", _in_one_pass(tile, carry, out.dtype)
    else:
        template, (grid, fixed, own) = "scan_runs", _by_runs(tile, axis, combine, carry)
    fields = {"identity": {"value": identity(combine, carry.dtype)}} | own
    fields |= {"carry": carry, "carry_out": last, "out": target}
    tile.launch(template, grid, fixed, combining(combine, carry.dtype), types, **fields)
    return last


def _by_runs(tile: LazyTile, axis: int, combine: Combine, carry: Block) -> _Scan:
    """Folds each run, scans those totals, and then scans each run from its own."""
    length, dtype = tile.shape[axis], carry.dtype
    lanes = _lanes(tile.shape, axis, length)
    size = length if len(carry) * lanes >= _ENOUGH_THREADS else _STEPS * lanes
    count, reached = ceil_div(length, size), None
    if count > 1:
        totals = fold(tile, axis, combine, dtype, size)
        scan(tile.of(totals), axis, combine, carry, reached := tile.gpu.empty(totals.shape, dtype))
    fields = {"runs": {"count": count, "size": size, "starts": None}, "reached": reached}
    return ceil_div(len(carry) * count * lanes, THREADS), constants(axis, LANES=lanes), fields


def _in_one_pass(tile: LazyTile, carry: Block, made: DType) -> _Scan:
    """Tiles are as large as shared memory allows, since each waits for those before it."""
    widest = max(tile.values.dtype.itemsize, made.itemsize)
    items = _LONG_TILE // THREADS * (2 if widest <= 4 and tile.shape[1] > 8 * _LONG_TILE else 1)
    tiles = count = ceil_div(tile.shape[1], items * THREADS)
    posts = 0
    while count > 1:
        posts, count = posts + count, ceil_div(count, 32)
    totals = cupy.zeros((1 + len(carry) * posts, 2), INT64)  # the tickets come first
    fields = {"tiles": tiles, "posts": posts, "tickets": totals, "posted": Pointer(totals, 16)}
    return len(carry) * tiles, constants(1, ITEMS=items), fields
