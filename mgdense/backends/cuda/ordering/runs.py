"""Launches folds and scans over runs of each line. Their order follows from the shape alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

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


class Tile(NamedTuple):
    values: Fused
    inputs: Sequence[Block]

    @staticmethod
    def of(array: Block) -> Tile:
        return Tile(Fused.reading(0, array.shape, array.dtype), [array])

    @property
    def shape(self) -> Shape:
        return self.values.shape

    def bound(self) -> Bound:
        return Bound(self.values, self.inputs, Space(self.shape, "C", packs=False))


def _lanes(shape: Shape, axis: int, run: int) -> int:
    """How many threads share a run, so that neighbours read neighbouring values."""
    return (
        1 if axis == 0 and shape[1] >= _FEW_COLUMNS else min(32, power_at_least(ceil_div(run, 8)))
    )


def fold(
    gpu: Gpu,
    tile: Tile,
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
    out, lanes = gpu.empty(resized(tile.shape, axis, count), dtype), _lanes(tile.shape, axis, size)
    bound = tile.bound()
    fixed = constants(axis, LANES=lanes, PICKED=picks is not None, CENTRED=centres is not None)
    gpu.launch(
        bound.kernel("fold_runs", fixed, combining(combine, dtype)),
        ceil_div(out.size * lanes, THREADS),
        **bound.fields,
        runs={"count": count, "size": size, "starts": starts},
        identity={"value": identity(combine, dtype)},
        picks=picks,
        centres=centres,
        out=out,
    )
    return out


def fold_rows(
    gpu: Gpu,
    tile: Tile,
    combine: Combine,
    picks: Block | None,
    starts: Block,
    centres: Block | None,
) -> Block:
    """Long runs are cut, and their parts folded in turn, so skewed groups take no longer."""
    dtype = TYPES[tile.values.dtype].accumulator if centres is None else centres.dtype
    length = tile.shape[0]
    most = _STEPS * _lanes(tile.shape, 0, length // len(starts))
    may_be_short = length <= most * len(starts)  # looking waits for the GPU
    if length <= most or (may_be_short and int(cupy.diff(starts, append=length).max()) <= most):
        return fold(gpu, tile, 0, combine, dtype, starts, picks, centres)
    # A cut that repeats a start makes an empty part, which gives the identity.
    cuts = cupy.sort(cupy.concatenate([starts, cupy.arange(most, length, most)]))
    if centres is not None:
        centres = centres[cupy.searchsorted(starts, cuts, "right") - 1]
    parts = fold(gpu, tile, 0, combine, dtype, cuts, picks, centres)
    return fold_rows(gpu, Tile.of(parts), combine, None, cupy.searchsorted(cuts, starts), None)


def scan(gpu: Gpu, tile: Tile, axis: int, combine: Combine, carry: Block, out: Block) -> Block:
    bound, last = tile.bound(), gpu.empty(carry.shape, carry.dtype)
    output, target = Space(tile.shape, "C", packs=False).output(out, whole(out.shape))
    types = f"typedef {output} Output; typedef {TYPES[out.dtype].c_name} Element;"
    if axis == 1 and tile.shape[1] >= _LONG_TILE:
        launch = _in_one_pass(tile, axis, carry, out.dtype)
    else:
        launch = _by_runs(gpu, tile, axis, combine, carry)
    kernel = bound.kernel(launch.template, launch.constants, combining(combine, carry.dtype), types)
    fields = bound.fields | {"identity": {"value": identity(combine, carry.dtype)}} | launch.fields
    gpu.launch(kernel, launch.blocks, **fields, carry=carry, carry_out=last, out=target)
    return last


class _ScanLaunch(NamedTuple):
    template: str
    constants: str
    blocks: int
    fields: Fields


def _by_runs(gpu: Gpu, tile: Tile, axis: int, combine: Combine, carry: Block) -> _ScanLaunch:
    """Folds each run, scans those totals, and then scans each run from its own."""
    length, dtype = tile.shape[axis], carry.dtype
    lanes = _lanes(tile.shape, axis, length)
    size = length if len(carry) * lanes >= _ENOUGH_THREADS else _STEPS * lanes
    count, reached = ceil_div(length, size), None
    if count > 1:
        totals = fold(gpu, tile, axis, combine, dtype, size)
        scan(gpu, Tile.of(totals), axis, combine, carry, reached := gpu.empty(totals.shape, dtype))
    blocks = ceil_div(len(carry) * count * lanes, THREADS)
    fields = {"runs": {"count": count, "size": size, "starts": None}, "reached": reached}
    return _ScanLaunch("scan_runs", constants(axis, LANES=lanes), blocks, fields)


def _in_one_pass(tile: Tile, axis: int, carry: Block, made: DType) -> _ScanLaunch:
    """Tiles are as large as shared memory allows, since each waits for those before it."""
    widest = max(tile.values.dtype.itemsize, made.itemsize)
    items = _LONG_TILE // THREADS * (2 if widest <= 4 and tile.shape[axis] > 8 * _LONG_TILE else 1)
    tiles = count = ceil_div(tile.shape[axis], items * THREADS)
    posts = 0
    while count > 1:
        posts, count = posts + count, ceil_div(count, 32)
    totals = cupy.zeros((1 + len(carry) * posts, 2), INT64)  # the tickets come first
    fields = {"tiles": tiles, "posts": posts, "tickets": totals, "posted": Pointer(totals, 16)}
    return _ScanLaunch("scan_long", constants(axis, ITEMS=items), len(carry) * tiles, fields)
