"""Stable sorts, and searches in sorted vectors.

A vector in several blocks is cut at exact splitters, and exchanged once.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mgdense.backends.block_primitives import ordering
from mgdense.eager.indexing import indexing
from mgdense.errors import ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import BOOL, INT64, DType, HostArray
from mgdense.expr.nodes import Node
from mgdense.layout import Layout, even_parts, resized
from mgdense.ops import creation, views
from mgdense.ops.arguments import check_choice, checked_axis
from mgdense.ops.elementwise import Operand, as_node, cast, common_type, ufunc
from mgdense.ops.indexing import gathering
from mgdense.ops.ordering.by_block import (
    as_sortable,
    by_block,
    elements_of,
    lines_of,
    merge_partials,
    order_keys,
    partials,
)
from mgdense.ops.ordering.ranks import at_ranks
from mgdense.ops.shapes import joining, reshaping
from mgdense.runtime.base import Runtime

_KINDS = (None, "stable", "quicksort", "mergesort", "heapsort")


def numpy_sort(
    gives_order: bool,
    runtime: Runtime,
    a: Node,
    axis: Any = -1,
    kind: Any = None,
    order: None = None,
    *,
    stable: Any = None,
) -> Node:
    if order is not None:
        raise ValueError(f"arrays have no fields, got order={order!r}; use X[np.argsort(X[name])]")
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {_KINDS}, got {kind!r}; every sort is stable")
    return (argsort if gives_order else sort)(runtime, a, axis)


def sort(runtime: Runtime, node: Node, axis: Any = -1) -> Node:
    return cast(_sort_lines(runtime, as_sortable(node), axis, False), node.dtype)


def argsort(runtime: Runtime, node: Node, axis: Any = -1) -> Node:
    return _sort_lines(runtime, order_keys(node), axis, True)


def _sort_lines(runtime: Runtime, node: Node, axis: Any, gives_order: bool) -> Node:
    lines = lines_of(node, axis)
    matrix, blocks = lines.matrix, lines.matrix.layout.n_blocks
    if not lines.are_split:
        return lines.restore(_within_blocks(matrix, lines.axis, gives_order))
    # An exchange has a piece for each pair of blocks, so small ones are joined first.
    sorters = min(blocks, -(-lines.length * matrix.dtype.itemsize // runtime.tuning.sorted_bytes))
    if sorters < 2 or not lines.count or 2 * (lines.count - 1) >= sorters:
        result = _within_blocks(lines.unsplit().matrix, lines.axis, gives_order)
        even = Layout(matrix.shape, lines.axis, even_parts(lines.length, blocks))
        return lines.restore(views.relayout(result, even if lines.count == 1 else matrix.layout))
    # Whole lines would leave most workers idle, or not fit one.
    rows = lines.matrix if lines.axis else views.transpose(lines.matrix)
    each = [views.part(rows, 0, range(n, n + 1)) for n in range(lines.count)]
    each = [_across_blocks(runtime, row, sorters, gives_order) for row in each]
    result = joining.concatenate(each) if each[1:] else each[0]
    return lines.restore(result if lines.axis else views.transpose(result))


def _within_blocks(matrix: Node, axis: int, gives_order: bool) -> Node:
    if gives_order:
        return by_block(ordering.Argsort(axis), matrix, [], matrix.layout, INT64)[0]
    return by_block(ordering.Sort(axis), matrix, [], matrix.layout, matrix.dtype)[0]


def _take_within_blocks(row: Node, order: Node) -> Node:
    return by_block(ordering.TakeAlong(1), row, [order], row.layout, row.dtype)[0]


def _across_blocks(runtime: Runtime, row: Node, sorters: int, gives_order: bool) -> Node:
    """Sorts a matrix of one row: each block is sorted and cut, and matching pieces merge."""
    target, final = (
        Layout(row.shape, 1, even_parts(row.size, n)) for n in (sorters, row.layout.n_blocks)
    )
    row = row if target is final else views.relayout(row, target)
    roots = [_within_blocks(row, 1, gives_order)]
    if gives_order:
        roots = [_take_within_blocks(x, roots[0]) for x in (row, creation.positions(row.layout))]
    runs, *origins = evaluator.persist_all(runtime, roots)
    cuts = _cuts(runtime, runs, target.offsets)
    result = _within_blocks(_exchange(runs, cuts, target), 1, gives_order)
    if gives_order:
        result = _take_within_blocks(_exchange(origins[0], cuts, target), result)
    return evaluator.persist(runtime, views.relayout(result, final))


def _cuts(runtime: Runtime, runs: Node, offsets: Sequence[int]) -> HostArray:
    """For each sorted block, how many of its values rank below each offset.

    Values equal to a splitter go in the order of their blocks, which keeps the sort stable and the
    result's blocks even.
    """
    wanted, keys = np.array([offsets[1:-1]]), order_keys(runs)
    ranks = creation.local(np.minimum(wanted, runs.size - 1))
    splitters = views.replicate(at_ranks(keys, 1, ranks))
    locates = (ordering.Locate("left"), ordering.Locate("equal"))
    counts = [partials(locate, keys, [splitters], wanted.size, INT64) for locate in locates]
    below, equal = evaluator.compute(runtime, counts)
    earlier = np.cumsum(equal, axis=0) - equal
    inner = below + np.clip(wanted - below.sum(axis=0) - earlier, 0, equal)
    return np.column_stack([np.zeros(len(inner), INT64), inner, runs.layout.parts])


def _exchange(runs: Node, cuts: HostArray, target: Layout) -> Node:
    places = (cuts + np.array(runs.layout.offsets[:-1])[:, None]).T.tolist()
    spans = (range(*ends) for pair in pairwise(places) for ends in zip(*pair, strict=True))
    return joining.in_layout([views.part(runs, 1, span) for span in spans if span], 1, target)


def take_along_axis(runtime: Runtime, arr: Operand, indices: Operand, axis: Any = -1) -> Node:
    node, index = as_node(arr), as_node(indices)
    if axis is None:
        node, axis = reshaping.ravel(node), 0
    axis = checked_axis(node, axis)
    if index.dtype.kind != "i":
        raise IndexError(f"take_along_axis needs integer indices, got {index.dtype}")
    others = {resized(x.shape, axis, 1) for x in (node, index)} - {(1,) * node.ndim}
    if index.ndim != node.ndim or len(others) > 1:
        raise ShapeError(
            f"take_along_axis: indices of shape {index.shape} do not fit shape {node.shape}; "
            f"they need as many dimensions, and only axis {axis} may differ"
        )
    if node.ndim == 1:
        return indexing.gather(runtime, node, index, 0)
    if others:
        (shape,) = others
        node, index = (
            views.broadcast(x, resized(shape, axis, x.shape[axis])) for x in (node, index)
        )
    if index.size:
        index, _ = indexing.in_range(runtime, index, node, axis)
    lines = lines_of(as_sortable(node), axis)
    if lines.are_split and index.size:  # then only what is listed moves
        return _through_flat_index(node, index, axis)
    table = lines.align(lines.restore(index), 1 - lines.axis)
    layout = lines.unsplit().layout(index.shape[axis])
    take = ordering.TakeAlong(lines.axis)
    (taken,) = by_block(take, lines.matrix, [table], layout, lines.matrix.dtype)
    return cast(lines.restore(taken), node.dtype)


def _through_flat_index(node: Node, index: Node, axis: int) -> Node:
    """Gathers from the flattened array. It is split along `axis`, so flattening moves nothing."""
    if axis:
        node, index = views.transpose(node), views.transpose(index)
    width = node.shape[1]
    columns = views.as_row(creation.positions(Layout((width,), 0, (width,))))
    flat = reshaping.ravel(ufunc("add", ufunc("multiply", index, width), columns))
    taken = reshaping.reshape(gathering.lookup(reshaping.ravel(node), flat, 0), index.shape)
    return views.transpose(taken) if axis else taken


def search(ascending: Node, values: Node, side: ordering.Side, dtype: DType = INT64) -> Node:
    """For each value, how many of the sorted ones are on that side of it.

    The sorted vector goes to every worker, unless the values are fewer.
    """
    if not (ascending.size and values.size):
        return creation.constant(0, dtype, values.layout)
    common = common_type(ascending, values)
    ascending, values = (order_keys(cast(x, common)) for x in (ascending, values))
    if ascending.size <= values.size * ascending.layout.n_blocks:
        matrix, _, restore = elements_of(values)
        tables = [views.replicate(ascending)]
        return restore(by_block(ordering.Search(side), matrix, tables, matrix.layout, dtype)[0])
    tables = [views.replicate(reshaping.ravel(values))]
    shares = partials(ordering.Locate(side), views.as_row(ascending), tables, values.size, INT64)
    return cast(merge_partials(shares, values.shape), dtype)


def digitize(runtime: Runtime, x: Operand, bins: Any, right: bool = False) -> Node:
    edges = creation.host_array(evaluator.known_values(runtime, bins))
    if edges.ndim != 1:
        raise ShapeError(f"bins must be a vector of edges, got shape {edges.shape}")
    side: ordering.Side = "left" if right else "right"
    if ((edges[1:] >= edges[:-1]) | (edges != edges)[1:]).all():
        return search(as_node(edges), as_node(x), side)
    if (edges[1:] <= edges[:-1]).all():
        return ufunc("subtract", len(edges), search(as_node(edges[::-1]), as_node(x), side))
    raise ValueError(f"bins must rise or fall throughout, got {np.array2string(edges)}; sort them")


def searchsorted(
    runtime: Runtime, a: Operand, v: Operand, side: Any = "left", sorter: Operand = None
) -> Node:
    check_choice(side, "side", ("left", "right"))
    if (ascending := as_node(a)).ndim != 1:
        raise ShapeError(f"searchsorted needs a sorted vector first, got shape {ascending.shape}")
    if sorter is not None:
        if (order := as_node(sorter)).shape != ascending.shape:
            raise ShapeError(f"sorter needs shape {ascending.shape}, got {order.shape}")
        ascending = indexing.gather(runtime, ascending, order, 0)
    return search(ascending, as_node(v), side)


def isin(
    runtime: Runtime,
    element: Operand,
    test_elements: Operand,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Node:
    check_choice(kind, "kind", (None, "sort", "table"))
    if isinstance(test_elements, set | frozenset):
        test_elements = list(test_elements)
    values, wanted = as_node(element), sort(runtime, as_node(test_elements), None)
    found = search(wanted, values, "equal", BOOL)
    found = ufunc("logical_and", found, ufunc("equal", values, values))  # NaN is in no set
    return ufunc("logical_not", found) if invert else found
