"""A user's function of each block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mgdense.errors import ShapeError
from mgdense.expr.dtypes import DType
from mgdense.expr.nodes import Node
from mgdense.layout import by_rows
from mgdense.ops import views
from mgdense.ops.arguments import check_same_rows
from mgdense.ops.elementwise import Operand, as_node
from mgdense.primitives.by_block import MapBlocks


def map_blocks(node: Node, function: Callable[[Any], Any], dtype: DType | None) -> Node:
    if not callable(function):
        raise TypeError(f"map_blocks takes a function of one block, got {function!r}")
    op = MapBlocks((node,), function, dtype is not None, "map_blocks")
    return Node(node.layout, node.dtype if dtype is None else dtype, op)


def map_rows(
    node: Node,
    function: Callable[..., Any],
    others: Sequence[Operand],
    width: Any,
    dtype: DType | None,
) -> Node:
    if not callable(function):
        raise TypeError(f"map_rows takes a function first, got {function!r}")
    if width is not None and (not hasattr(width, "__index__") or width is True or width < 0):
        raise ShapeError(f"width must be a number of columns, or None for a vector, got {width!r}")
    operands = [node, *map(as_node, others)]
    check_same_rows(operands, "map_rows", "; close over any other value")
    # The blocks of the largest partitioned operand stay where they are.
    rows = by_rows(max(operands, key=lambda x: (x.layout.axis is not None, x.nbytes)).layout)
    args = tuple(
        views.relayout(x, replace(rows, shape=x.shape, order=x.layout.order)) for x in operands
    )
    shape = node.shape[:1] if width is None else (node.shape[0], width.__index__())
    op = MapBlocks(args, function, dtype is not None, "map_rows")
    layout = replace(rows, shape=shape, order=node.layout.order)
    return Node(layout, node.dtype if dtype is None else dtype, op)
