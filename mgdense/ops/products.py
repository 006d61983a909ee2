"""Matrix products."""

from __future__ import annotations

from typing import Literal

from mgdense.errors import ShapeError
from mgdense.expr.dtypes import BOOL, INT64
from mgdense.expr.nodes import Node, Product, View
from mgdense.expr.window import FIRST, Axis, Window
from mgdense.layout import Layout, merged_layout
from mgdense.ops import norms, views
from mgdense.ops.elementwise import Operand, as_node, cast, common_type


def matmul(x: Operand, y: Operand) -> Node:
    dtype = common_type(x, y)
    a, b = as_node(x), as_node(y)
    if not a.ndim or not b.ndim:
        raise ShapeError(f"@ takes vectors and matrices, got shapes {a.shape} and {b.shape}; use *")
    if a.shape[-1] != b.shape[0]:
        raise ShapeError(
            f"cannot multiply shapes {a.shape} and {b.shape}: the inner dimension k is "
            f"{a.shape[-1]} on the left and {b.shape[0]} on the right"
        )
    if a.ndim == b.ndim == 1:
        return cast(norms.dot(cast(a, dtype), cast(b, dtype)), dtype)
    working = INT64 if dtype == BOOL else dtype
    left = cast(a if a.ndim == 2 else views.as_row(a), working)
    right = cast(b if b.ndim == 2 else views.as_column(b), working)
    product = cast(
        _product(left, right, symmetric=_is_transpose(a, b) or _is_transpose(b, a)), dtype
    )
    if a.ndim == b.ndim:
        return product
    axes = (FIRST, Axis(0, 1, 0)) if a.ndim == 1 else (Axis(0, 1, 0), FIRST)
    return views.view(product, Window((product.size,), axes))


def gram(x: Node) -> Node:
    if x.ndim != 2:
        raise ShapeError(f"gram takes a matrix, got shape {x.shape}; v[:, None] makes one")
    return matmul(views.transpose(x), x)


def _is_transpose(a: Node, b: Node) -> bool:
    op = a.op
    swapped = isinstance(op, View) and op.axes == (Axis(0, 1, 1), Axis(0, 1, 0))
    return swapped and op.args[0] is b and a.shape == b.shape[::-1]


def _product(a: Node, b: Node, symmetric: bool) -> Node:
    shape = (a.shape[0], b.shape[1])
    lead = max((a, b), key=lambda x: x.nbytes if x.layout.axis is not None else -1)
    layout, outer_axis = lead.layout, int(lead is b)
    split: Literal["rows", "cols", "inner"]
    if layout.axis is None:
        split, result = "rows", Layout(shape)
    elif layout.axis == outer_axis:
        split = "cols" if outer_axis else "rows"
        result = Layout(shape, outer_axis, layout.parts, layout.order)
    else:
        split, result = "inner", merged_layout(shape, a.dtype.itemsize, layout.n_blocks)
    return Node(result, a.dtype, Product((a, b), split, symmetric))
