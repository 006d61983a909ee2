"""Slices. A gather or a reshape makes whole blocks, so its operands are sliced instead."""

from __future__ import annotations

from mgdense.expr.nodes import Node
from mgdense.expr.recursion import Recursion, trampoline
from mgdense.expr.window import Window, viewed_layout
from mgdense.layout import Layout, replaced, whole
from mgdense.ops import views
from mgdense.ops.indexing.offsets import shifted_view
from mgdense.primitives.blocks import Reshaped
from mgdense.primitives.indexing import Lookup


def select_window(node: Node, window: Window) -> Node:
    """As `views.view`, with the same layout."""
    if isinstance(node.op, Lookup | Reshaped):
        return trampoline(_select(node, window))
    return shifted_view(node, window) or views.view(node, window)


def _select(node: Node, window: Window) -> Recursion[Node]:
    op, axes = node.op, [*window.axes]
    if not isinstance(op, Lookup | Reshaped) or node.layout.axis is None or not all(window.shape):
        return views.view(node, window)
    axis = op.axis if isinstance(op, Lookup) else 0
    if len(span := window.region()[axis]) == node.shape[axis]:
        return views.view(node, window)
    if isinstance(op, Lookup):
        node, axes[axis] = (yield _lookup(node, op, span)), window.within_region()[axis]
    else:
        low, high = sorted((span[0], span[-1]))
        node, first = yield _reshaped(node, op, range(low, high + 1))
        axes[0] = axes[0]._replace(start=axes[0].start - first)
    return views.view(node, Window(window.shape, tuple(axes)))


def _lookup(node: Node, op: Lookup, span: range) -> Recursion[Node]:
    source, index = op.args
    arguments = (source, (yield _select(index, Window.onto((span,)))))
    return node.with_args(arguments, _layout(node, op.axis, span))


def _reshaped(node: Node, op: Reshaped, span: range) -> Recursion[tuple[Node, int]]:
    """The whole rows that hold `span`, and the position at which they start."""
    (source,) = op.args
    if node.ndim == 1:
        width = source.shape[1]
        taken = range(span.start // width, -(-span.stop // width))
        span = range(taken.start * width, taken.stop * width)
    else:
        taken = range(span.start * node.shape[1], span.stop * node.shape[1])
    part = yield _select(source, _window(source, 0, taken))
    return Node(_layout(node, 0, span), node.dtype, Reshaped((part,))), span.start


def _window(node: Node, axis: int, span: range) -> Window:
    return Window.onto(replaced(whole(node.shape), axis, span))


def _layout(node: Node, axis: int, span: range) -> Layout:
    window = _window(node, axis, span)
    return viewed_layout(node.layout, window, node.dtype.itemsize, node.tuning.large_bytes)
