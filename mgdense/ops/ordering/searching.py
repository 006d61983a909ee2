"""Where values fall among sorted ones, which go to every worker unless the values are fewer."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.backends.block_primitives import ordering
from mgdense.eager.ordering import sorting
from mgdense.errors import ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import BOOL, INT64, DType
from mgdense.expr.nodes import Node
from mgdense.ops import creation, views
from mgdense.ops.elementwise import Operand, as_node, cast, common_type, ufunc
from mgdense.ops.indexing import gathering
from mgdense.ops.ordering.by_block import (
    by_block,
    elements_of,
    merged,
    order_keys,
    partials,
    replicated,
)
from mgdense.ops.shapes import reshaping
from mgdense.runtime.base import Runtime


def searchsorted(
    runtime: Runtime, a: Operand, v: Operand, side: Any = "left", sorter: Operand = None
) -> Node:
    if not isinstance(side, str) or side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', got {side!r}")
    if (ascending := as_node(a)).ndim != 1:
        raise ShapeError(f"searchsorted needs a sorted vector first, got shape {ascending.shape}")
    if sorter is not None:
        if (order := as_node(sorter)).shape != ascending.shape:
            raise ShapeError(f"sorter needs shape {ascending.shape}, got {order.shape}")
        ascending = gathering.gather(runtime, ascending, order, 0)
    return counted(ascending, as_node(v), "left" if side == "left" else "right")


def counted(ascending: Node, values: Node, side: ordering.Side, dtype: DType = INT64) -> Node:
    """For each value, how many of the sorted ones are on that side of it."""
    if not (ascending.size and values.size):
        return creation.constant(0, dtype, values.layout)
    common = common_type(ascending, values)
    ascending, values = (order_keys(cast(x, common)) for x in (ascending, values))
    if ascending.size <= values.size * ascending.layout.n_blocks:
        matrix, _, restored = elements_of(values)
        tables = [replicated(ascending)]
        return restored(by_block(ordering.Search(side), matrix, tables, matrix.layout, dtype)[0])
    tables = [replicated(reshaping.ravel(values))]
    shares = partials(ordering.Locate(side), views.as_row(ascending), tables, values.size, INT64)
    return cast(merged(shares, values.shape), dtype)


def digitize(runtime: Runtime, x: Operand, bins: Any, right: bool = False) -> Node:
    edges = creation.host_array(evaluator.known_values(runtime, bins))
    if edges.ndim != 1:
        raise ShapeError(f"bins must be a vector of edges, got shape {edges.shape}")
    side: ordering.Side = "left" if right else "right"
    if ((edges[1:] >= edges[:-1]) | (edges != edges)[1:]).all():
        return counted(as_node(edges), as_node(x), side)
    if (edges[1:] <= edges[:-1]).all():
        return ufunc("subtract", len(edges), counted(as_node(edges[::-1]), as_node(x), side))
    raise ValueError(f"bins must rise or fall throughout, got {np.array2string(edges)}; sort them")


def isin(
    runtime: Runtime,
    element: Operand,
    test_elements: Operand,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Node:
    if kind not in (None, "sort", "table"):
        raise ValueError(f"kind must be None, 'sort' or 'table', got {kind!r}")
    if isinstance(test_elements, set | frozenset):
        test_elements = list(test_elements)
    values, wanted = as_node(element), sorting.sort(runtime, as_node(test_elements), None)
    found = counted(wanted, values, "equal", BOOL)
    found = ufunc("logical_and", found, ufunc("equal", values, values))  # NaN is in no set
    return ufunc("logical_not", found) if invert else found
