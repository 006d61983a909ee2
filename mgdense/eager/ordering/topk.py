"""Top-k: each block gives its own best, and those merge in a tree."""

from __future__ import annotations

from typing import Any

from mgdense.backends.block_primitives import ordering
from mgdense.eager.ordering import sorting
from mgdense.errors import ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import INT64
from mgdense.expr.nodes import Node
from mgdense.layout import Layout, resized
from mgdense.ops import views
from mgdense.ops.arguments import checked_axis, checked_count
from mgdense.ops.elementwise import cast, ufunc
from mgdense.ops.ordering.by_block import Lines, as_sortable, by_block, lines_of, order_keys
from mgdense.runtime.base import Runtime


def select_topk(runtime: Runtime, node: Node, axis: Any, k: Any, largest: Any) -> tuple[Node, Node]:
    axis = checked_axis(node, axis)
    if (k := checked_count(evaluator.known_values(runtime, k), "k")) > node.shape[axis]:
        raise ShapeError(
            f"k must be from 0 to {node.shape[axis]}, the length of axis {axis} of shape "
            f"{node.shape}, got {k}"
        )
    lines, tuning = lines_of(as_sortable(node), axis), runtime.tuning
    is_large = k * tuning.topk_fan_in > lines.length and node.nbytes > tuning.sorted_bytes
    if lines.are_split and is_large:  # merges would bring most values to one worker, so it sorts
        keys = ufunc("invert", order_keys(node)) if largest else node
        positions = views.part(sorting.argsort(runtime, keys, axis), axis, range(k))
        return sorting.take_along_axis(runtime, node, positions, axis), positions
    values, positions = _best(lines, k, bool(largest))
    values, positions = merge_candidates(lines._replace(matrix=values), positions, k, bool(largest))
    return cast(lines.restore(values), node.dtype), lines.restore(positions)


def _best(lines: Lines, k: int, largest: bool) -> list[Node]:
    """Each block's best values, and their positions."""
    axis, matrix = lines.axis, lines.matrix
    if matrix.layout.axis != axis:
        layout = lines.layout(k)
    else:
        parts = tuple(min(k, size) for size in matrix.layout.parts)
        layout = Layout(resized(matrix.shape, axis, sum(parts)), axis, parts)
    return by_block(ordering.Topk(axis, largest), matrix, [], layout, matrix.dtype, INT64)


def merge_candidates(candidates: Lines, origins: Node, k: int, largest: bool) -> tuple[Node, Node]:
    """The best of all the blocks' sorted candidates, and where those came from."""
    axis, values = candidates.axis, candidates.matrix
    while candidates._replace(matrix=values).are_split:
        values, origins = (views.relayout(x, _in_groups(x, axis)) for x in (values, origins))
        values, positions = _best(candidates._replace(matrix=values), k, largest)
        take = ordering.TakeAlong(axis, from_start=True)
        (origins,) = by_block(take, origins, [positions], positions.layout, INT64)
    return values, origins


def _in_groups(candidates: Node, axis: int) -> Layout:
    """A layout that joins neighbouring blocks, so that the earlier of equal values wins."""
    parts, fan_in = candidates.layout.parts, candidates.tuning.topk_fan_in
    groups = tuple(sum(parts[n : n + fan_in]) for n in range(0, len(parts), fan_in))
    return Layout(candidates.shape, axis, groups) if groups[1:] else Layout(candidates.shape)
