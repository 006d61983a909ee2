"""Launches the kernels that evaluate a formula into an array, or a block into its checksum."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mgdense.backends.base import Block, is_contiguous
from mgdense.backends.cuda.binding import Bound, Space, on_device
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.jit.codegen import PACK, THREADS, Kernel, ceil_div, packs_in_flight
from mgdense.backends.cuda.jit.parameters import ON_HOST
from mgdense.backends.space import addressing, reduces_outer
from mgdense.expr.dtypes import INT64
from mgdense.expr.formula import Fused
from mgdense.expr.window import Window
from mgdense.expr.work import Assemble, Gather
from mgdense.layout import Order, Region, oriented, region_shape, resized, whole

_TILE = 32
_CHECKSUM_BLOCKS_PER_MULTIPROCESSOR = 8


def assemble(gpu: Gpu, work: Assemble, inputs: Sequence[Block]) -> Block:
    blocks = on_device(gpu, inputs)
    if work.in_transit and len(work.pieces) == 1 and (read := work.pieces[0][0].plain) is not None:
        offset, strides = addressing(read, block := blocks[read.input], len(work.shape))
        space = Space(work.shape, work.order, packs=False)
        flat = space.mode(*oriented(strides, work.order, 0)) == "FLAT"
        if flat and not isinstance(block, ON_HOST):
            return gpu.view(block, offset, work.shape, work.order)
    out, pieces = None if work.overwrites is None else blocks[work.overwrites], work.changes
    if out is None or isinstance(out, ON_HOST) or not is_contiguous(out, work.order):
        out, pieces = gpu.empty(work.shape, work.dtype, work.order), work.pieces
    for piece, region in pieces:
        evaluate_into(gpu, out, region, piece, blocks, work.order)
    return out


def gather(gpu: Gpu, work: Gather, inputs: Sequence[Block]) -> Block:
    values, blocks = work.values, on_device(gpu, inputs)
    picks = blocks[work.picks]
    if work.ascending and len(picks) == values.shape[work.axis] and not work.copies:
        return contiguous(gpu, values, blocks, work.order)
    shape = resized(values.shape, work.axis, len(picks))
    out = gpu.empty(shape, values.dtype, work.order)
    if isinstance(picks, ON_HOST):
        picks = gpu.upload(np.asarray(picks), "C")
    picked = 0 if len(shape) == 2 and reduces_outer(work.axis, work.order) else 1
    _map(gpu, out, whole(shape), values, blocks, work.order, picked, picks)
    return out


def contiguous(gpu: Gpu, values: Fused, blocks: Sequence[Block], order: Order) -> Block:
    """The values as one array. It is an input itself, not a copy, if that is all they are."""
    if (read := values.plain) is not None:
        block = blocks[read.input]
        same = block.shape == values.shape and read.axes == Window.onto(whole(block.shape)).axes
        if same and block.size > 1 and is_contiguous(block, order):
            return block
    return evaluated(gpu, values, blocks, order)


def evaluated(gpu: Gpu, values: Fused, blocks: Sequence[Block], order: Order) -> Block:
    out = gpu.empty(values.shape, values.dtype, order)
    evaluate_into(gpu, out, whole(values.shape), values, blocks, order)
    return out


def add_into(gpu: Gpu, out: Block, region: Region, terms: Sequence[Block], order: Order) -> None:
    """Writes the terms' sum, in 64 bits, to a region. One of them may be that region."""
    evaluate_into(gpu, out, region, Fused.total(terms, out.dtype), terms, order)


def evaluate_into(
    gpu: Gpu, out: Block, region: Region, values: Fused, blocks: Sequence[Block], order: Order
) -> None:
    space = Space(values.shape, order, packs=False)
    if min(space.outer, space.inner) >= _TILE // 2:
        bound = Bound(values, blocks, space, staged=True)
        if any(access.crossed for access in bound.accesses):
            output, target = space.output(out, region)
            grid = ceil_div(space.outer, _TILE) * ceil_div(space.inner, _TILE)
            kernel = bound.kernel("map_tiled", f"typedef {output} Output;")
            gpu.launch(kernel, grid, **bound.fields, out=target)
            return
    _map(gpu, out, region, values, blocks, order)


def _map(
    gpu: Gpu,
    out: Block,
    region: Region,
    values: Fused,
    blocks: Sequence[Block],
    order: Order,
    picked: int | None = None,
    picks: Block | None = None,
) -> None:
    space = Space(region_shape(region), order, packs=True)
    if not space.size:
        return
    bound = Bound(values, blocks, Space(region_shape(region), order, packs=True, picked=picked))
    output, target = space.output(out, region)
    picking = f"constexpr bool PICK_OUTER = {picked == 0:d}, PICK_INNER = {picked == 1:d};"
    grid = ceil_div(space.size, THREADS * PACK * packs_in_flight(bound.accesses))
    kernel = bound.kernel("map", f"typedef {output} Output;", picking)
    gpu.launch(kernel, grid, **bound.fields, out=target, picks=picks)


def checksum(gpu: Gpu, block: Block) -> int:
    most = gpu.multiprocessors * _CHECKSUM_BLOCKS_PER_MULTIPROCESSOR
    grid = min(ceil_div(block.size, THREADS), most) or 1
    sums = gpu.empty((grid * THREADS // 32,), INT64)
    itemsize = block.dtype.itemsize
    gpu.launch(Kernel("checksum"), grid, block=block, size=block.size, itemsize=itemsize, sums=sums)
    return int(gpu.download(sums).view(np.uint64).sum())
