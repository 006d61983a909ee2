"""The expression that a handle is rebound to by an update."""

from __future__ import annotations

import numpy as np

from mgdense.errors import ShapeError
from mgdense.expr.dtypes import DType, widened
from mgdense.expr.nodes import Node
from mgdense.expr.operations import Exchange
from mgdense.expr.window import FIRST, Axis, Window
from mgdense.layout import Shape, region_shape, whole
from mgdense.ops import value_checks, views
from mgdense.ops.creation import constant
from mgdense.ops.elementwise import Operand, as_node, cast, scalar, workable

PRODUCTS = ("@=", "matmul")
"""The updates whose values are a product, which mixes columns."""


def conform(target: Node, value: Operand, name: str) -> Node:
    """`value` with the target's shape, dtype and layout."""
    node = as_node(value)
    is_same = node.dtype == target.dtype
    if not (is_same or np.can_cast(widened(node.dtype), widened(target.dtype), "same_kind")):
        raise TypeError(
            f"{name} would put {node.dtype} values into a {target.dtype} array; "
            "convert the values or the target with astype"
        )
    if name in PRODUCTS and node.shape != target.shape:
        raise ShapeError(
            f"{name}: the product has shape {node.shape} and the target {target.shape}"
        )
    node = views.detach(cast(node, target.dtype))
    return views.relayout(fit_shape(node, target.shape, name), target.layout)


def fill(target: Node, value: Operand) -> Node:
    node = scalar(assignable(value, target.dtype), "fill's value")
    if isinstance(value, Node):
        return conform(target, node, "fill")
    return constant(
        value.item() if isinstance(value, np.generic) else value, target.dtype, target.layout
    )


def assignable(value: Operand, dtype: DType) -> Node:
    """Reals are truncated, as in NumPy, but a value that `dtype` cannot hold is refused."""
    if isinstance(value, Node) and dtype.kind == "i" and not np.can_cast(value.dtype, dtype):
        value = value_checks.check_blocks(workable(value), value_checks.RANGE_CHECKS[dtype])
    return as_node(value, dtype)


def fit_shape(node: Node, shape: Shape, name: str) -> Node:
    if node.shape == shape:
        return node
    dims = range(len(shape) - node.ndim, len(shape))
    sizes = [shape[dim] if dim >= 0 else 1 for dim in dims]
    if any(size not in (1, wanted) for size, wanted in zip(node.shape, sizes, strict=True)):
        raise ShapeError(
            f"{name}: values of shape {node.shape} do not fit a target of shape {shape}; "
            "an update keeps its target's shape"
        )
    return views.broadcast(node, shape)


def patch(target: Node, window: Window | None, values: Node) -> Node:
    """`target` with `values`, which have the window's shape, written through the window."""
    if window is None:
        return views.relayout(views.detach(values), target.layout)
    if not values.size:
        return target
    region, dims = window.region(), [axis.dim for axis in window.axes]
    back = tuple(Axis(0, 1, dims.index(d)) if d in dims else FIRST for d in range(values.ndim))
    tile = views.view(values, Window(region_shape(region), back))
    return Node(
        target.layout, target.dtype, Exchange((target, tile), (whole(target.shape), region))
    )
