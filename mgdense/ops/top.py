"""Top-k: each block gives its own best, and those merge in a tree."""

from __future__ import annotations

from typing import Any

from mgdense.errors import ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr import routines
from mgdense.expr.dtypes import INT64
from mgdense.expr.nodes import Node
from mgdense.layout import LARGE_BYTES, Layout, resized
from mgdense.ops import sorting, views
from mgdense.ops.elementwise import cast, ufunc
from mgdense.ops.fibers import Fibers, by_block, fibers_of, order_keys, ordered
from mgdense.ops.reductions import checked_axis, checked_count
from mgdense.runtime.base import Runtime

_FAN_IN = 8


def topk(runtime: Runtime, node: Node, k: Any, axis: Any, largest: Any) -> tuple[Node, Node]:
    axis = checked_axis(node, axis)
    if (k := checked_count(evaluator.known_values(runtime, k), "k")) > node.shape[axis]:
        raise ShapeError(
            f"k must be from 0 to {node.shape[axis]}, the length of axis {axis} of shape "
            f"{node.shape}, got {k}"
        )
    fibers = fibers_of(ordered(node), axis)
    if fibers.are_split and k * _FAN_IN > fibers.length and node.nbytes > LARGE_BYTES:
        return _by_sorting(runtime, node, k, axis, bool(largest))
    values, positions = _merged(fibers, k, bool(largest))
    return cast(fibers.restored(values), node.dtype), fibers.restored(positions)


def _merged(fibers: Fibers, k: int, largest: bool) -> tuple[Node, Node]:
    axis, routine = fibers.axis, routines.Top(fibers.axis, largest)
    values, origins = fibers.matrix, None
    while True:
        layout = values.layout
        if layout.axis == axis:
            parts = tuple(min(k, size) for size in layout.parts)
            layout = Layout(resized(values.shape, axis, sum(parts)), axis, parts)
        else:
            layout = fibers.like(values).layout(k)
        values, positions = by_block(routine, values, [], layout, values.dtype, INT64)
        origins = positions if origins is None else _traced(origins, positions, axis)
        if not fibers.like(values).are_split:
            return values, origins
        values, origins = (views.relayout(x, _in_groups(x, axis)) for x in (values, origins))


def _in_groups(candidates: Node, axis: int) -> Layout:
    """Neighbouring blocks together, so that among equal values the earlier stays first."""
    parts = candidates.layout.parts
    groups = tuple(sum(parts[n : n + _FAN_IN]) for n in range(0, len(parts), _FAN_IN))
    return Layout(candidates.shape, axis, groups) if groups[1:] else Layout(candidates.shape)


def _traced(origins: Node, positions: Node, axis: int) -> Node:
    routine = routines.TakeAlong(axis, from_start=True)
    return by_block(routine, origins, [positions], positions.layout, INT64)[0]


def _by_sorting(
    runtime: Runtime, node: Node, k: int, axis: int, largest: bool
) -> tuple[Node, Node]:
    """For so large a `k` that the merges would bring most of the array to one worker."""
    keys = ufunc("invert", order_keys(node)) if largest else node
    positions = views.part(sorting.argsort(runtime, keys, axis), axis, range(k))
    return sorting.take_along_axis(runtime, node, positions, axis), positions
