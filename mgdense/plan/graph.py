"""What the planner is given, and what its first pass returns: an expression as a list."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mgdense.expr.nodes import Node, Op
from mgdense.expr.operations import Merge


class Graph(NamedTuple):
    nodes: list[Node]
    """Arguments first, and no two with the same values."""
    roots: list[Node]
    numbers: dict[Node, int]
    """Each node's number in the evaluator's snapshot."""
    to_store: frozenset[int] = frozenset()
    copies: frozenset[tuple[int, int]] = frozenset()
    """The number of each large replicated node, with each worker that has a copy of it."""
    notes: Sequence[tuple[Node, str]] = ()
    """Remarks for `explain()` on how nodes were placed."""


def maker(node: Node) -> Op:
    """The operation behind a node's values, whether or not they are merged from partial ones."""
    return node.op.args[0].op if type(node.op) is Merge else node.op
