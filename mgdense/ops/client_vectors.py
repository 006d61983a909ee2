"""Keeps a solver's small vectors on the client, whatever layout they show.

Work on such a vector is a replicated expression under a change of layout. A step of a loop then
makes no task, and what it computed is kept by the client.
"""

from __future__ import annotations

from collections.abc import Sequence

from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.operations import Apply, Exchange, behind_views
from mgdense.expr.recursion import Recursion, call_each, trampoline
from mgdense.layout import Layout
from mgdense.plan.passes import is_row_result
from mgdense.primitives.blocks import Materialize


def is_small(node: Node) -> bool:
    return node.ndim < 2 and node.fits_client


def on_client(node: Node) -> Node | None:
    """`node` if it is on the client, or the client's array that it partitions, or else None."""
    while node.placement is not ON_CLIENT:
        if node.ndim != 1 or type(op := node.op) is not Exchange or op.args[1:]:
            return None
        node = op.args[0]
    return node


def gather(vector: Node) -> Node:
    """The vector on the client, which keeps its value once evaluated."""
    return on_client(vector) or Node(Layout(vector.shape), vector.dtype, Materialize((vector,)))


def best_on_client(args: Sequence[Node]) -> bool:
    """Whether elementwise work reads a vector that is on the client, and no matrix."""
    for arg in args:
        if arg.ndim == 1 and arg.size > 1 and on_client(arg):
            break
    else:
        return False
    stack, seen = list(args), set[Node]()
    while stack:
        if not is_small(node := stack.pop()):
            return False
        if node.placement is not ON_CLIENT and node.op.args and node not in seen:
            if node.op.is_blockwise:
                return False
            seen.add(node)
            stack += node.op.args
    return True


def move_to_rows(vector: Node, matrix: Layout) -> Node:
    """Moves work on a square matrix's row results back to the workers, to share one pass."""
    if (local := on_client(vector)) is None or type(local.op) not in (Apply, Materialize):
        return vector
    piped = list[Node]()
    result = trampoline(_on_workers(local, Layout(vector.shape, 0, matrix.parts), {}, piped))
    return result if piped else vector


def _on_workers(
    node: Node, rows: Layout, rebuilt: dict[Node, Node], piped: list[Node]
) -> Recursion[Node]:
    # This is no closure, which would refer to itself and keep blocks until garbage collection.
    if node not in rebuilt:
        rebuilt[node], op = node, node.op
        if node.shape == rows.shape and node.placement is ON_CLIENT:
            if type(op) is Apply:
                args = yield from call_each(
                    _on_workers(arg, rows, rebuilt, piped) for arg in op.args
                )
                if args != op.args:
                    rebuilt[node] = node.with_args(args, rows)
            elif type(op) is Materialize:
                rebuilt[node] = source = op.args[0]
                if source.layout.parts == rows.parts and is_row_result(behind_views(source)):
                    piped.append(source)
    return rebuilt[node]
