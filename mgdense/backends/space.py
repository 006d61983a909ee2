"""Index spaces as both back ends walk them: an outer dimension, and a faster inner one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mgdense.expr.formula import Elements, Fused
from mgdense.expr.window import linear
from mgdense.layout import Order, Shape


def reduces_outer(axis: int, order: Order) -> bool:
    return (axis == 0) == (order == "C")


def addressing(read: Elements, block: Any, ndim: int) -> tuple[int, Shape]:
    """The offset and strides, in elements, with which `read` walks a block."""
    size = block.dtype.itemsize
    return linear(read.axes, tuple(stride // size for stride in block.strides), ndim)


def natural_order(matrix: Fused, inputs: Sequence[Any]) -> Order:
    """The order in which the first matrix that a formula reads is stored."""
    for operand in matrix.operands:
        if isinstance(operand, Elements):
            _, (down, across) = addressing(operand, inputs[operand.input], 2)
            if down and across:
                return "F" if abs(down) < abs(across) else "C"
    return "C"
