"""Marks where a long chain of lazy calls will be cut. It evaluates nothing."""

from __future__ import annotations

from mgdense.evaluation import checkpoints
from mgdense.expr.nodes import MOST_WEIGHT, Node
from mgdense.ops import small_vectors, views
from mgdense.runtime.base import Runtime

CLIENT_DEPTH = 48
"""A cut on the client costs nothing, and lets a loop's history go."""
_MOST_DEPTH = 8 * MOST_WEIGHT  # for a loop whose values on the client the user never holds


def bounded(runtime: Runtime, node: Node) -> Node:
    """`node` as an operand, behind a checkpoint if its expression has grown long."""
    if node.depth > CLIENT_DEPTH and (local := small_vectors.on_client(node)):
        return views.relayout(checkpoints.marked(runtime, local), node.layout)
    if node.weight > MOST_WEIGHT or node.depth > _MOST_DEPTH:
        return checkpoints.marked(runtime, views.detached(node))
    return node
