"""Binds the operands of a product on tensor cores, and launches its kernels on one slab."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mgdense.backends.base import Block
from mgdense.backends.cuda.binding import Bound, Plane
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.jit.codegen import PACK, ceil_div
from mgdense.backends.cuda.jit.parameters import Fields
from mgdense.backends.cuda.tensor_cores.tensor_codegen import (
    RUN,
    SHALLOW,
    TILE,
    EpilogueType,
    SideType,
    packed_bytes,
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
    """A's rows or B's columns, by the inner dimension. With `ahead`, they are split at once."""

    def __init__(self, gpu: Gpu, values: Fused, blocks: Sequence[Block], ahead: bool) -> None:
        self.lines, self.depth = values.shape
        order = natural_order(values, blocks)
        bound = Bound(values, blocks, plane := Plane(values.shape, order, packs=True))
        self.side_type = SideType(
            bound.formula, bound.accesses, order == "C", not plane.inner % PACK, ahead
        )
        packed = gpu.empty((packed_bytes(values, *values.shape),), BOOL) if ahead else None
        self.fields = bound.fields | {"packed": packed}
        if ahead:
            grid = ceil_div(self.lines, TILE) * ceil_div(self.depth, RUN)
            gpu.launch(split_kernel(self.side_type), grid, **self.fields)


class Epilogue(NamedTuple):
    epilogue_type: EpilogueType
    fields: Fields


def multiply(
    gpu: Gpu, left: Side, right: Side, epilogue: Epilogue, parts: int = 1, triangle: bool = False
) -> None:
    """`parts` cut the inner dimension into equal numbers of runs, and leave no part empty."""
    tiles = ceil_div(left.lines, TILE), ceil_div(right.lines, TILE)
    items, runs = tiles[0] * tiles[1] * parts, ceil_div(ceil_div(left.depth, RUN), parts)
    refused = gpu.empty((1 + items,), INT32)
    gpu.zero(gpu.view(refused, 0, (1,), "C"))
    kernel = partial(
        product_kernel,
        left.side_type,
        right.side_type,
        left is right,
        left.depth <= SHALLOW,
        epilogue.epilogue_type,
        stages_in(gpu.shared_bytes),
        uses_wgmma(gpu),
        left is right and tiles == (1, 1),
    )
    fields: Fields = {"left": left.fields, "right": right.fields, "epilogue": epilogue.fields}
    fields |= {"tile_rows": np.int32(tiles[0]), "tile_columns": np.int32(tiles[1])}
    fields |= {"runs_per_part": np.int32(runs), "items": np.int32(items), "triangle": triangle}
    # A thread block for each item balances the load. One that stays loads the next item early.
    staying = min(items, gpu.multiprocessors)
    grid = items if runs >= _LEAST_LONG_RUNS or parts > 1 else staying
    gpu.launch(kernel(plain=False), grid, **fields, refused=refused)
    gpu.launch(kernel(plain=True), staying, **fields, refused=refused)
