"""Expressions with no operands."""

from __future__ import annotations

import operator
from numbers import Real
from typing import Any

import numpy as np

from mgdense.errors import InvalidDataError
from mgdense.expr import random as generators
from mgdense.expr import rounding
from mgdense.expr.dtypes import FLOAT32, FLOAT64, HALVES, INT64, DType, HostArray, as_type
from mgdense.expr.elementwise import CAST
from mgdense.expr.nodes import Node
from mgdense.expr.operations import Apply, Constant, Local
from mgdense.expr.window import FIRST, Window
from mgdense.layout import Layout, Order
from mgdense.ops import views
from mgdense.ops.arguments import check_choice
from mgdense.ops.interop import dlpack, frames
from mgdense.primitives.sources import Position

SCALAR = Layout(())
GIVEN = "the array"
"""What an error calls a user's values."""


def constant(value: Any, dtype: DType, layout: Layout = SCALAR) -> Node:
    if isinstance(value, np.generic) and dtype.kind == "i":
        if isinstance(value, np.uint64):
            rounding.check_range(np.asarray(value), dtype, GIVEN)
        value = value.item()  # NumPy checks a Python number's range, and not its own
    scalar: Any = (
        as_type(np.array(float(value)), dtype)[()] if dtype in HALVES else dtype.type(value)
    )
    return Node(layout, dtype, Constant((), scalar))


def positions(layout: Layout) -> Node:
    return Node(layout, INT64, Position(()))


def host_array(values: Any, may_round: bool = False) -> HostArray:
    """Anything that NumPy can read as an array, in its own type."""
    if type(values) is np.ndarray and values.dtype.kind in "biuf":
        return values
    frames.warn_of_gather(operand=values)
    if str(getattr(values, "dtype", "")) == "torch.bfloat16":  # which PyTorch does not give NumPy
        return dlpack.to_numpy(values)
    # As a condition or an index, NaN would mean something else.
    if np.ma.isMaskedArray(values) and np.ma.is_masked(values):
        raise InvalidDataError("a masked array's mask would be lost; pass a.filled(np.nan)")
    values = frames.labelled(values, may_round).values
    is_typed = hasattr(values, "dtype") and not hasattr(values, "isna")
    return np.asarray(values) if is_typed else _from_numbers(values, may_round)


def _from_numbers(values: Any, may_round: bool) -> HostArray:
    """Converts lists and pandas's arrays. NumPy alone would drop masks and round integers."""
    if isinstance(values, list | tuple) and np.ma.MaskedArray in set(map(type, values)):
        values = [frames.unmasked(row, may_round) for row in values]
    array = np.asarray(values)
    if array.dtype == object:
        if any(isinstance(item, Node) for item in array.flat):
            raise TypeError(
                "a list of mgdense arrays is not an array; join them with mg.concatenate"
            )
        if all(isinstance(item, Real) for item in array.flat):  # some are beyond 64 bits
            array = array.astype(FLOAT64)

    def integers(flags: HostArray) -> list[int]:
        given = np.array(values, object)[flags]
        return [int(x) for x in given if isinstance(x, int | np.integer)]

    if array.dtype == FLOAT64 and not may_round:
        rounding.check_originals(array, integers, GIVEN, None)
    return array


def order_of(array: Any) -> Order:
    """The storage order nearest to an array's strides."""
    by_columns = array.ndim == 2 and min(array.shape) > 1 and hasattr(array, "strides")
    return "F" if by_columns and 0 < abs(array.strides[0]) < abs(array.strides[1]) else "C"


def local(value: HostArray, order: Order | None = None) -> Node:
    """A replicated array of `value`, which must never change."""
    return Node(Layout(value.shape, order=order or order_of(value)), value.dtype, Local((), value))


def _keys(seed: int) -> list[Node]:
    if not hasattr(seed, "__index__") or seed < 0:
        raise ValueError(f"seed must be an integer of 0 or more, got {seed!r}")
    return [constant(key, INT64) for key in generators.keys(operator.index(seed))]


def permutation(layout: Layout, seed: int) -> Node:
    args = positions(layout), *_keys(seed), constant(layout.shape[0], INT64)
    return Node(layout, INT64, Apply(args, "permuted"))


def random(layout: Layout, dtype: DType, seed: int, dist: str) -> Node:
    check_choice(dist, "dist", ("normal", "uniform"))
    if dtype.kind != "f":
        raise TypeError(
            f"random values are float16, bfloat16, float32 or float64, got dtype={dtype}"
        )
    keys = _keys(seed)
    name = "normal" if dist == "normal" else "uniform32" if dtype == FLOAT32 else "uniform64"
    # The client's NumPy rounds a logarithm unlike a GPU, so a worker makes replicated values too.
    made = layout
    if layout.axis is None:
        shape = layout.shape or (1,)
        made = Layout(shape, 0, shape[:1], layout.order)
    values = Node(made, FLOAT64, Apply((positions(made), *keys), f"random_{name}"))
    if dtype != FLOAT64:
        values = Node(made, dtype, Apply((values,), CAST))
    return (
        views.relayout(values, layout) if layout.shape else views.view(values, Window((), (FIRST,)))
    )
