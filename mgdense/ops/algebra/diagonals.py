"""NumPy's functions of diagonals and triangles, and the outer product. All are lazy."""

from __future__ import annotations

import numpy as np

from mgdense.errors import ShapeError
from mgdense.expr.nodes import Node
from mgdense.expr.window import FIRST, Axis, Window
from mgdense.layout import Layout, merged_layout, spans
from mgdense.ops import views
from mgdense.ops.arguments import checked_axis, checked_integer, no_out
from mgdense.ops.creation import constant
from mgdense.ops.elementwise import Operand, apply, as_node, cast, ufunc, where, workable
from mgdense.ops.reductions import reduction
from mgdense.ops.shapes import joining, reshaping
from mgdense.ops.shapes.ranges import diagonal_flags

_LEAST_SQUARE, _MOST_SQUARES = 2048, 32


def diag(v: Node, k: int = 0) -> Node:
    if v.ndim == 2:
        return diagonal(v, k)
    if not v.ndim:
        raise ShapeError("diag takes a vector or a matrix, got an array of 0 dimensions")
    if k := checked_integer(k, "k"):
        padding = constant(0, v.dtype, Layout((abs(k),)))
        padded = joining.concatenate([v, padding] if k > 0 else [padding, v])
        parts = [*v.layout.parts]
        if parts:  # the padding gets no block of its own
            parts[-1 if k > 0 else 0] += abs(k)
        v = views.relayout(padded, Layout(padded.shape, v.layout.axis, tuple(parts)))
    layout = _square_layout(v, 0)
    return _mask("equal", k, views.as_column(v), layout)


def diagonal(a: Node, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    if a.ndim != 2:
        raise ShapeError(f"a diagonal needs a matrix, got shape {a.shape}; np.diag(v) makes one")
    if (first := checked_axis(a, axis1)) == checked_axis(a, axis2):
        raise ShapeError(f"axis1 and axis2 must differ, got {axis1} and {axis2}")
    k = checked_integer(offset, "offset") * (-1 if first else 1)
    top, left = max(-k, 0), max(k, 0)
    if (length := min(a.shape[0] - top, a.shape[1] - left)) <= 0:
        return constant(0, a.dtype, Layout((0,)))
    # A reduction fuses with whatever makes the matrix. It reads only squares along the diagonal.
    pieces = []
    for span in spans(length, max(_LEAST_SQUARE, -(-length // _MOST_SQUARES))):
        region = tuple(range(start + span.start, start + span.stop) for start in (top, left))
        pieces.append(_main_diagonal(views.region(a, region)))
    axes = (FIRST, Axis(left, 1, 0)) if a.layout.axis else (Axis(top, 1, 0), FIRST)
    layout = views.view(a, Window((length,), axes)).layout
    return cast(joining.in_layout(pieces, 0, layout), a.dtype)


def triangle(comparison: str, m: Node, k: int = 0) -> Node:
    """`np.triu` or `np.tril`: the entries whose row plus `k` compares so with their column."""
    if not m.ndim:
        raise ShapeError("triu and tril take a matrix or a vector, got an array of 0 dimensions")
    layout = m.layout if m.ndim == 2 else _square_layout(m, 1)
    return _mask(comparison, checked_integer(k, "k"), m, layout)


def outer(a: Operand, b: Operand, out: None = None) -> Node:
    no_out(out)
    u, v = (reshaping.ravel(x if isinstance(x, Node) else as_node(np.ravel(x))) for x in (a, b))
    product = ufunc("multiply", views.as_column(u), views.as_row(v))
    if product.layout.axis is not None:
        return product
    layout = merged_layout(product.shape, product.dtype.itemsize, 1, product.tuning.large_bytes)
    return views.relayout(product, layout)


def _square_layout(vector: Node, axis: int) -> Layout:
    """For a square matrix that has the vector's entries along `axis`."""
    shape = (vector.size, vector.size)
    if vector.layout.axis is None:
        return merged_layout(shape, vector.dtype.itemsize, 1, vector.tuning.large_bytes)
    return Layout(shape, axis, vector.layout.parts)


def _mask(comparison: str, k: int, values: Node, layout: Layout) -> Node:
    flags = diagonal_flags(comparison, k, layout)
    return apply("where", values.dtype, flags, values, constant(0, values.dtype))


def _main_diagonal(square: Node) -> Node:
    """The diagonal as each masked row's maximum, which keeps the type and a zero's sign."""
    square = workable(square)
    kind = square.dtype.kind
    lowest = -np.inf if kind == "f" else np.iinfo(square.dtype).min if kind == "i" else False
    alone = where(diagonal_flags("equal", 0, square.layout), square, constant(lowest, square.dtype))
    return reduction("max", alone, 0 if square.layout.axis else 1)
