"""`X[key]` and `X[key] = values`. An array in the key is checked, or counted, at the call."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from mgdense.eager.indexing import compaction
from mgdense.errors import ShapeError
from mgdense.evaluation import evaluator
from mgdense.evaluation.evaluator import compute
from mgdense.expr.dtypes import BOOL, INT64, HostArray
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.operations import Local
from mgdense.layout import Layout, even_parts, resized
from mgdense.ops import views
from mgdense.ops.arguments import check_choice, checked_axis, no_out
from mgdense.ops.elementwise import Operand, as_node, cast, clip, ufunc, where
from mgdense.ops.indexing import gathering, keys, slicing, updates
from mgdense.ops.indexing.keys import Index
from mgdense.ops.leaves import reads_files
from mgdense.ops.reductions import reduction
from mgdense.ops.shapes import reshaping
from mgdense.primitives.indexing import Lookup
from mgdense.runtime.base import Runtime


def resolve(runtime: Runtime, node: Node, key: Any) -> Index:
    """Parses a key, after evaluating any array of no dimensions in it."""
    items = [*key] if isinstance(key, tuple) else [key]
    for place, item in enumerate(items):
        if isinstance(item, Node) and not item.ndim:
            items[place] = compute(runtime, [item])[0][()]
    return keys.parse(node, items)


def getitem(runtime: Runtime, node: Node, key: Index) -> Node:
    window, listed, flags = key
    if flags is not None:
        return compaction.select(runtime, flags, node, "X[mask]")
    result = node if window is None else slicing.select_window(node, window)
    if listed is None:
        return result
    axis, index = listed
    if index.dtype == BOOL:
        return compaction.compress(runtime, index, [result], axis, "X[mask]")[0]
    return gather(runtime, result, index, axis)


def take(
    runtime: Runtime, a: Node, indices: Any, axis: Any = None, out: None = None, mode: str = "raise"
) -> Node:
    no_out(out)
    check_choice(mode, "mode", ("raise", "wrap", "clip"))
    a, axis = (reshaping.ravel(a), 0) if axis is None else (a, checked_axis(a, axis))
    if isinstance(indices, Node) and not indices.ndim:
        indices = compute(runtime, [indices])[0][()]
    index = as_node(item := keys.checked_item(indices))
    index = cast(index, INT64) if index.dtype == BOOL else index
    if mode != "raise" and index.dtype.kind == "i" and (length := np.int64(a.shape[axis])):
        index = ufunc("remainder", index, length) if mode == "wrap" else clip(index, 0, length - 1)
    shape = (*a.shape[:axis], *index.shape, *a.shape[axis + 1 :])
    if len(shape) > 2:
        raise ShapeError(f"take would give shape {shape}; arrays have at most 2 dimensions")
    listed = reshaping.ravel(index) if isinstance(item, Node) else index
    taken = getitem(runtime, a, resolve(runtime, a, (*[slice(None)] * axis, listed)))
    return reshaping.reshape(taken, shape)


def gather(runtime: Runtime, node: Node, index: Node, axis: int) -> Node:
    """`node` at the positions in `index`, which are checked now."""
    # A GPU of this process checks and keeps a long list sooner than the host could copy it.
    uploads = (
        runtime.client is None
        and index.nbytes > runtime.tuning.small_bytes
        and not gathering.is_split(node, axis)
    )
    if is_on_client(index) and not uploads:
        picks = keys.checked_picks(index_values(runtime, index), node, axis)
        return gathering.take(node, picks, axis)
    stored, span = checked_index(runtime, index, node, axis)
    if reads_files(node):
        node, stored = views.part(node, axis, span), ufunc("subtract", stored, span.start)
    if is_on_client(index) and node.layout.axis is None:
        layout = replace(node.layout, shape=resized(node.shape, axis, index.size))
        return Node(layout, node.dtype, Lookup((node, stored), axis))
    return gathering.lookup(node, stored, axis)


def checked_index(runtime: Runtime, index: Node, node: Node, axis: int) -> tuple[Node, range]:
    """Checks an index and stores it on the workers. Also returns a range that holds its values."""
    keys.check_integers(index.dtype)
    parts = even_parts(index.size, gathering.index_blocks(node, index, axis))
    return in_range(runtime, views.relayout(index, Layout(index.shape, 0, parts)), node, axis)


def in_range(runtime: Runtime, index: Node, node: Node, axis: int) -> tuple[Node, range]:
    """As `checked_index`, for integers of any shape, which keep their layout."""
    length, given = node.shape[axis], cast(index, INT64)
    # Clipped, so that even a block that is lost and comes back different reads nothing else.
    proper = clip(where(ufunc("less", given, 0), ufunc("add", given, length), given), 0, length - 1)
    roots = [proper, reduction("min", given), reduction("max", given)]
    run, (blocks, (low,), (high,)) = evaluator.evaluate(runtime, roots, "persist")
    for extreme in (low, high):
        keys.check_index(int(extreme), node, axis)
    span = range(length) if low < 0 else range(int(low), int(high) + 1)
    return run.leaf(proper.layout, INT64, blocks), span


def is_on_client(index: Node) -> bool:
    """Whether an index costs the client nothing to read."""
    return index.placement is ON_CLIENT or type(index.op) is Local or not index.size


def index_values(runtime: Runtime, index: Node) -> HostArray:
    return index.op.value if type(index.op) is Local else compute(runtime, [index])[0]


def setitem(runtime: Runtime, target: Node, key: Index, value: Operand) -> Node:
    values, (window, listed, flags) = updates.assignable(value, target.dtype), key
    if flags is not None:
        keys.check_flags(flags, target, "X[mask] = value")
        if values.size != 1:
            raise ShapeError(
                f"X[mask] = value takes one number, got shape {values.shape}; "
                "use X.copy_from(np.where(mask, values, X))"
            )
        return updates.conform(target, where(flags, values, target), "X[mask] = value")
    part = target if window is None else views.view(target, window)
    if listed is not None:
        values = _assign_lines(runtime, part, *listed, values)
    return updates.patch(target, window, updates.fit_shape(values, part.shape, "X[...] = value"))


def _assign_lines(runtime: Runtime, part: Node, axis: int, index: Node, values: Node) -> Node:
    """`part` with `values` in the rows or columns that a mask or a list names."""
    if index.dtype == BOOL:
        keys.check_mask_length(index, part, axis, "X[mask] = value")
    dim = axis + values.ndim - part.ndim
    varies = dim >= 0 and values.shape[dim] != 1
    if index.dtype == BOOL and not varies:
        updates.fit_shape(values, part.shape, "X[...] = value")
        return updates.assign_masked(part, index, axis, values)
    if is_on_client(index):
        given = index_values(runtime, index)
        picks = np.flatnonzero(given) if index.dtype == BOOL else given
        picks = keys.checked_picks(picks, part, axis)
        fitted = updates.fit_shape(values, resized(part.shape, axis, len(picks)), "X[...] = value")
        return updates.assign_listed(part, picks, axis, fitted if varies else values, varies)
    if index.dtype == BOOL:
        index = compaction.flatnonzero(runtime, index)
    fitted = updates.fit_shape(values, resized(part.shape, axis, index.size), "X[...] = value")
    if not index.size:
        return part
    index = checked_index(runtime, index, part, axis)[0]
    return updates.assign_by_index(part, index, axis, fitted if varies else values, varies)
