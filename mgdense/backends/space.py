"""Index spaces as both back ends walk them: an outer dimension, and a faster inner one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from mgdense.expr.program import Elements, Fused
from mgdense.expr.window import linear
from mgdense.layout import Box, Order, Shape, spans


def oriented(sizes: Shape, order: Order, missing: int) -> tuple[int, int]:
    """Sizes or strides as (outer, inner), padded with `missing`."""
    if len(sizes) == 2:
        return (sizes[0], sizes[1]) if order == "C" else (sizes[1], sizes[0])
    return missing, sizes[0] if sizes else missing


def reduces_outer(axis: int, order: Order) -> bool:
    return (axis == 0) == (order == "C")


def addressing(read: Elements, block: Any, ndim: int) -> tuple[int, Shape]:
    """The offset and strides, in elements, with which `read` walks a block."""
    size = block.dtype.itemsize
    return linear(read.axes, tuple(stride // size for stride in block.strides), ndim)


def slabs(shape: Shape, order: Order, most: int) -> Iterator[Box]:
    """Boxes of at most `most` elements that are consecutive in storage order."""
    outer, inner = oriented(shape, order, 1)
    for rows in spans(outer if inner else 0, most // max(inner, 1)):
        for cols in spans(inner, most):
            box = (cols, rows) if order == "F" and len(shape) == 2 else (rows, cols)
            yield box[2 - len(shape) :]


def natural_order(matrix: Fused, inputs: Sequence[Any]) -> Order:
    """The order in which the first matrix that a program reads is stored."""
    for operand in matrix.operands:
        if isinstance(operand, Elements):
            _, (down, across) = addressing(operand, inputs[operand.input], 2)
            if down and across:
                return "F" if abs(down) < abs(across) else "C"
    return "C"
