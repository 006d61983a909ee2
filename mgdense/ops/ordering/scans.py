"""Running sums and products: each block is scanned from what the blocks before it come to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mgdense.backends.block_primitives import ordering
from mgdense.backends.block_primitives.line_kernels import Combine, identity
from mgdense.errors import ShapeError
from mgdense.expr.dtypes import BOOL, FLOAT64, INT64, TYPES, DType
from mgdense.expr.nodes import Node, fits_client
from mgdense.layout import Layout, resized
from mgdense.ops import creation, views
from mgdense.ops.arguments import checked_axis, checked_count, no_out
from mgdense.ops.conversion import converted
from mgdense.ops.elementwise import Operand, as_node, cast, ufunc, where, workable
from mgdense.ops.ordering.by_block import Fibers, by_block, fibers_of, ordered, partials, replicated
from mgdense.ops.shapes import joining, reshaping


def cumulative(
    combine: Combine,
    skips_nan: bool,
    a: Node,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
) -> Node:
    no_out(out)
    if skips_nan and TYPES[a.dtype].is_real:
        a = where(ufunc("isnan", a), float(combine == "multiply"), a)
    values = ordered(a if dtype is None else converted(a, dtype))
    fibers = fibers_of(values if a.ndim else reshaping.ravel(values), axis)
    if not TYPES[values.dtype].is_real:
        result = _scanned(fibers, combine, INT64)
    elif combine == "add":
        result = _scanned(fibers, combine, values.dtype)
    else:
        result = cast(_products(fibers), values.dtype)
    return fibers.restored(result if dtype is None else converted(result, dtype))


def _scanned(fibers: Fibers, combine: Combine, dtype: DType) -> Node:
    matrix, wide = fibers.matrix, TYPES[fibers.matrix.dtype].accumulator
    starts = creation.constant(identity(combine, wide), wide, Layout((1, fibers.count)))
    if fibers.are_split and matrix.size:
        totals = partials(ordering.Total(fibers.axis, combine), matrix, [], fibers.count, wide)
        earlier = joining.concatenate([starts, views.part(totals, 0, range(totals.shape[0] - 1))])
        columns = fibers_of(replicated(earlier) if fits_client(totals.nbytes) else earlier, 0)
        starts = views.relayout(_scanned(columns.made_whole(), combine, wide), totals.layout)
    else:
        starts = fibers.beside(starts, 1)
    return by_block(ordering.Scan(fibers.axis, combine), matrix, [starts], matrix.layout, dtype)[0]


def _products(fibers: Fibers) -> Node:
    """Powers of two keep every running product near 1, and round nothing.

    Otherwise the product of one block could overflow where the running one does not.
    """
    values, axis = cast(fibers.matrix, FLOAT64), fibers.axis
    logarithms = ufunc("log2", ufunc("absolute", values))
    logarithms = where(ufunc("isfinite", logarithms), logarithms, 0.0)
    exponents = _scanned(fibers.like(logarithms), "add", INT64)
    steps = differences(extend(exponents, axis, 0, None), axis)
    steps = views.relayout(steps, values.layout)
    scaled = ufunc("ldexp", values, ufunc("negative", steps))
    return ufunc("ldexp", _scanned(fibers.like(scaled), "multiply", FLOAT64), exponents)


def diff(
    cut_if_long: Callable[[Node], Node],
    a: Operand,
    n: Any = 1,
    axis: Any = -1,
    prepend: Operand = None,
    append: Operand = None,
) -> Node:
    """As `np.diff`. A large `n` makes a long chain, in which `cut_if_long` puts checkpoints."""
    node, n = as_node(a), checked_count(n, "n")
    if not n:
        return views.detached(node)
    if not node.ndim:
        raise ShapeError("diff needs a vector or a matrix, got an array of 0 dimensions")
    axis = checked_axis(node, axis)
    node = workable(extend(node, axis, prepend, append))
    for _ in range(min(n, node.shape[axis])):
        node = differences(cut_if_long(node), axis)
    return node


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
