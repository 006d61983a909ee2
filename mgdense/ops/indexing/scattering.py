"""Assignment to listed rows or columns, with client memory in proportion to a list at most."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import numpy as np

from mgdense.expr.dtypes import INT64, HostArray
from mgdense.expr.nodes import Node
from mgdense.expr.operations import Exchange
from mgdense.layout import Layout, even_parts, replaced, resized, whole
from mgdense.ops import views
from mgdense.ops.creation import local
from mgdense.ops.elementwise import ufunc, where
from mgdense.ops.indexing import gathering
from mgdense.primitives.blocks import Materialize
from mgdense.primitives.indexing import LastMention, Lookup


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
        tile = _through_mask(
            views.region(target, region), places - span.start, axis, values, varies
        )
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
