"""`X[key]`."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from mgdense.errors import ShapeError
from mgdense.expr.dtypes import INT64
from mgdense.expr.nodes import Node
from mgdense.expr.window import Axis, Window
from mgdense.ops import compaction, views
from mgdense.ops.elementwise import as_node
from mgdense.runtime.base import Runtime


def getitem(runtime: Runtime, node: Node, key: Any) -> Node:
    items = normalized(node, key)
    if len(items) == 1 and isinstance(items[0], Node) and items[0].ndim == 2:
        return compaction.select(runtime, items[0], node, "X[mask]")
    window, listed = basic_window(node, items)
    result = node if window is None else views.view(node, window)
    if listed is None:
        return result
    dim, index = listed
    return compaction.compress(runtime, index, [result], dim, "X[mask]")[0]


def normalized(node: Node, key: Any) -> list[Any]:
    """The key as integers, slices, `None` and nodes, with one entry for each axis."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    if len(items) == 1 and isinstance(items[0], Node) and items[0].ndim == node.ndim == 2:
        return items
    used = sum(item is not None and item is not ... for item in items)
    ellipses = [place for place, item in enumerate(items) if item is ...]
    if used > node.ndim or len(ellipses) > 1:
        raise IndexError(f"too many indices for an array of shape {node.shape}: {used}")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * (node.ndim - used)
    return items


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice | Node):
        return item
    if isinstance(item, list | tuple | range) or np.ndim(item):
        return as_node(item, None if len(item) or hasattr(item, "dtype") else INT64)
    if isinstance(item, bool | np.bool_) or not hasattr(item, "__index__"):
        raise IndexError(
            f"an index must be an integer, a slice, None, a list or a mask, got {item!r}"
        )
    return operator.index(item)


def basic_window(node: Node, items: list[Any]) -> tuple[Window | None, tuple[int, Node] | None]:
    """The view that the integers and slices ask for, and the one list or mask with its axis."""
    shape: list[int] = []
    axes: list[Axis] = []
    listed = None
    for item in items:
        if item is None:
            shape.append(1)
            continue
        length = node.shape[len(axes)]
        if isinstance(item, int):
            if not -length <= item < length:
                raise IndexError(
                    f"index {item} is out of range for axis {len(axes)} of shape {node.shape}"
                )
            axes.append(Axis(item % length, 0, None))
            continue
        if isinstance(item, Node):
            if listed is not None or item.ndim != 1:
                raise IndexError(
                    "only one axis at a time takes a list or mask: use X[rows][:, cols]"
                )
            listed, item = (len(shape), item), slice(None)
        span = range(length)[item]
        axes.append(Axis(span.start if span else 0, span.step if len(span) > 1 else 1, len(shape)))
        shape.append(len(span))
    if len(shape) > 2:
        raise ShapeError(
            f"the index would give shape {tuple(shape)}; arrays have at most 2 dimensions"
        )
    identity = tuple(shape) == node.shape and all(
        axis == (0, 1, dim) for dim, axis in enumerate(axes)
    )
    return None if identity else Window(tuple(shape), tuple(axes)), listed
