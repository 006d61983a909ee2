"""Rows or columns in the order that a list, or an array on the workers, gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mgdense.expr.dtypes import HostArray
from mgdense.expr.nodes import Node
from mgdense.expr.operations import Stored, behind_views
from mgdense.layout import Layout, even_parts, resized
from mgdense.ops import creation
from mgdense.ops.arguments import check_same_rows
from mgdense.ops.leaves import reads_files
from mgdense.primitives.indexing import Lookup, Take

_FIRST_CHECKED = 1024


def take(node: Node, picks: HostArray, axis: int) -> Node:
    """The rows or columns at `picks`, which are in range and not negative."""
    is_short = picks.nbytes <= node.tuning.small_bytes
    if is_split(node, axis) and not (_ascends(picks[:_FIRST_CHECKED]) and _ascends(picks)):
        if is_short and type(behind_views(node).op) is not Stored:  # it makes only what is wanted
            wanted, picks = np.unique(picks, return_inverse=True)
            node = take(node, wanted, axis)
        return lookup(node, creation.local(picks), axis)
    if not (is_short or is_split(node, axis) or reads_files(node)):
        return lookup(node, creation.local(picks), axis)
    return Take.of(node, picks, axis)


def lookup(node: Node, index: Node, axis: int) -> Node:
    """As `take`, for an int64 index that is a node. Along a split axis, blocks become even."""
    layout = replace(node.layout, shape=resized(node.shape, axis, index.size))
    if layout.axis == axis or (layout.axis is None and index.layout.axis is not None):
        parts = even_parts(index.size, index_blocks(node, index, axis))
        layout = Layout(layout.shape, axis, parts, layout.order)
    return Node(layout, node.dtype, Lookup((node, index), axis))


def shuffle(arrays: Sequence[Node], seed: int) -> list[Node]:
    check_same_rows(arrays, "shuffle")
    shape = arrays[0].shape[:1]
    count = max((x.layout.n_blocks for x in arrays if x.layout.axis == 0), default=0)
    layout = Layout(shape, 0, even_parts(shape[0], count)) if count else Layout(shape)
    order = creation.permutation(layout, seed)
    return [lookup(array, order, 0) for array in arrays]


def index_blocks(node: Node, index: Node, axis: int) -> int:
    """How many blocks the index is cut into."""
    return max(node.layout.n_blocks if node.layout.axis == axis else 1, index.layout.n_blocks)


def is_split(node: Node, axis: int) -> bool:
    return node.layout.axis == axis and node.layout.n_blocks > 1


def _ascends(picks: HostArray) -> bool:
    return bool((picks[1:] >= picks[:-1]).all())
