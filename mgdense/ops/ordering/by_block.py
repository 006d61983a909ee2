"""Expressions that run a block primitive on lines, which are a matrix's rows or columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mgdense.expr.dtypes import BOOL, INT32, TYPES, DType
from mgdense.expr.keys import ORDER_KEY, key_type
from mgdense.expr.nodes import Node
from mgdense.expr.work import BlockPrimitive
from mgdense.layout import Layout, Shape, even_parts, resized
from mgdense.ops import creation, views
from mgdense.ops.arguments import checked_axis
from mgdense.ops.elementwise import Operand, apply, as_node, cast, workable
from mgdense.ops.reductions import reduce
from mgdense.ops.shapes import reshaping
from mgdense.primitives.by_block import ByBlock


class Lines(NamedTuple):
    """An array as a matrix in C order, and the axis along which its lines run."""

    matrix: Node
    axis: int
    restore: Callable[[Node], Node]
    """Gives a result the array's own orientation, or makes it a vector again."""

    @property
    def length(self) -> int:
        return self.matrix.shape[self.axis]

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.matrix.shape[1 - self.axis]

    @property
    def are_split(self) -> bool:
        return self.matrix.layout.axis == self.axis and self.matrix.layout.n_blocks > 1

    def unsplit(self) -> Lines:
        """The same lines, moved so that each lies in one block."""
        if not self.are_split:
            return self
        parts = even_parts(self.count, max(1, min(self.count, self.matrix.layout.n_blocks)))
        layout = Layout(self.matrix.shape, 1 - self.axis, parts)
        return self._replace(matrix=views.relayout(self.matrix, layout))

    def layout(self, length: int) -> Layout:
        """The layout of a result with `length` values for each line."""
        own = self.matrix.layout
        parts = (length,) if own.axis == self.axis else own.parts
        return Layout(resized(own.shape, self.axis, length), own.axis, parts)

    def align(self, table: Node, along: int) -> Node:
        """Moves a table that has an entry for each line, `along` an axis, to the lines' blocks."""
        own = self.matrix.layout
        if own.axis != 1 - self.axis:
            return views.replicate(table)
        return views.relayout(table, Layout(table.shape, along, own.parts))


def lines_of(node: Node, axis: Any) -> Lines:
    """With no axis, all the elements in row-major order are one line."""
    if axis is None:
        node, axis = reshaping.ravel(node), 0
    axis = checked_axis(node, axis)
    if node.ndim == 1:
        return Lines(views.as_row(node), 1, views.as_vector)
    if node.layout.order == "F":
        return Lines(views.transpose(node), 1 - axis, views.transpose)
    return Lines(node, axis, lambda result: result)


def elements_of(node: Node) -> Lines:
    """An array as lines, for work that takes its elements in any order."""
    if node.ndim:
        return lines_of(node, -1)
    return Lines(views.expand(node, (1, 1), []), 1, lambda x: reshaping.reshape(x, ()))


def by_block(
    primitive: BlockPrimitive, matrix: Node, tables: Sequence[Node], layout: Layout, *dtypes: DType
) -> list[Node]:
    """The primitive's results. Each block of `layout` comes from that block of `matrix`."""
    layout, args = replace(layout, order="C"), (matrix, *tables)
    if not math.prod(layout.shape):
        return [creation.constant(0, dtype, layout) for dtype in dtypes]
    return [Node(layout, x, ByBlock(args, primitive, dtypes, n)) for n, x in enumerate(dtypes)]


def partials(
    primitive: BlockPrimitive, matrix: Node, tables: Sequence[Node], size: int, dtype: DType
) -> Node:
    """A row of `size` values from each block."""
    own = matrix.layout
    layout = Layout((own.n_blocks, size))
    if own.axis is not None:
        layout = replace(layout, axis=0, parts=(1,) * own.n_blocks)
    return by_block(primitive, matrix, tables, layout, dtype)[0]


def merge_partials(rows: Node, shape: Shape, kind: str = "sum") -> Node:
    """Partial results, reduced in the usual tree."""
    if rows.shape[0] == 1:
        return reshaping.reshape(views.replicate(rows), shape)
    return reshaping.reshape(reduce(kind, rows, 0, rows.dtype), shape)


def as_sortable(operand: Operand) -> Node:
    """An operand in a type that block primitives can compare and that holds it exactly."""
    node = as_node(operand)
    return cast(node, INT32) if node.dtype == BOOL else workable(node)


def order_keys(operand: Operand) -> Node:
    node = as_sortable(operand)
    return apply(ORDER_KEY, key_type(node.dtype), node) if TYPES[node.dtype].is_real else node
