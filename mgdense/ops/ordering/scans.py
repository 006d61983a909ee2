"""Running sums and products. Each block's scan starts from the total of the earlier blocks."""

from __future__ import annotations

from typing import Any

from mgdense.backends.block_primitives import ordering
from mgdense.backends.block_primitives.line_kernels import Combine, identity
from mgdense.expr.dtypes import BOOL, FLOAT64, INT64, TYPES, DType
from mgdense.expr.nodes import Node
from mgdense.layout import Layout, resized
from mgdense.ops import creation, views
from mgdense.ops.arguments import no_out
from mgdense.ops.conversion import convert
from mgdense.ops.elementwise import Operand, as_node, cast, ufunc, where
from mgdense.ops.ordering.by_block import Lines, as_sortable, by_block, lines_of, partials
from mgdense.ops.shapes import joining, reshaping


def cumulative(name: str, a: Node, axis: Any = None, dtype: Any = None, out: None = None) -> Node:
    """The NumPy function `name`: cumsum, cumprod, or a nan form."""
    no_out(out)
    combine: Combine = "add" if name.endswith("sum") else "multiply"
    if name.startswith("nan") and TYPES[a.dtype].is_real:
        a = where(ufunc("isnan", a), float(combine == "multiply"), a)
    values = as_sortable(a if dtype is None else convert(a, dtype))
    lines = lines_of(values if a.ndim else reshaping.ravel(values), axis)
    if not TYPES[values.dtype].is_real:
        result = _scan(lines, combine, INT64)
    elif combine == "add":
        result = _scan(lines, combine, values.dtype)
    else:
        result = cast(_products(lines), values.dtype)
    return lines.restore(result if dtype is None else convert(result, dtype))


def _scan(lines: Lines, combine: Combine, dtype: DType) -> Node:
    matrix, wide = lines.matrix, TYPES[lines.matrix.dtype].accumulator
    starts = creation.constant(identity(combine, wide), wide, Layout((1, lines.count)))
    if lines.are_split and matrix.size:
        totals = partials(ordering.Total(lines.axis, combine), matrix, [], lines.count, wide)
        earlier = joining.concatenate([starts, views.part(totals, 0, range(totals.shape[0] - 1))])
        columns = lines_of(views.replicate(earlier) if totals.fits_client else earlier, 0)
        starts = views.relayout(_scan(columns.unsplit(), combine, wide), totals.layout)
    else:
        starts = lines.align(starts, 1)
    return by_block(ordering.Scan(lines.axis, combine), matrix, [starts], matrix.layout, dtype)[0]


def _products(lines: Lines) -> Node:
    """Running products, scaled by powers of two so that each stays near 1, with no rounding.

    Otherwise the product of one block could overflow where the running one does not.
    """
    values, axis = cast(lines.matrix, FLOAT64), lines.axis
    logarithms = ufunc("log2", ufunc("absolute", values))
    logarithms = where(ufunc("isfinite", logarithms), logarithms, 0.0)
    exponents = _scan(lines._replace(matrix=logarithms), "add", INT64)
    steps = differences(extend(exponents, axis, 0, None), axis)
    steps = views.relayout(steps, values.layout)
    scaled = ufunc("ldexp", values, ufunc("negative", steps))
    return ufunc("ldexp", _scan(lines._replace(matrix=scaled), "multiply", FLOAT64), exponents)


def extend(node: Node, axis: int, prepend: Operand, append: Operand) -> Node:
    if prepend is None and append is None:
        return node
    edge = resized(node.shape, axis, 1)
    pieces = [as_node(x) for x in (prepend, node, append) if x is not None]
    return joining.concatenate([x if x.ndim else views.broadcast(x, edge) for x in pieces], axis)


def differences(node: Node, axis: int) -> Node:
    length = node.shape[axis]
    later, earlier = (views.part(node, axis, x) for x in (range(1, length), range(length - 1)))
    return ufunc("not_equal" if node.dtype == BOOL else "subtract", later, earlier)
