"""Binds the operands of a product on tensor cores, and launches its kernels on one slab."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from mgdense.backends.base import Block
from mgdense.backends.cuda.binding import Bound, Plane
from mgdense.backends.cuda.device.gpu import Gpu, words
from mgdense.backends.cuda.jit.codegen import PACK, ceil_div
from mgdense.backends.cuda.tensor_cores.tensor_codegen import (
    RUN,
    SHALLOW,
    TILE,
    Ending,
    Form,
    image_bytes,
    product_kernel,
    split_kernel,
    stages_in,
)
from mgdense.backends.space import natural_order
from mgdense.expr.dtypes import BOOL, INT32
from mgdense.expr.formula import Fused

_HOPPER = 90
_LEAST_LONG_RUNS = 32  # that make up for a thread block's start


def uses_wgmma(gpu: Gpu) -> bool:
    return gpu.architecture == _HOPPER


class Side:
    """Lines of an operand, by the inner dimension. They are split now if `ahead`."""

    def __init__(self, gpu: Gpu, values: Fused, blocks: Sequence[Block], ahead: bool) -> None:
        self.lines, self.depth = values.shape
        order = natural_order(values, blocks)
        bound = Bound(values, blocks, plane := Plane(values.shape, order, packs=True))
        self.form = Form(bound.formula, bound.accesses, order == "C", not plane.inner % PACK, ahead)
        self.parameters = bound.parameters + words(0)
        if ahead:
            self._images = gpu.empty((image_bytes(values, *values.shape),), BOOL)
            self.parameters = bound.parameters + words(self._images.data.ptr)
            grid = (ceil_div(self.lines, TILE) * ceil_div(self.depth, RUN),)
            gpu.launch(split_kernel(self.form), grid, self.parameters)


class Epilogue(NamedTuple):
    ending: Ending
    parameters: bytes


def multiply(
    gpu: Gpu, left: Side, right: Side, epilogue: Epilogue, parts: int = 1, triangle: bool = False
) -> None:
    """`parts` cut the inner dimension into equal numbers of runs, and leave no part empty."""
    tiles = ceil_div(left.lines, TILE), ceil_div(right.lines, TILE)
    items, runs = tiles[0] * tiles[1] * parts, ceil_div(ceil_div(left.depth, RUN), parts)
    refused = gpu.empty((1 + items,), INT32)
    refused.data.memset_async(0, 4, gpu.stream)
    kernel = product_kernel(
        left.form,
        right.form,
        left is right,
        left.depth <= SHALLOW,
        epilogue.ending,
        stages_in(gpu.shared_bytes),
        uses_wgmma(gpu),
    )
    sizes = struct.pack("<4iq", *tiles, runs, items, triangle)
    parameters = left.parameters + right.parameters + epilogue.parameters + sizes
    # A thread block for each item balances the load. One that stays loads the next item early.
    staying = min(items, gpu.multiprocessors)
    grid = items if runs >= _LEAST_LONG_RUNS or parts > 1 else staying
    gpu.launch(kernel, (grid,), parameters + words(refused.data.ptr, False))
    gpu.launch(kernel, (staying,), parameters + words(refused.data.ptr, True))
