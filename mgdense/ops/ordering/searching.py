"""Searches in a sorted vector, which goes to every worker unless the values are fewer."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.backends.block_primitives import ordering
from mgdense.errors import ShapeError
from mgdense.expr.dtypes import INT64, TYPES, DType, HostArray
from mgdense.expr.nodes import Node
from mgdense.ops import creation, views
from mgdense.ops.elementwise import Operand, as_node, cast, common_type, ufunc
from mgdense.ops.ordering.by_block import (
    by_block,
    elements_of,
    merge_partials,
    order_keys,
    partials,
    replicate,
)
from mgdense.ops.reductions import reduction
from mgdense.ops.shapes import reshaping


def search(ascending: Node, values: Node, side: ordering.Side, dtype: DType = INT64) -> Node:
    """For each value, how many of the sorted ones are on that side of it."""
    if not (ascending.size and values.size):
        return creation.constant(0, dtype, values.layout)
    common = common_type(ascending, values)
    ascending, values = (order_keys(cast(x, common)) for x in (ascending, values))
    if ascending.size <= values.size * ascending.layout.n_blocks:
        matrix, _, restore = elements_of(values)
        tables = [replicate(ascending)]
        return restore(by_block(ordering.Search(side), matrix, tables, matrix.layout, dtype)[0])
    tables = [replicate(reshaping.ravel(values))]
    shares = partials(ordering.Locate(side), views.as_row(ascending), tables, values.size, INT64)
    return cast(merge_partials(shares, values.shape), dtype)


def digitize(x: Operand, bins: Any, right: bool = False) -> Node:
    edges = creation.host_array(bins)
    if edges.ndim != 1:
        raise ShapeError(f"bins must be a vector of edges, got shape {edges.shape}")
    side: ordering.Side = "left" if right else "right"
    if ((edges[1:] >= edges[:-1]) | (edges != edges)[1:]).all():
        return search(as_node(edges), as_node(x), side)
    if (edges[1:] <= edges[:-1]).all():
        return ufunc("subtract", len(edges), search(as_node(edges[::-1]), as_node(x), side))
    raise ValueError(f"bins must rise or fall throughout, got {np.array2string(edges)}; sort them")


def next_up(values: HostArray) -> HostArray:
    """The next larger value of the same type, for each value that has one."""
    if TYPES[values.dtype].is_real:
        with np.errstate(all="ignore"):
            return np.nextafter(values[values < np.inf], np.inf)
    return np.asarray(values[values < np.iinfo(values.dtype).max] + 1)


def count_between(values: Node, edges: HostArray) -> Node:
    """How many values have 0, 1, ... of the edges at or below them. NaN is left out."""
    if not edges.size:
        return reshaping.reshape(reduction("sum", ufunc("equal", values, values)), 1)
    matrix, size = elements_of(values).matrix, len(edges) + 1
    shares = partials(ordering.CountBins(), matrix, [creation.local(edges)], size, INT64)
    return merge_partials(shares, (size,))
