"""An expression as one call finds it: its repeats merged, and a key that ignores its values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from mgdense.expr.nodes import Constant, Local, MapBlocks, Node, Op, Stored, Take, walk

_MOST_COMPARED_BYTES = 1 << 15


class Snapshot:
    """Another thread may settle a shared node at any time, so each operation is read once."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.nodes: list[Node] = []
        self.found: list[Op] = []
        self.numbers: dict[Node, int] = {}
        self.originals: dict[Node, Node] = {}
        """For each node that repeats an earlier one, that one."""
        self.reusable = True
        """Whether a plan for this expression serves every other with the same `key`."""
        forms: list[Hashable] = []
        meanings: dict[Hashable, int] = {}
        meaning_of: dict[Node, int] = {}
        for number, (node, op) in enumerate(walk(roots)):
            self.nodes.append(node)
            self.found.append(op)
            self.numbers[node] = number
            form, content = self._describe(node, op)
            meaning = (form, content, *[meaning_of[arg] for arg in op.args])
            first = meaning_of[node] = meanings.setdefault(meaning, number)
            # Equal leaves stay apart, or a kernel would change whenever two scalars happen to meet.
            if first != number and op.args:
                self.originals[node] = self.nodes[first]
                forms.append(first)
            else:
                forms.append((form, *[self.numbers[arg] for arg in op.args]))
        self.roots = [self.originals.get(root, root) for root in roots]
        self.key = (*forms, tuple(self.numbers[root] for root in self.roots))

    def _describe(self, node: Node, op: Op) -> tuple[Hashable, Any]:
        """What a plan depends on, and what else two nodes must share to be equal."""
        facts: tuple[Any, ...] = (type(op), node.layout, node.dtype)
        if isinstance(op, Constant):
            return facts, op.value.tobytes()
        if isinstance(op, Local):
            self.reusable &= node.small
            return facts, op.value.tobytes() if node.nbytes <= _MOST_COMPARED_BYTES else op
        if isinstance(op, Stored):
            self.reusable &= node.small or node.layout.axis is not None
            return facts, op
        if isinstance(op, Take) and op.picks.nbytes <= _MOST_COMPARED_BYTES:
            return (*facts, op.axis, op.picks.tobytes()), None
        if isinstance(op, MapBlocks | Take):
            self.reusable = False
            return facts, op  # a user's function may not be pure, so no two calls are equal
        return (*facts, *[*vars(op).values()][1:]), None

    @cached_property
    def ops(self) -> dict[Node, Op]:
        """Each node that is no repeat, arguments first, with repeated arguments replaced."""
        ops = {}
        for node, op in zip(self.nodes, self.found, strict=True):
            if node not in self.originals:
                args = tuple(self.originals.get(arg, arg) for arg in op.args)
                ops[node] = op if args == op.args else replace(op, args=args)
        return ops
