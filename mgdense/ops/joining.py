"""Arrays made of whole rows or columns of others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from mgdense.errors import ShapeError
from mgdense.expr.dtypes import HostArray
from mgdense.expr.nodes import Node
from mgdense.expr.operations import Exchange, Take
from mgdense.layout import Layout, even_parts, replaced, resized, whole
from mgdense.ops import views
from mgdense.ops.elementwise import Operand, as_node, common_type
from mgdense.ops.reductions import checked_axis

_FEW_BLOCKS = 16


def concatenate(operands: Sequence[Operand], axis: int = 0) -> Node:
    if not isinstance(operands, list | tuple):
        raise TypeError("concatenate takes a list of arrays, as in mg.concatenate([X, Y])")
    dtype = common_type(*operands)
    nodes = [as_node(operand, dtype) for operand in operands]
    axis = checked_axis(nodes[0], axis)
    if len({(node.ndim, resized(node.shape, axis, 0)) for node in nodes}) > 1:
        shapes = ", ".join(str(node.shape) for node in nodes)
        raise ShapeError(f"cannot concatenate shapes {shapes}: only axis {axis} may differ")
    ends = list(accumulate(node.shape[axis] for node in nodes))
    shape = resized(nodes[0].shape, axis, ends[-1])
    lead = max(nodes, key=lambda node: (node.layout.axis is not None, node.size)).layout
    parts = lead.parts
    if lead.axis == axis:
        own = (x.layout.parts if x.layout.axis == axis else (x.shape[axis],) for x in nodes)
        parts = _lined_up([[size for size in sizes if size] for sizes in own])
    boxes = tuple(
        replaced(whole(shape), axis, range(end - node.shape[axis], end))
        for node, end in zip(nodes, ends, strict=True)
    )
    return Node(replace(lead, shape=shape, parts=parts), dtype, Exchange(tuple(nodes), boxes, axis))


def _lined_up(operands: list[list[int]]) -> tuple[int, ...]:
    """The operands' blocks in a row. Among many, small ones merge, or a loop would pile them up."""
    if (count := sum(map(len, operands))) <= _FEW_BLOCKS:
        return tuple(size for sizes in operands for size in sizes) or (0,)
    joined, largest = [0], max(size for sizes in operands for size in sizes)
    for sizes in operands:
        for number, size in enumerate(sizes):
            at_seam = not number and count > 4 * len(operands)
            if not joined[-1] or (
                (at_seam or size * _FEW_BLOCKS < largest) and joined[-1] + size <= largest
            ):
                joined[-1] += size
            else:
                joined.append(size)
    return tuple(joined)


def take(node: Node, picks: HostArray, axis: int) -> Node:
    """The rows or columns at `picks`, which are in range and not negative."""
    source = node.layout
    layout = replace(source, shape=resized(node.shape, axis, len(picks)))
    if source.axis != axis:
        return Node(layout, node.dtype, Take((node,), picks, axis))
    if (picks[1:] >= picks[:-1]).all():  # then each pick stays in its block
        parts = tuple(np.diff(np.searchsorted(picks, source.offsets)).tolist())
        return Node(replace(layout, parts=parts), node.dtype, Take((node,), picks, axis))
    # Only what is wanted travels: to a layout in which it can be reordered, and back.
    wanted, order = np.unique(picks, return_inverse=True)
    subset = take(node, wanted, axis)
    across = Layout(subset.shape, order=source.order)
    if node.ndim == 2:
        across = replace(
            across, axis=1 - axis, parts=even_parts(node.shape[1 - axis], source.n_blocks)
        )
    reordered = take(views.relayout(subset, across), order, axis)
    return views.relayout(reordered, replace(layout, parts=even_parts(len(picks), source.n_blocks)))
