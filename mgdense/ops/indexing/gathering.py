"""Rows or columns in the order that a list, or an array on the workers, gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mgdense.errors import BoundsError, ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import INT64, DType, HostArray
from mgdense.expr.nodes import ON_CLIENT, Node, fits_client
from mgdense.expr.operations import Local, Stored, behind_views
from mgdense.layout import Layout, even_parts, resized
from mgdense.ops import creation, views
from mgdense.ops.elementwise import cast, clip, ufunc, where
from mgdense.ops.leaves import reads_files
from mgdense.ops.reductions import reduction
from mgdense.primitives.indexing import Lookup, Take
from mgdense.runtime.base import Runtime

_GLANCE = 1024


def check_index(index: int, node: Node, axis: int) -> None:
    if not -node.shape[axis] <= index < node.shape[axis]:
        raise BoundsError(f"index {index} is out of range for axis {axis} of shape {node.shape}")


def _check_integers(dtype: DType) -> None:
    if dtype.kind != "i":
        raise IndexError(f"a list of indices must hold integers or bools, got {dtype}")


def checked_picks(picks: HostArray, node: Node, axis: int) -> HostArray:
    """A copy of a list, in int64 and with nothing negative."""
    _check_integers(picks.dtype)
    extremes = (int(picks.min()), int(picks.max())) if picks.size else ()
    for extreme in extremes:
        check_index(extreme, node, axis)
    picks = picks.astype(INT64)
    if extremes and extremes[0] < 0:
        picks[picks < 0] += node.shape[axis]
    return picks


def checked_index(runtime: Runtime, index: Node, node: Node, axis: int) -> tuple[Node, range]:
    """The same for an array, which is stored on the workers, with a span that holds its values."""
    _check_integers(index.dtype)
    parts = even_parts(index.size, _count(node, index, axis))
    return in_range(runtime, views.relayout(index, Layout(index.shape, 0, parts)), node, axis)


def in_range(runtime: Runtime, index: Node, node: Node, axis: int) -> tuple[Node, range]:
    """Integers of any shape, stored where they lie and checked in the same pass."""
    length, given = node.shape[axis], cast(index, INT64)
    # Clipped, so that even a block that is lost and comes back different reads nothing else.
    proper = clip(where(ufunc("less", given, 0), ufunc("add", given, length), given), 0, length - 1)
    roots = [proper, reduction("min", given), reduction("max", given)]
    run, (blocks, (low,), (high,)) = evaluator.evaluate(runtime, roots, "persist")
    for extreme in (low, high):
        check_index(int(extreme), node, axis)
    span = range(length) if low < 0 else range(int(low), int(high) + 1)
    return run.leaf(proper.layout, INT64, blocks), span


def is_with_client(index: Node) -> bool:
    """Whether an index costs the client nothing to read."""
    return index.placement is ON_CLIENT or type(index.op) is Local or not index.size


def listed(runtime: Runtime, index: Node) -> HostArray:
    return index.op.value if type(index.op) is Local else evaluator.compute(runtime, [index])[0]


def gather(runtime: Runtime, node: Node, index: Node, axis: int) -> Node:
    """`node` at the positions in `index`, which are checked now."""
    # A GPU of this process checks and keeps a long list sooner than the host could copy it.
    uploads = runtime.client is None and not fits_client(index.nbytes) and not _is_split(node, axis)
    if is_with_client(index) and not uploads:
        return take(node, checked_picks(listed(runtime, index), node, axis), axis)
    stored, span = checked_index(runtime, index, node, axis)
    if reads_files(node):
        node, stored = views.part(node, axis, span), ufunc("subtract", stored, span.start)
    if is_with_client(index) and node.layout.axis is None:
        layout = replace(node.layout, shape=resized(node.shape, axis, index.size))
        return Node(layout, node.dtype, Lookup((node, stored), axis))
    return lookup(node, stored, axis)


def take(node: Node, picks: HostArray, axis: int) -> Node:
    """The rows or columns at `picks`, which are in range and not negative."""
    source, is_short = node.layout, fits_client(picks.nbytes)
    layout = replace(source, shape=resized(node.shape, axis, len(picks)))
    if _is_split(node, axis) and not (_ascends(picks[:_GLANCE]) and _ascends(picks)):
        if is_short and type(behind_views(node).op) is not Stored:  # it makes only what is wanted
            wanted, picks = np.unique(picks, return_inverse=True)
            node = take(node, wanted, axis)
        return lookup(node, creation.local(picks), axis)
    if not (is_short or _is_split(node, axis) or reads_files(node)):
        return lookup(node, creation.local(picks), axis)
    if source.axis == axis:  # each pick stays in its block
        cuts = np.searchsorted(picks, source.offsets[1:-1])
        layout = replace(layout, parts=tuple(np.diff([0, *cuts, len(picks)]).tolist()))
    return Node(layout, node.dtype, Take((node,), axis, picks))


def lookup(node: Node, index: Node, axis: int) -> Node:
    """The same for an index of int64. Along a split axis, the result's blocks are even."""
    layout = replace(node.layout, shape=resized(node.shape, axis, index.size))
    if layout.axis == axis or (layout.axis is None and index.layout.axis is not None):
        parts = even_parts(index.size, _count(node, index, axis))
        layout = Layout(layout.shape, axis, parts, layout.order)
    return Node(layout, node.dtype, Lookup((node, index), axis))


def shuffle(arrays: Sequence[Node], seed: int) -> list[Node]:
    if any(not array.ndim or array.shape[0] != arrays[0].shape[0] for array in arrays):
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise ShapeError(f"shuffle needs arrays with the same number of rows, got shapes {shapes}")
    shape = arrays[0].shape[:1]
    count = max((x.layout.n_blocks for x in arrays if x.layout.axis == 0), default=0)
    layout = Layout(shape, 0, even_parts(shape[0], count)) if count else Layout(shape)
    order = creation.permutation(layout, seed)
    return [lookup(array, order, 0) for array in arrays]


def _count(node: Node, index: Node, axis: int) -> int:
    """How many blocks the index is cut into."""
    return max(node.layout.n_blocks if node.layout.axis == axis else 1, index.layout.n_blocks)


def _is_split(node: Node, axis: int) -> bool:
    return node.layout.axis == axis and node.layout.n_blocks > 1


def _ascends(picks: HostArray) -> bool:
    return bool((picks[1:] >= picks[:-1]).all())
