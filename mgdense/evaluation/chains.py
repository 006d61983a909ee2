"""Adds checkpoints to a long chain of lazy calls. It evaluates nothing."""

from __future__ import annotations

from collections import Counter
from weakref import ref

from mgdense.evaluation import checkpoints
from mgdense.evaluation.cache import cache_of
from mgdense.expr.nodes import CLIENT_DEPTH, MOST_WEIGHT, Node
from mgdense.expr.operations import View
from mgdense.expr.recursion import Recursion, call_each, post_order, trampoline
from mgdense.ops import client_vectors, views
from mgdense.runtime.base import Runtime

_MOST_DEPTH = 8 * MOST_WEIGHT  # for a loop whose values on the client the user never holds


def cut_if_long(runtime: Runtime, node: Node) -> Node:
    """`node` as an operand, behind a checkpoint if its expression has grown long."""
    if node.depth > CLIENT_DEPTH and (local := client_vectors.on_client(node)):
        return views.relayout(checkpoints.add_checkpoint(runtime, local), node.layout)
    if node.weight > MOST_WEIGHT:
        node = _with_shared_checkpoints(runtime, node)
    if node.weight > MOST_WEIGHT or node.depth > _MOST_DEPTH:
        return checkpoints.add_checkpoint(runtime, views.detach(node))
    return node


def _heavy_args(node: Node) -> list[Node]:
    return [arg for arg in node.op.args if 2 * arg.weight > MOST_WEIGHT]


def _with_shared_checkpoints(runtime: Runtime, root: Node) -> Node:
    """Adds a checkpoint at each node that an earlier checkpoint reads too, or several slices do.

    Otherwise each term of a sum, or each step of a stencil, would compute that node again.
    """
    heavy, rebuilt = cache_of(runtime).heavy_nodes, dict[Node, Node]()
    views_of = ((x, x.op.args[0]) for x in post_order([root], _heavy_args) if type(x.op) is View)
    slices = Counter(source for view, source in views_of if view.size < source.size)

    def visit(node: Node) -> Recursion[Node]:
        if 2 * node.weight <= MOST_WEIGHT:
            return node
        if node not in rebuilt:
            if node in heavy or slices[node] > 1:
                if (checkpoint := known() if (known := heavy.get(node)) else None) is None:
                    checkpoint = checkpoints.add_checkpoint(runtime, views.detach(node))
                    heavy[node] = ref(checkpoint)
                rebuilt[node] = checkpoint
            else:
                rebuilt[node] = node.with_args((yield from call_each(map(visit, node.op.args))))
        return rebuilt[node]

    result = trampoline(visit(root))
    if result.weight > MOST_WEIGHT:
        for node in rebuilt:
            heavy.setdefault(node, None)
    rebuilt.clear()  # `visit` is in a cycle with itself
    return result
