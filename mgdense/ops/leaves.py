"""Finds the leaves of an expression, including those behind its checkpoints."""

from __future__ import annotations

from collections.abc import Iterator

from mgdense.expr.nodes import Node, walk
from mgdense.expr.operations import Checkpoint
from mgdense.primitives.sources import Read


def reads_files(node: Node) -> bool:
    return any(isinstance(leaf.op, Read) for leaf in leaves(node))


def leaves(root: Node) -> Iterator[Node]:
    return (node for node in leaves_and_checkpoints(root) if type(node.op) is not Checkpoint)


def leaves_and_checkpoints(root: Node) -> Iterator[Node]:
    stack, seen = [root], set[Node]()
    while stack:
        for node in walk([stack.pop()]):
            if not node.op.args and node not in seen:
                seen.add(node)
                if type(node.op) is Checkpoint:
                    stack.append(node.op.cell.expression)
                yield node
