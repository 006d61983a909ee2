"""Index spaces as both back ends walk them: an outer dimension, and a faster inner one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from mgdense.expr.formula import Elements, Fused
from mgdense.expr.window import Axis, linear
from mgdense.layout import Order, Shape


def reduces_outer(axis: int, order: Order) -> bool:
    return (axis == 0) == (order == "C")


def addressing(read: Elements, block: Any, ndim: int) -> tuple[int, Shape]:
    """The offset and strides, in elements, with which `read` walks a block."""
    return _addressing(read.axes, block.strides, block.dtype.itemsize, ndim)


@lru_cache(maxsize=1024)  # every launch that is not replayed asks for each of its operands
def _addressing(axes: tuple[Axis, ...], strides: Shape, size: int, ndim: int) -> tuple[int, Shape]:
    return linear(axes, tuple(stride // size for stride in strides), ndim)


def natural_order(matrix: Fused, inputs: Sequence[Any]) -> Order:
    """The order in which the first matrix that a formula reads is stored."""
    for operand in matrix.operands:
        if isinstance(operand, Elements):
            _, (down, across) = addressing(operand, inputs[operand.input], 2)
            if down and across:
                return "F" if abs(down) < abs(across) else "C"
    return "C"
