"""Takes a slice's offsets out of its plan's key, so that `X[i:i + 4096]` in a loop plans once.

The slice becomes the one at the start of the same block, of an array whose stored arguments are
shifted. The nodes in between have the right values only where that slice reads them.
"""

from __future__ import annotations

import math
from functools import lru_cache

from mgdense.expr.nodes import MOST_WEIGHT, ON_CLIENT, SPLIT, Node
from mgdense.expr.operations import (
    Apply,
    Checkpoint,
    Constant,
    Local,
    Move,
    Moves,
    Shift,
    Stored,
    View,
)
from mgdense.expr.window import Axis, Window
from mgdense.layout import Layout, whole
from mgdense.ops import views

Shifted = dict[tuple[Node, Moves], Node | None]


def shifted_view(node: Node, window: Window) -> Node | None:
    """The same values and layout as `views.view` gives, or None if the offsets must stay.

    They stay for a view of half the array or more, such as a stencil's, which has few positions.
    """
    if not 0 < 2 * math.prod(window.shape) < node.size or 2 * node.weight > MOST_WEIGHT:
        return None
    window, moves = _at_block_start(node.layout, window)
    if _has_blocks(node) and any(moves):  # the usual case
        return View.of(Node(node.layout, node.dtype, Shift((node,), moves)), window)
    # A checkpoint in a heavy source, or a `Materialize` under the view, would evaluate all of it.
    if (source := _shifted(node, moves, {})) is None or 2 * source.weight > MOST_WEIGHT:
        return None
    view = views.view(source, window)
    return view if view.op.args[0] is source else None


def _has_blocks(node: Node) -> bool:
    """Only a program's inputs can be cropped, and a loop's program may make a traced block."""
    return type(op := node.op) is Stored and node.placement is SPLIT and not op.blocks.trace


@lru_cache(maxsize=256)
def _at_block_start(layout: Layout, window: Window) -> tuple[Window, Moves]:
    axes, moves = list[Axis](), list[Move | None]()
    for axis, (start, step, dim) in enumerate(window.axes):
        last = start if dim is None else start + step * (window.shape[dim] - 1)
        low, length = min(start, last), abs(last - start) + 1
        block = layout.block_span(axis, low)
        if axis == layout.axis:  # if it straddles blocks, its layout depends on the offset anyway
            is_moved = length < len(block) and low + length <= block.stop
        else:  # most of each block is better prefetched whole, which a crop cannot be
            is_moved = 2 * length < len(block)
        distance = low - block.start if is_moved else 0
        moves.append((block[:length], distance) if is_moved else None)
        axes.append(Axis(start - distance, step, dim))
    return Window(window.shape, tuple(axes)), tuple(moves)


def _shifted(node: Node, moves: Moves, done: Shifted) -> Node | None:
    """`node` with the values that the moves bring to their indices, if it can be made that way."""
    if type(node.op) is Checkpoint:
        node = node.op.cell.value or node
    op, kind = node.op, type(node.op)
    if kind is Constant or not any(moves):
        return node
    if _has_blocks(node) or (kind is Shift and node.placement is SPLIT):
        return _shifted_blocks(node, moves)
    if node.placement is ON_CLIENT:
        if type(op) is Local:
            return _shifted_local(node, op, moves)
        if kind is not View or op.args[0].placement is not ON_CLIENT:
            return None  # it may be evaluated whole
    if not isinstance(op, Apply | View):
        return None
    args = []
    for arg, window in op.windows(Window.onto(whole(node.shape))):
        key = arg, tuple([_move_along(axis, moves) for axis in window.axes])
        if key not in done:
            done[key] = _shifted(*key, done)
        if (shifted := done[key]) is None:
            return None
        args.append(shifted)
    return node.with_args(tuple(args))


def _move_along(axis: Axis, moves: Moves) -> Move | None:
    """The move along an argument's axis, given the moves of its reader."""
    if axis.dim is None or (move := moves[axis.dim]) is None:
        return None
    span, distance = move
    low, high = sorted((axis.start + axis.step * span[0], axis.start + axis.step * span[-1]))
    return range(low, high + 1), axis.step * distance


def _shifted_blocks(node: Node, moves: Moves) -> Node | None:
    if type(op := node.op) is Shift:
        pairs = zip(moves, op.moves, strict=True)
        moves = tuple((x[0], x[1] + y[1]) if x and y else x or y for x, y in pairs)
        (node,) = op.args
    if move := moves[axis := node.layout.axis or 0]:
        span, distance = move
        block = node.layout.block_span(axis, span.start)
        if not (span[-1] in block and span[0] + distance in block and span[-1] + distance in block):
            return None
    return Node(node.layout, node.dtype, Shift((node,), moves))


def _shifted_local(node: Node, op: Local, moves: Moves) -> Node:
    """A copy of the part that is read, under a view that puts it at the moves' indices."""
    index, axes = [], []
    for dim, move in enumerate(moves):
        span, distance = move or (range(node.shape[dim]), 0)
        index.append(slice(span.start + distance, span.stop + distance))
        axes.append(Axis(-span.start, 1, dim))
    value = op.value[*index].copy("K")
    layout = Layout(value.shape, order=node.layout.order)
    part = Node(layout, node.dtype, Local((), value), tuning=node.tuning)
    return Node(node.layout, node.dtype, View((part,), tuple(axes), 1))
