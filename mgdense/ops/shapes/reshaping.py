"""The same elements in another shape. Only what crosses the edge of a block moves."""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from mgdense.errors import ShapeError
from mgdense.expr.nodes import Node
from mgdense.expr.window import FIRST, Axis, Window
from mgdense.layout import Layout, Shape, by_rows, checked_shape, even_parts
from mgdense.ops import creation, views
from mgdense.ops.arguments import check_choice
from mgdense.ops.shapes import joining
from mgdense.primitives.blocks import Reshaped


def reshape(a: Node, shape: Any, order: str = "C", *, copy: bool | None = None) -> Node:
    """As `np.reshape`. The result never follows `a`, so `copy` changes nothing."""
    check_choice(order, "order", ("C", "F", "A"))
    shape, a = _resolve_shape(shape, a), views.detach(a)
    if order == "F" or (order == "A" and a.layout.order == "F" and _long_axes(a.shape)[1:]):
        return views.transpose(_in_row_order(views.transpose(a), shape[::-1]))
    return _in_row_order(a, shape)


def ravel(a: Node, order: str = "C") -> Node:
    return reshape(a, -1, "A" if order == "K" else order)


def _resolve_shape(shape: Any, a: Node) -> Shape:
    try:
        sizes = [*map(operator.index, shape if np.ndim(shape) else [shape])]
    except TypeError:
        raise TypeError(f"shape must be an integer or a tuple of integers, got {shape!r}") from None
    wanted = tuple(sizes)
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = a.size // known
    if min(sizes, default=0) < 0 or math.prod(sizes) != a.size:
        raise ShapeError(
            f"cannot reshape the {a.size} elements of shape {a.shape} into {wanted}; the sizes "
            "must multiply to that number, and one of them may be -1"
        )
    return checked_shape(sizes)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _in_row_order(a: Node, shape: Shape) -> Node:
    if shape == a.shape:
        return a
    if not a.size:
        layout = Layout(shape) if a.layout.axis is None else Layout(shape, 0, shape[:1])
        return creation.constant(0, a.dtype, layout)
    if len(_long_axes(a.shape)) < 2 and len(dims := _long_axes(shape)) < 2:
        axes = tuple(FIRST if size == 1 else Axis(0, 1, dims[0]) for size in a.shape)
        return views.view(a, Window(shape, axes))
    if a.layout.axis is None:
        return Node(Layout(shape), a.dtype, Reshaped((a,)))
    flat = _flatten(a) if _long_axes(a.shape)[1:] else _in_row_order(a, (a.size,))
    return _fold(flat, shape) if _long_axes(shape)[1:] else _in_row_order(flat, shape)


def _flatten(a: Node) -> Node:
    (rows, cols), count = a.shape, a.layout.n_blocks
    if a.layout.axis == 1 and rows < count:  # whole rows would be larger than the blocks
        windows = (Window((cols,), (Axis(row, 0, None), Axis(0, 1, 0))) for row in range(rows))
        joined = joining.concatenate([views.view(a, window) for window in windows])
        return views.relayout(joined, Layout((a.size,), 0, even_parts(a.size, count)))
    a = views.relayout(a, replace(by_rows(a.layout), order="C"))
    layout = Layout((a.size,), 0, tuple(size * cols for size in a.layout.parts))
    return Node(layout, a.dtype, Reshaped((a,)))


def _fold(flat: Node, shape: Shape) -> Node:
    (rows, cols), count = shape, flat.layout.n_blocks
    if flat.layout.axis is None:
        return _in_row_order(flat, shape)
    if rows < count <= cols:
        windows = (Window((1, cols), (Axis(row * cols, 1, 1),)) for row in range(rows))
        joined = joining.concatenate([views.view(flat, window) for window in windows])
        return views.relayout(joined, Layout(shape, 1, even_parts(cols, count)))
    edges = [(offset + cols // 2) // cols for offset in flat.layout.offsets]
    parts = tuple(stop - start for start, stop in pairwise(edges))
    flat = views.relayout(flat, Layout(flat.shape, 0, tuple(size * cols for size in parts)))
    return Node(Layout(shape, 0, parts), flat.dtype, Reshaped((flat,)))
