"""`X[key]`."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from mgdense.arrays.columns import checks, names
from mgdense.arrays.columns.names import Names
from mgdense.eager.indexing import compaction
from mgdense.errors import BoundsError, ShapeError
from mgdense.evaluation.evaluator import compute
from mgdense.expr.dtypes import BOOL, INT32, INT64
from mgdense.expr.nodes import Node
from mgdense.expr.window import Axis, Window
from mgdense.ops import views
from mgdense.ops.creation import local
from mgdense.ops.elementwise import as_node, cast, clip, ufunc
from mgdense.ops.indexing import gathering, slicing
from mgdense.ops.indexing.gathering import check_index
from mgdense.ops.reductions import checked_axis
from mgdense.ops.shapes import reshaping
from mgdense.ops.unsupported import no_out
from mgdense.runtime.base import Runtime


class Index(NamedTuple):
    """A key, as a view and then a list or mask along one of its axes, or as a matrix of flags."""

    window: Window | None
    listed: tuple[int, Node] | None
    flags: Node | None = None

    @property
    def is_basic(self) -> bool:
        return self.listed is None and self.flags is None


def resolved(runtime: Runtime, node: Node, key: Any) -> Index:
    items = _normalized(runtime, node, key)
    if len(items) == 1 and isinstance(items[0], Node) and items[0].ndim == 2:
        return Index(None, None, items[0])
    return _index(node, items)


def getitem(
    runtime: Runtime, node: Node, named: Names | None, key: Index
) -> tuple[Node, Names | None]:
    """`node[key]`, and what is left of its names."""
    window, listed, flags = key
    if flags is not None:
        return compaction.select(runtime, flags, node, "X[mask]"), None
    result, named = (
        node if window is None else slicing.sliced(node, window),
        names.viewed(named, window),
    )
    if listed is None:
        return result, named
    dim, index = listed
    if index.dtype != BOOL:
        if not names.lie_along(named, dim, result.ndim):
            return gathering.gather(runtime, result, index, dim), named
        picks = gathering.checked_picks(gathering.listed(runtime, index), result, dim)
        return gathering.take(result, picks, dim), names.picked(named, picks, dim, result.ndim)
    if names.lie_along(named, dim, result.ndim):
        compaction.check_mask_length(index, result, dim, "X[mask]")
        (mask,) = compute(runtime, [index])  # once, for the names and the values alike
        index, named = local(mask), names.picked(named, mask, dim, result.ndim)
    return compaction.compress(runtime, index, [result], dim, "X[mask]")[0], named


def names_left(runtime: Runtime, node: Node, named: Names, key: Index) -> Names | None:
    """The names of `node[key]`, which is not made."""
    left = None if key.flags else names.viewed(named, key.window)
    if key.listed is None or not _picks_names(node, left, key):
        return left
    part, (dim, index) = views.view(node, key.window) if key.window else node, key.listed
    picks = gathering.listed(runtime, index)
    if index.dtype == BOOL:
        compaction.check_mask_length(index, part, dim, "X[mask]")
    else:
        picks = gathering.checked_picks(picks, part, dim)
    return names.picked(left, picks, dim, part.ndim)


def check_mask_names(node: Node, named: Names, key: Index, given: Any) -> None:
    """For a mask that was made from another table, as in `X[:, Y.std(axis=0) > 0]`."""
    for mask in (x for x in _entries(given) if getattr(x, "dtype", None) is BOOL):
        if key.flags:
            checks.check_names(named, checks.claimed(mask))
        elif (left := names.viewed(named, key.window)) and _picks_names(node, left, key):
            checks.check_names(Names(left.labels), checks.claimed(mask))


def _picks_names(node: Node, left: Names | None, key: Index) -> bool:
    ndim = len((key.window or node).shape)
    return key.listed is not None and names.lie_along(left, key.listed[0], ndim)


def is_everything(key: Any) -> bool:
    """Whether the key is `:`, `...` or a tuple of those."""
    return all(
        item is ... or (isinstance(item, slice) and item.start is item.stop is item.step is None)
        for item in _entries(key)
    )


def has_ellipsis(key: Any) -> bool:
    return any(item is ... for item in _entries(key))


def _entries(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def take(
    runtime: Runtime, a: Node, indices: Any, axis: Any = None, out: None = None, mode: str = "raise"
) -> Node:
    """As `np.take`."""
    no_out(out)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', got {mode!r}")
    a, axis = (reshaping.ravel(a), 0) if axis is None else (a, checked_axis(a, axis))
    index = as_node(item := _item(runtime, indices))
    index = cast(index, INT64) if index.dtype == BOOL else index
    if mode != "raise" and index.dtype.kind == "i" and (length := np.int64(a.shape[axis])):
        index = ufunc("remainder", index, length) if mode == "wrap" else clip(index, 0, length - 1)
    shape = (*a.shape[:axis], *index.shape, *a.shape[axis + 1 :])
    if len(shape) > 2:
        raise ShapeError(f"take would give shape {shape}; arrays have at most 2 dimensions")
    listed = reshaping.ravel(index) if isinstance(item, Node) else index
    taken = getitem(runtime, a, None, resolved(runtime, a, (*[slice(None)] * axis, listed)))[0]
    return reshaping.reshape(taken, shape)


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


def _normalized(runtime: Runtime, node: Node, key: Any) -> list[Any]:
    """The key as integers, slices, `None` and nodes, with one entry for each axis."""
    items = [_item(runtime, item) for item in _entries(key)]
    if any(isinstance(x, Node) and x.ndim == 2 and x.dtype.kind == "i" for x in items):
        raise IndexError("a list of positions must have 1 dimension, got 2; flatten it")
    if len(items) == 1 and isinstance(items[0], Node) and items[0].ndim == node.ndim == 2:
        return items
    used = sum(item is not None and item is not ... for item in items)
    ellipses = [place for place, item in enumerate(items) if item is ...]
    if used > node.ndim or len(ellipses) > 1:
        raise IndexError(f"too many indices for an array of shape {node.shape}: {used}")
    picking = [place for place, item in enumerate(items) if isinstance(item, int | Node)]
    is_listed = any(isinstance(item, Node) for item in items)
    if is_listed and picking[-1] - picking[0] >= len(picking):
        # NumPy puts the list's axis first if anything parts it from an integer.
        return [items[place] for place in picking] + [item for item in items if item is None]
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * (node.ndim - used)
    return items


def _item(runtime: Runtime, item: Any) -> Any:
    if isinstance(item, Node) and not item.ndim:
        item = compute(runtime, [item])[0][()]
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
    identity = tuple(shape) == node.shape and all(
        axis == (0, 1, dim) for dim, axis in enumerate(axes)
    )
    return Index(None if identity else Window(tuple(shape), tuple(axes)), listed)
