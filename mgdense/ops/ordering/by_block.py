"""Expressions that run a routine on each block, and the layouts that those need."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mgdense.expr.dtypes import BOOL, INT32, TYPES, DType
from mgdense.expr.keys import KEYED_VALUE, ORDER_KEY, key_type
from mgdense.expr.nodes import Node
from mgdense.expr.work import BlockPrimitive
from mgdense.layout import Layout, Shape, even_parts, resized
from mgdense.ops import creation, views
from mgdense.ops.arguments import checked_axis
from mgdense.ops.elementwise import Operand, apply, as_node, cast, workable
from mgdense.ops.reductions import reduce
from mgdense.ops.shapes import reshaping
from mgdense.primitives.by_block import ByBlock


class Fibers(NamedTuple):
    """An array as a matrix that is best read by rows, and the axis along which work goes."""

    matrix: Node
    axis: int
    restored: Callable[[Node], Node]
    """Turns a result to the array's own orientation, or into a vector."""

    @property
    def length(self) -> int:
        return self.matrix.shape[self.axis]

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.matrix.shape[1 - self.axis]

    @property
    def are_split(self) -> bool:
        return self.matrix.layout.axis == self.axis and self.matrix.layout.n_blocks > 1

    def like(self, matrix: Node) -> Fibers:
        return self._replace(matrix=matrix)

    def made_whole(self) -> Fibers:
        """With each fiber in one block."""
        if not self.are_split:
            return self
        parts = even_parts(self.count, max(1, min(self.count, self.matrix.layout.n_blocks)))
        return self.like(
            views.relayout(self.matrix, Layout(self.matrix.shape, 1 - self.axis, parts))
        )

    def layout(self, length: int) -> Layout:
        """For a result with `length` values for each whole fiber."""
        own = self.matrix.layout
        parts = (length,) if own.axis == self.axis else own.parts
        return Layout(resized(own.shape, self.axis, length), own.axis, parts)

    def beside(self, table: Node, along: int) -> Node:
        """A table with an entry along that axis for each fiber, in the blocks that have them."""
        own = self.matrix.layout
        if own.axis != 1 - self.axis:
            return replicated(table)
        return views.relayout(table, Layout(table.shape, along, own.parts))


def fibers_of(node: Node, axis: Any) -> Fibers:
    """With no axis, all the elements in row-major order are one fiber."""
    if axis is None:
        node, axis = reshaping.ravel(node), 0
    axis = checked_axis(node, axis)
    if node.ndim == 1:
        return Fibers(views.as_row(node), 1, views.as_vector)
    if node.layout.order == "F":
        return Fibers(views.transpose(node), 1 - axis, views.transpose)
    return Fibers(node, axis, lambda result: result)


def elements_of(node: Node) -> Fibers:
    """For work that takes the elements in any order."""
    if node.ndim:
        return fibers_of(node, -1)
    return Fibers(views.expanded(node, (1, 1), []), 1, lambda x: reshaping.reshape(x, ()))


def replicated(node: Node) -> Node:
    return node if node.layout.axis is None else views.relayout(node, Layout(node.shape))


def by_block(
    routine: BlockPrimitive, matrix: Node, tables: Sequence[Node], layout: Layout, *dtypes: DType
) -> list[Node]:
    """The routine's results. Each block of `layout` comes from that block of `matrix`."""
    layout, args = replace(layout, order="C"), (matrix, *tables)
    if not math.prod(layout.shape):
        return [creation.constant(0, dtype, layout) for dtype in dtypes]
    return [Node(layout, x, ByBlock(args, routine, dtypes, n)) for n, x in enumerate(dtypes)]


def partials(
    routine: BlockPrimitive, matrix: Node, tables: Sequence[Node], size: int, dtype: DType
) -> Node:
    """A row of `size` values from each block."""
    own = matrix.layout
    layout = Layout((own.n_blocks, size))
    if own.axis is not None:
        layout = replace(layout, axis=0, parts=(1,) * own.n_blocks)
    return by_block(routine, matrix, tables, layout, dtype)[0]


def merged(rows: Node, shape: Shape, kind: str = "sum") -> Node:
    """Partial results, reduced in the usual tree."""
    if rows.shape[0] == 1:
        return reshaping.reshape(replicated(rows), shape)
    return reshaping.reshape(reduce(kind, rows, 0, rows.dtype), shape)


def ordered(operand: Operand) -> Node:
    """In a type that routines compare, and that holds each value exactly."""
    node = as_node(operand)
    return cast(node, INT32) if node.dtype == BOOL else workable(node)


def order_keys(operand: Operand) -> Node:
    node = ordered(operand)
    return apply(ORDER_KEY, key_type(node.dtype), node) if TYPES[node.dtype].is_real else node


def keyed_values(keys: Node, dtype: DType) -> Node:
    """The values of type `dtype` that have these keys."""
    keys = cast(keys, key_type(dtype))
    return apply(KEYED_VALUE, dtype, keys) if TYPES[dtype].is_real else keys
