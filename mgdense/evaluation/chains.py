"""Marks where a long chain of lazy calls will be cut. It evaluates nothing."""

from __future__ import annotations

from dataclasses import replace
from weakref import ref

from mgdense.evaluation import checkpoints
from mgdense.evaluation.cache import cache_of
from mgdense.expr.nodes import CLIENT_DEPTH, MOST_WEIGHT, Node
from mgdense.expr.recursion import Recursion, each, unwound
from mgdense.ops import client_vectors, views
from mgdense.runtime.base import Runtime

_MOST_DEPTH = 8 * MOST_WEIGHT  # for a loop whose values on the client the user never holds


def bounded(runtime: Runtime, node: Node) -> Node:
    """`node` as an operand, behind a checkpoint if its expression has grown long."""
    if node.depth > CLIENT_DEPTH and (local := client_vectors.on_client(node)):
        return views.relayout(checkpoints.marked(runtime, local), node.layout)
    if node.weight > MOST_WEIGHT:
        node = _with_shared_history_cut(runtime, node)
    if node.weight > MOST_WEIGHT or node.depth > _MOST_DEPTH:
        return checkpoints.marked(runtime, views.detached(node))
    return node


def _with_shared_history_cut(runtime: Runtime, root: Node) -> Node:
    """Cuts at what an earlier cut reads too, or each term of a sum would compute that again."""
    cuts, rebuilt = cache_of(runtime).cuts, dict[Node, Node]()

    def visit(node: Node) -> Recursion[Node]:
        if 2 * node.weight <= MOST_WEIGHT:
            return node
        if node not in rebuilt:
            if node in cuts:
                if (cut := known() if (known := cuts[node]) else None) is None:
                    cuts[node] = ref(cut := checkpoints.marked(runtime, views.detached(node)))
                rebuilt[node] = cut
            elif (args := (yield from each(map(visit, node.op.args)))) == node.op.args:
                rebuilt[node] = node
            else:
                rebuilt[node] = Node(node.layout, node.dtype, replace(node.op, args=args))
        return rebuilt[node]

    result = unwound(visit(root))
    if result.weight > MOST_WEIGHT:
        for node in rebuilt:
            cuts.setdefault(node, None)
    rebuilt.clear()  # `visit` is in a cycle with itself
    return result
