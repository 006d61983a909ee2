"""Arrays made of whole rows or columns of others."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mgdense.errors import ShapeError
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.operations import Exchange
from mgdense.layout import Layout, Region, replaced, resized, whole
from mgdense.ops import views
from mgdense.ops.arguments import checked_axis
from mgdense.ops.elementwise import Operand, as_node, joint_type

_FEW_BLOCKS = 16


def concatenate(operands: Sequence[Operand], axis: int = 0) -> Node:
    if not isinstance(operands, list | tuple):
        raise TypeError("concatenate takes a list of arrays, as in mg.concatenate([X, Y])")
    dtype = joint_type(*operands)
    nodes = [as_node(operand, dtype) for operand in operands]
    axis = checked_axis(nodes[0], axis)
    if len({(node.ndim, resized(node.shape, axis, 0)) for node in nodes}) > 1:
        shapes = ", ".join(str(node.shape) for node in nodes)
        raise ShapeError(f"cannot concatenate shapes {shapes}: only axis {axis} may differ")
    shape = resized(nodes[0].shape, axis, sum(node.shape[axis] for node in nodes))
    lead = max(nodes, key=lambda node: (node.layout.axis is not None, node.size)).layout
    parts = lead.parts
    if lead.axis == axis:
        own = (x.layout.parts if x.layout.axis == axis else (x.shape[axis],) for x in nodes)
        row_bytes = math.prod(resized(shape, axis, 1)) * dtype.itemsize
        short = min(node.tuning.small_bytes for node in nodes) // max(row_bytes, 1)
        parts = _joined_parts([[size for size in sizes if size] for sizes in own], short)
    return in_layout(nodes, axis, replace(lead, shape=shape, parts=parts))


def in_layout(nodes: Sequence[Node], axis: int, layout: Layout) -> Node:
    """Arrays of one type, joined along `axis` into the blocks of `layout`."""
    args, regions = list[Node](), list[Region]()
    for node in nodes:
        start, op = regions[-1][axis].stop if regions else 0, node.op
        # A loop that appends would otherwise nest its joins, and plan each block through them all.
        is_flat = node.depth == 2 and node.placement is not ON_CLIENT
        if is_flat and not args and type(op) is Exchange and op.joined == axis:
            args, regions = [*op.args], [*op.regions]
        else:
            args.append(node)
            span = range(start, start + node.shape[axis])
            regions.append(replaced(whole(layout.shape), axis, span))
    return Node(layout, nodes[0].dtype, Exchange(tuple(args), tuple(regions), axis))


def _joined_parts(operands: list[list[int]], short: int) -> tuple[int, ...]:
    """The result's block sizes. If there are many, small ones merge, or a loop would add more.

    A merged block is no longer than the longest. Where two operands meet, it may reach `short`.
    """
    if (count := sum(map(len, operands))) <= _FEW_BLOCKS:
        return tuple(size for sizes in operands for size in sizes) or (0,)
    joined, largest = [0], max(size for sizes in operands for size in sizes)
    for sizes in operands:
        for number, size in enumerate(sizes):
            at_seam = not number and count > 4 * len(operands)
            most = max(largest, short) if at_seam else largest * (size * _FEW_BLOCKS < largest)
            if not joined[-1] or joined[-1] + size <= most:
                joined[-1] += size
            else:
                joined.append(size)
    return tuple(joined)


def stack(arrays: Sequence[Operand], axis: int = 0) -> Node:
    if not isinstance(arrays, list | tuple):
        raise TypeError("stack takes a list of arrays, as in np.stack([u, v])")
    dtype = joint_type(*arrays)
    nodes = [as_node(array, dtype) for array in arrays]
    if len(shapes := {node.shape for node in nodes}) > 1 or nodes[0].ndim > 1:
        raise ShapeError(
            f"stack takes scalars, or vectors of one length, got shapes {sorted(shapes)}; "
            "arrays have at most 2 dimensions, and mg.concatenate joins matrices"
        )
    if not -(ndim := nodes[0].ndim + 1) <= operator.index(axis) < ndim:
        raise ShapeError(f"axis {axis} is out of range for a stack of shapes {nodes[0].shape}")
    if not nodes[0].ndim:
        return concatenate([views.expand(node, (1,), []) for node in nodes], axis)
    axis %= 2
    return concatenate([*map(views.as_column if axis else views.as_row, nodes)], axis)


def roll(a: Node, shift: Any, axis: Any = None) -> Node:
    """As `np.roll`. The result has the layout of `a`."""
    result, totals = a, Counter[int | None]()
    for count, along in np.broadcast(np.asarray(shift, object), np.asarray(axis, object)):
        is_flat = along is None and a.ndim != 1
        totals[None if is_flat else checked_axis(a, along or 0)] += operator.index(count)
    for along, count in totals.items():
        if along is not None:
            result = _roll_axis(result, count, along)
        elif a.ndim and a.size:  # in row-major order, so the last columns wrap to the next row
            rows, cols = divmod(count, width := a.shape[1])
            tail, head = _cut_at(result, width - cols, 1)[::-1]
            result = concatenate([_roll_axis(tail, rows + 1, 0), _roll_axis(head, rows, 0)], 1)
    return views.detach(views.relayout(result, a.layout))


def _roll_axis(node: Node, count: int, axis: int) -> Node:
    if not node.size or not (at := -count % node.shape[axis]):
        return node
    return views.relayout(concatenate(_cut_at(node, at, axis)[::-1], axis), node.layout)


def _cut_at(node: Node, at: int, axis: int) -> list[Node]:
    return [views.part(node, axis, span) for span in (range(at), range(at, node.shape[axis]))]
