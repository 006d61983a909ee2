"""Turns the key of `X[key]` into a window and a list or mask, and checks it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from mgdense.errors import BoundsError, ShapeError
from mgdense.expr.dtypes import BOOL, INT32, INT64, DType, HostArray
from mgdense.expr.nodes import Node
from mgdense.expr.window import Axis, Window
from mgdense.ops.creation import local
from mgdense.ops.elementwise import as_node


class Index(NamedTuple):
    """A parsed key: a window and then a list or mask along one axis, or else a matrix mask."""

    window: Window | None
    listed: tuple[int, Node] | None
    flags: Node | None = None

    @property
    def is_basic(self) -> bool:
        return self.listed is None and self.flags is None


def parse(node: Node, given: Sequence[Any]) -> Index:
    """Parses a key's entries. An array of no dimensions among them must have been evaluated."""
    items = [*map(checked_item, given)]
    kinds = [*map(type, items)]
    if has_list := Node in kinds:
        if any(isinstance(x, Node) and x.ndim == 2 and x.dtype.kind == "i" for x in items):
            raise IndexError("a list of positions must have 1 dimension, got 2; flatten it")
        if len(items) == 1 and items[0].ndim == 2 and node.ndim:
            return Index(None, None, items[0])
    used = len(items) - kinds.count(NoneType) - (ellipses := kinds.count(EllipsisType))
    if used > node.ndim or ellipses > 1:
        raise IndexError(f"too many indices for an array of shape {node.shape}: {used}")
    picking = [place for place, kind in enumerate(kinds) if kind in (int, Node)] if has_list else ()
    if picking and picking[-1] - picking[0] >= len(picking):
        # NumPy puts the list's axis first if anything separates the list from an integer.
        items = [items[place] for place in picking] + [None] * kinds.count(NoneType)
    else:
        place = kinds.index(EllipsisType) if ellipses else len(items)
        items[place : place + 1] = [slice(None)] * (node.ndim - used)
    return _index(node, items)


def checked_item(item: Any) -> Any:
    """One entry of a key as an integer, a slice, a node, `None` or `...`."""
    if isinstance(item, np.ndarray) and item.dtype.kind == "u":
        if item.size and (largest := int(item.max())) >= 2**63:  # it would wrap to a negative one
            raise BoundsError(f"index {largest} is out of range for any array")
        item = item.astype(INT64)
    if item is None or item is ... or isinstance(item, slice | Node):
        return item
    if type(item) is np.ndarray and item.ndim == 1 and item.dtype in (INT32, INT64):
        return local(item)  # no copy yet, since a list is checked and copied during the call
    if isinstance(item, list | tuple | range) or np.ndim(item):
        return as_node(item, None if len(item) or hasattr(item, "dtype") else INT64)
    if isinstance(item, bool | np.bool_) or not hasattr(item, "__index__"):
        raise IndexError(
            f"an index must be an integer, a slice, None, a list or a mask, got {item!r}"
        )
    return operator.index(item)


def _index(node: Node, items: list[Any]) -> Index:
    shape: list[int] = []
    axes: list[Axis] = []
    listed = None
    for item in items:
        if item is None:
            shape.append(1)
            continue
        length = node.shape[len(axes)]
        if isinstance(item, int):
            check_index(item, node, len(axes))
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
    is_all = tuple(shape) == node.shape and axes == [(0, 1, 0), (0, 1, 1)][: node.ndim]
    return Index(None if is_all else Window(tuple(shape), tuple(axes)), listed)


def is_everything(key: Any) -> bool:
    return all(
        item is ... or (isinstance(item, slice) and item.start is item.stop is item.step is None)
        for item in entries(key)
    )


def entries(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def column_window(node: Node, start: int, stop: int | None) -> Window:
    """The window of `col_ref(start)` or, with a `stop`, of `col_slice(start, stop)`."""
    if node.ndim != 2:
        raise ShapeError(f"only a matrix has columns, got shape {node.shape}")
    rows, cols = node.shape
    if stop is None:
        check_index(start, node, 1)
        return Window((rows,), (Axis(0, 1, 0), Axis(start % cols, 0, None)))
    first, last = (bound + cols if bound < 0 else bound for bound in (start, stop))
    if not 0 <= first <= last <= cols:
        raise BoundsError(
            f"col_slice({start}, {stop}) does not fit shape {node.shape}; "
            f"it needs 0 <= start <= stop <= {cols}"
        )
    return Window.onto((range(rows), range(first, last)))


def check_index(index: int, node: Node, axis: int) -> None:
    if not -node.shape[axis] <= index < node.shape[axis]:
        raise BoundsError(f"index {index} is out of range for axis {axis} of shape {node.shape}")


def check_integers(dtype: DType) -> None:
    if dtype.kind != "i":
        raise IndexError(f"a list of indices must hold integers or bools, got {dtype}")


def checked_picks(picks: HostArray, node: Node, axis: int) -> HostArray:
    """A copy of a list, in int64 and with nothing negative."""
    check_integers(picks.dtype)
    extremes = (int(picks.min()), int(picks.max())) if picks.size else ()
    for extreme in extremes:
        check_index(extreme, node, axis)
    picks = picks.astype(INT64)
    if extremes and extremes[0] < 0:
        picks[picks < 0] += node.shape[axis]
    return picks


def _check_bool(mask: Node, name: str) -> None:
    if mask.dtype != BOOL:
        raise TypeError(f"{name} needs bool values, got {mask.dtype}; compare them, as in x != 0")


def check_flags(flags: Node, values: Node, name: str) -> None:
    _check_bool(flags, name)
    if flags.shape != values.shape:
        raise ShapeError(
            f"{name}: the mask has shape {flags.shape} and the array {values.shape}; "
            "it needs one entry for each element"
        )


def check_mask_length(mask: Node, array: Node, axis: int, name: str) -> None:
    _check_bool(mask, name)
    if array.ndim <= axis or mask.shape != (array.shape[axis],):
        raise BoundsError(
            f"{name}: the mask has shape {mask.shape} and the array {array.shape}; "
            f"it must be a vector with one entry for each {'column' if axis else 'row'}"
        )
