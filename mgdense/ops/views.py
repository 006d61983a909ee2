"""Expressions that rearrange values and compute nothing."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary, ref

from mgdense.expr.elementwise import CAST
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.operations import Apply, Exchange, Stored, View
from mgdense.expr.window import FIRST, Axis, Window
from mgdense.layout import Layout, Region, Shape, replaced, whole
from mgdense.primitives.blocks import Materialize

_MOST_BRANCHES = 16
_DOWN, _ACROSS = Axis(0, 1, 0), Axis(0, 1, 1)
_SWAPPED = (_ACROSS, _DOWN)
_MATERIALIZED: WeakKeyDictionary[Node, ref[Node]] = WeakKeyDictionary()


def view(node: Node, window: Window) -> Node:
    """The elements of `node` that a window selects. Each stays in its block."""
    op = node.op
    branches = _branches(node) if type(op) is Apply else op.branches if type(op) is View else 1
    if branches > _MOST_BRANCHES:  # fusing on would double the program with each further view
        node, branches = _materialized(node), 1
    return View.of(node, window, branches)


def _materialized(node: Node) -> Node:
    """Several views of one node share it, which keeps a stencil's expression small."""
    if (found := known() if (known := _MATERIALIZED.get(node)) else None) is None:
        _MATERIALIZED[node] = ref(found := Materialize.like(node))
    return found


def region(node: Node, indices: Region) -> Node:
    return view(node, Window.onto(indices))


def part(node: Node, axis: int, span: range) -> Node:
    return region(node, replaced(whole(node.shape), axis, span))


def _branches(node: Node) -> int:
    """How many windows onto stored data an elementwise expression reads."""
    total, seen, stack = 0, set(), [node]
    while stack:
        if (op := stack.pop().op) not in seen:
            seen.add(op)
            if type(op) is Apply:
                stack += op.args
            elif type(op) is View:
                total += op.branches
    return max(total, 1)


def transpose(node: Node) -> Node:
    if node.ndim < 2:
        return node
    return view(node, Window(node.shape[::-1], _SWAPPED))


def transpose_source(node: Node) -> Node | None:
    """The matrix that `node` is the transpose of, if it was made as one."""
    op = node.op
    swapped = isinstance(op, View) and op.axes == _SWAPPED
    return op.args[0] if swapped and node.shape == op.args[0].shape[::-1] else None


def expand(node: Node, shape: Shape, dims: Sequence[int]) -> Node:
    """`node` with its axes at `dims` of `shape`, repeated along the others."""
    axes = tuple(
        Axis(0, 1, dim) if size == shape[dim] else FIRST
        for size, dim in zip(node.shape, dims, strict=True)
    )
    return view(node, Window(shape, axes))


def broadcast(node: Node, shape: Shape) -> Node:
    """`node` repeated to fill a shape that it fits by NumPy's rules."""
    if node.shape == shape:
        return node
    pairs = zip(node.shape, range(len(shape) - node.ndim, len(shape)), strict=True)
    axes = tuple(FIRST if size == 1 else Axis(0, 1, dim) for size, dim in pairs)
    return view(node, Window(shape, axes))


def as_column(vector: Node) -> Node:
    return view(vector, Window((vector.size, 1), (_DOWN,)))


def as_row(vector: Node) -> Node:
    return view(vector, Window((1, vector.size), (_ACROSS,)))


def as_vector(matrix: Node, axis: int = 1) -> Node:
    """The first row of a matrix, or with `axis=0` its first column."""
    return view(matrix, Window((matrix.shape[axis],), (FIRST, _DOWN) if axis else (_DOWN, FIRST)))


def keep_dims(result: Node, source: Node, axis: int | None) -> Node:
    if axis is None:
        return expand(result, (1,) * source.ndim, [])
    return as_column(result) if axis else as_row(result)


def relayout(node: Node, layout: Layout) -> Node:
    if layout == node.layout:
        return node
    return Node(layout, node.dtype, Exchange((node,), (whole(node.shape),)))


def replicate(node: Node) -> Node:
    return node if node.layout.axis is None else relayout(node, Layout(node.shape))


def copy(node: Node) -> Node:
    """The same values, in blocks that share no memory with `node`'s once persisted."""
    return Node(node.layout, node.dtype, Apply((node,), CAST))


def detach(node: Node) -> Node:
    """A copy if `node` reads memory that the caller lent. Our own blocks are safe to share."""
    stack, seen = [node], set()
    while stack:
        if type(op := (part := stack.pop()).op) is Stored and op.borrowed:
            return copy(node)
        if part.placement is not ON_CLIENT and part not in seen:
            seen.add(part)
            stack += op.args
    return node
