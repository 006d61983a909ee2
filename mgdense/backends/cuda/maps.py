"""Launches the kernels that evaluate a program into an array."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mgdense.backends.base import Block, in_order
from mgdense.backends.cuda.binding import PACK, Bound, Space, ceil_div, on_device
from mgdense.backends.cuda.codegen import packs_in_flight
from mgdense.backends.cuda.resources import THREADS, Gpu, words
from mgdense.backends.space import addressing, reduces_outer
from mgdense.expr import work
from mgdense.expr.program import Elements, Fused
from mgdense.expr.window import Window
from mgdense.layout import Box, Order, box_shape, oriented, resized, whole

_TILE = 32


def assemble(gpu: Gpu, job: work.Assemble, inputs: Sequence[Block]) -> Block:
    blocks = on_device(gpu, inputs)
    if job.in_transit and len(job.pieces) == 1 and (read := job.pieces[0][0].plain) is not None:
        offset, strides = addressing(read, block := blocks[read.input], len(job.shape))
        flat = (
            Space(job.shape, job.order, packs=False).mode(*oriented(strides, job.order, 0))
            == "FLAT"
        )
        if flat and not isinstance(block, np.ndarray):
            return gpu.view(block, offset, job.shape, job.order)
    out = gpu.empty(job.shape, job.dtype, job.order)
    for piece, box in job.pieces:
        evaluate_into(gpu, out, box, piece, blocks, job.order)
    return out


def gather(gpu: Gpu, job: work.Gather, inputs: Sequence[Block]) -> Block:
    values, blocks, picks = job.values, on_device(gpu, inputs), inputs[job.picks]
    if job.ascending and len(picks) == values.shape[job.axis]:
        return contiguous(gpu, values, blocks, job.order)
    shape = resized(values.shape, job.axis, len(picks))
    out = gpu.empty(shape, values.dtype, job.order)
    picks = blocks[job.picks]
    if isinstance(picks, np.ndarray):
        picks = gpu.upload(picks, "C")
    picked = 0 if len(shape) == 2 and reduces_outer(job.axis, job.order) else 1
    _map(gpu, out, whole(shape), values, blocks, job.order, picked, picks.data.ptr)
    return out


def contiguous(gpu: Gpu, values: Fused, blocks: Sequence[Block], order: Order) -> Block:
    """The values as one array. It is an input itself, not a copy, if that is all they are."""
    if (read := values.plain) is not None:
        block = blocks[read.input]
        same = block.shape == values.shape and read.axes == Window.onto(whole(block.shape)).axes
        if same and block.size > 1 and in_order(block, order):
            return block
    out = gpu.empty(values.shape, values.dtype, order)
    evaluate_into(gpu, out, whole(values.shape), values, blocks, order)
    return out


def evaluate_into(
    gpu: Gpu, out: Block, box: Box, values: Fused, blocks: Sequence[Block], order: Order
) -> None:
    space = Space(values.shape, order, packs=False)
    if min(space.outer, space.inner) >= _TILE // 2:
        bound = Bound(values, blocks, space, staged=True)
        if any(access.crossed for access in bound.accesses):
            output, target = _output(out, box, space)
            grid = ceil_div(space.outer, _TILE) * ceil_div(space.inner, _TILE)
            gpu.launch(bound.kernel("map_tiled", output), (grid,), bound.parameters + target)
            return
    _map(gpu, out, box, values, blocks, order)


def _map(
    gpu: Gpu,
    out: Block,
    box: Box,
    values: Fused,
    blocks: Sequence[Block],
    order: Order,
    picked: int | None = None,
    picks: int = 0,
) -> None:
    space = Space(box_shape(box), order, packs=True)
    if not space.size:
        return
    bound = Bound(values, blocks, Space(box_shape(box), order, packs=True, picked=picked))
    output, target = _output(out, box, space)
    picking = f"constexpr bool PICK_OUTER = {picked == 0:d}, PICK_INNER = {picked == 1:d};"
    grid = ceil_div(space.size, THREADS * PACK * packs_in_flight(bound.accesses))
    gpu.launch(
        bound.kernel("map", output, picking), (grid,), bound.parameters + target + words(picks)
    )


def _output(out: Block, box: Box, space: Space) -> tuple[str, bytes]:
    offset, strides = addressing(Elements(0, Window.onto(box).axes), out, len(box))
    access, target = space.memory(out, offset, strides)
    return f"typedef {access} Output;", target
