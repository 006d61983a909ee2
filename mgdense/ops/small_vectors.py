"""Keeps a solver's small vectors on the client, whatever layout they show.

Work on such a vector is a replicated expression under a change of layout. A step of a loop then
makes no task, and what it computed is kept by the client.
"""

from __future__ import annotations

from collections.abc import Sequence

from mgdense.expr.nodes import Mosaic, Node, Once
from mgdense.layout import Layout


def on_client(node: Node) -> Node | None:
    """The small replicated array that `node` is, or is a partitioned form of."""
    while node.ndim == 1 and not node.small and isinstance(op := node.op, Mosaic):
        if len(op.args) > 1:
            return None
        node = op.args[0]
    return node if node.small else None


def gathered(vector: Node) -> Node:
    """The vector as a replicated one, which keeps its value once evaluated."""
    return on_client(vector) or Node(Layout(vector.shape), vector.dtype, Once((vector,)))


def best_on_client(args: Sequence[Node]) -> bool:
    """Whether elementwise work reads a vector that the client has, and no matrix."""
    return all(arg.light for arg in args) and any(arg.size > 1 and on_client(arg) for arg in args)
