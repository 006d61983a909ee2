"""Arrays for the caller to keep: from the caller's own allocator, and complete on return."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cupy

from mgdense.backends.base import Block
from mgdense.expr.dtypes import BFLOAT16, DType
from mgdense.layout import Order, Region, Shape, as_index


def joined(gpu: int, parts: Sequence[tuple[Region, Block]], shape: Shape, order: Order) -> Block:
    with cupy.cuda.Device(gpu):
        first = parts[0][1]
        # As plain bits, so that CuPy need not compile its own bfloat16.
        moved = cupy.uint16 if first.dtype == BFLOAT16 else first.dtype
        if isinstance(first, cupy.ndarray):
            out = cupy.empty(shape, moved, order)
            for region, block in parts:
                out[as_index(region)] = block.view(moved)
        else:
            out = cupy.asarray(first.view(moved), order=order)
        # Our blocks may be freed, and the copy read on any stream, as soon as we return.
        cupy.cuda.get_current_stream().synchronize()
    return out if out.dtype == first.dtype else out.view(first.dtype)


def capsule(array: Block, options: dict[str, Any]) -> Any:
    with cupy.cuda.Device(array.device.id):  # CuPy records an event on the current one
        return array.__dlpack__(**options)


def meta(gpu: int, ndim: int, dtype: DType) -> Block:
    with cupy.cuda.Device(gpu):
        return cupy.empty((0,) * ndim, dtype)


def current_gpu() -> int:
    return int(cupy.cuda.runtime.getDevice())
