"""The expression that a handle is rebound to by an update.

An assignment to listed rows or columns takes client memory in proportion to the list at most.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from mgdense.errors import ShapeError
from mgdense.expr import rounding
from mgdense.expr.dtypes import INT32, INT64, DType, HostArray, widened
from mgdense.expr.nodes import Node
from mgdense.expr.operations import Exchange
from mgdense.expr.window import FIRST, Axis, Window
from mgdense.layout import Layout, Shape, even_parts, region_shape, replaced, resized, whole
from mgdense.ops import views
from mgdense.ops.creation import constant, local
from mgdense.ops.elementwise import (
    Operand,
    as_node,
    cast,
    check_blocks,
    scalar,
    ufunc,
    where,
    workable,
)
from mgdense.ops.indexing import gathering
from mgdense.primitives.blocks import Materialize
from mgdense.primitives.indexing import LastMention, Lookup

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
    number = value.item() if isinstance(value, np.generic) else value
    return constant(number, target.dtype, target.layout)


def _check_range(dtype: DType, block: Any) -> Any:
    rounding.check_fits(block, dtype, "the assigned array")
    return block


_RANGE_CHECKS = {dtype: partial(_check_range, dtype) for dtype in (INT32, INT64)}
"""The checks for assignments to integers. A cached plan matches only the same function object."""


def assignable(value: Operand, dtype: DType) -> Node:
    """Reals are truncated, as in NumPy, but a value that `dtype` cannot hold is refused."""
    if isinstance(value, Node) and dtype.kind == "i" and not np.can_cast(value.dtype, dtype):
        value = check_blocks(workable(value), _RANGE_CHECKS[dtype])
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


def assign_masked(target: Node, mask: Node, axis: int, values: Node) -> Node:
    """`target` with `values`, which broadcast to it, in the rows or columns that `mask` flags."""
    return where(views.as_column(mask) if axis < target.ndim - 1 else mask, values, target)


def assign_by_index(target: Node, index: Node, axis: int, values: Node, varies: bool) -> Node:
    """As `assign_listed`, for an int64 index on the workers. Overwritten values do not move."""
    own, length = target.layout, target.shape[axis]
    if not target.size:
        return target
    if index.layout.axis is None:
        parts = even_parts(index.size, own.n_blocks)
        index = views.relayout(index, Layout(index.shape, 0, parts))
    places = Layout((length,), 0, own.parts if own.axis == axis else (length,))
    last = Node(places, INT64, LastMention((index,)))
    if varies and own.axis == axis and values.layout.axis == 1 - axis:
        values = gathering.lookup(values, ufunc("maximum", last, 0), axis)
    elif varies:
        if values.fits_client:  # then only the part of the target that is read is made
            values = views.relayout(values, Layout(values.shape))
        elif own.axis != axis:
            values = views.relayout(values, replace(own, shape=values.shape))
        values = Node(own, values.dtype, Lookup((values, ufunc("maximum", last, 0)), axis))
    return assign_masked(target, ufunc("greater_equal", last, 0), axis, values)


def assign_listed(target: Node, picks: HostArray, axis: int, values: Node, varies: bool) -> Node:
    """`target` with `values` at `picks`. Of repeated picks, the last one counts.

    If `values` varies along `axis`, it has an entry for each pick.
    """
    if not len(picks) or not target.size:
        return target
    places, from_end = np.unique(picks[::-1], return_index=True)
    if varies and not np.array_equal(places, picks):
        if values.layout.axis == axis and not values.fits_client:  # it would move twice
            return assign_by_index(target, local(picks), axis, values, varies)
        values = gathering.take(values, len(picks) - 1 - from_end, axis)
    starts = np.flatnonzero(np.diff(places, prepend=-2) > 1)
    most_flags = target.tuning.flags_per_tile * len(starts)
    if target.shape[axis] <= most_flags:
        return _through_mask(target, places, axis, values, varies)
    everything, span = whole(target.shape), range(places[0], places[-1] + 1)
    if len(starts) > 1 and len(span) <= most_flags:
        region = replaced(everything, axis, span)
        part = views.region(target, region)
        tile = _through_mask(part, places - span.start, axis, values, varies)
        return Node(target.layout, target.dtype, Exchange((target, tile), (everything, region)))
    values = views.broadcast(values, resized(target.shape, axis, len(places)))
    if varies:
        values = _move_to_targets(values, target, places, axis)
    tiles, regions = [target], [everything]
    for first, stop in pairwise([*starts.tolist(), len(places)]):
        tiles.append(views.region(values, replaced(everything, axis, range(first, stop))))
        regions.append(replaced(everything, axis, range(places[first], places[stop - 1] + 1)))
    return Node(target.layout, target.dtype, Exchange(tuple(tiles), tuple(regions)))


def _through_mask(target: Node, places: HostArray, axis: int, values: Node, varies: bool) -> Node:
    flags = np.zeros(target.shape[axis], bool)
    flags[places] = True
    if varies:
        # Each unlisted place repeats a neighbour's source, so that the sources rise.
        repeats = np.diff(places[1:], prepend=0, append=len(flags))
        values = gathering.take(values, np.repeat(np.arange(len(places)), repeats), axis)
    return assign_masked(target, local(flags), axis, values)


def _move_to_targets(values: Node, target: Node, places: HostArray, axis: int) -> Node:
    """Moves `values` to their target blocks in one exchange, instead of one for each tile."""
    layout = replace(target.layout, shape=values.shape)
    if layout.axis == axis:
        counts = np.diff(np.searchsorted(places, target.layout.offsets))
        layout = replace(layout, parts=tuple(counts.tolist()))
    return Materialize.like(views.relayout(values, layout))
