"""Finds the leaves of an expression, including those behind its checkpoints."""

from __future__ import annotations

from collections.abc import Iterator

from mgdense.expr.nodes import Node
from mgdense.expr.operations import Checkpoint
from mgdense.expr.recursion import post_order
from mgdense.primitives.sources import Read


def reads_files(node: Node) -> bool:
    return any(isinstance(leaf.op, Read) for leaf in leaves(node))


def leaves(root: Node) -> Iterator[Node]:
    return (node for node in leaves_and_checkpoints(root) if type(node.op) is not Checkpoint)


def leaves_and_checkpoints(root: Node) -> Iterator[Node]:
    def behind(node: Node) -> tuple[Node, ...]:
        return (node.op.cell.expression,) if type(node.op) is Checkpoint else node.op.args

    return (node for node in post_order([root], behind) if not node.op.args)
