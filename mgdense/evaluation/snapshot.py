"""An expression as one call finds it: cached values in place, repeats merged, and a plan's key."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import ref

from mgdense.evaluation.cache import Cache
from mgdense.expr import operations as ops
from mgdense.expr.dtypes import BOOL
from mgdense.expr.nodes import Node
from mgdense.expr.operations import ON_CLIENT, Checkpoint, Constant, Local, Stored
from mgdense.plan.graph import Graph

_MOST_COMPARED_BYTES = 1 << 15
_MOST_PASSED = 4
_KEPT = (ops.Product, ops.Reduce)


class Snapshot:
    """It stops at checkpoints that have no value yet, unless `stand_ins` has a node for them.

    With no `stand_ins`, it passes through a few on the client, which only serve to let history go.
    """

    def __init__(
        self, roots: Sequence[Node], cache: Cache, stand_ins: Mapping[Node, Node] | None
    ) -> None:
        self.nodes: list[Node] = []
        self.numbers: dict[Node, int] = {}
        """Of each node, or of the one that stands in for it or that it repeats."""
        self.pending: list[Node] = []
        self.vectors: list[Node] = []
        """The products and reductions that give a vector on the workers."""
        self.stored: list[Node] = []
        self.replicas: list[Node] = []
        self.reusable = True
        """Whether a plan for this expression serves every other with the same `key`."""
        nodes, numbers, cached = self.nodes, self.numbers, cache.values.get
        forms, may_pass = list[Hashable](), _MOST_PASSED
        meanings: dict[Hashable, int] = {}
        firsts: list[int] = []  # for each number, the first with the same values
        number_of, first_of = numbers.__getitem__, firsts.__getitem__
        stack: list[tuple[Node, Node | None]] = [(root, None) for root in reversed(roots)]
        while stack:
            node, source = stack.pop()
            op = node.op
            if source is None:
                if node in numbers:
                    continue
                if type(op) is Checkpoint:
                    source = op.cell.value or (stand_ins.get(node) if stand_ins else None)
                    if (
                        not source
                        and stand_ins is None
                        and node.placement is ON_CLIENT
                        and may_pass
                        and not op.cell.is_function
                    ):
                        source, may_pass = op.cell.expression, may_pass - 1
                        cache.unreviewed.append(ref(node))
                elif op.args and (
                    node.placement is ON_CLIENT or type(op) in _KEPT or node.dtype is BOOL
                ):
                    source = cached(ref(node))
                if source is not None:
                    stack += ((node, source), (source, None))
                    continue
                if op.args:
                    stack.append((node, node))
                    for arg in reversed(op.args):
                        stack.append((arg, None))
                    continue
            elif source is not node:
                numbers[node] = numbers[source]
                continue
            form, content = self._describe(node, op)
            args, count = [*map(number_of, op.args)], len(nodes)
            first = meanings.setdefault((form, content, *map(first_of, args)), count)
            # Equal leaves stay apart, or a kernel would change whenever two scalars happen to meet.
            if args and first < count:
                numbers[node] = first
                continue
            numbers[node] = count
            nodes.append(node)
            firsts.append(first)
            forms.append((form, *args))
        self.roots = [*map(number_of, roots)]
        self.key = (*forms, *self.roots)

    def _describe(self, node: Node, op: ops.Op) -> tuple[Hashable, Any]:
        """What a plan depends on, and what else two nodes must share to be equal."""
        facts: tuple[Any, ...] = (type(op), node.layout, node.dtype)
        if type(op) is ops.Apply:
            return (*facts, op.name), None
        if type(op) is ops.View:
            return (*facts, op.axes), None
        if type(op) is Constant:
            return facts, op.value.tobytes()
        if type(op) is Stored or type(op) is Local:
            if node.layout.axis is None and (type(op) is Stored or node.placement is not ON_CLIENT):
                self.replicas.append(node)
            if type(op) is Local:
                return facts, op.value.tobytes() if node.nbytes <= _MOST_COMPARED_BYTES else op
            self.stored.append(node)
            return facts, op
        if type(op) in _KEPT:
            if node.placement is not ON_CLIENT and node.size in node.shape:
                self.vectors.append(node)
        elif type(op) is Checkpoint:
            self.pending.append(node)
            self.reusable &= not op.cell.is_function
            return facts, op
        elif type(op) is ops.Take and op.picks.nbytes <= _MOST_COMPARED_BYTES:
            return (*facts, op.axis, op.picks.tobytes()), None
        elif type(op) in (ops.Take, ops.Write, ops.Adopt) or getattr(op, "caller", None):
            self.reusable = False
            return facts, op  # a user's function may not be pure, so no two calls are equal
        return (*facts, *[*vars(op).values()][1:]), None

    def graph(self, to_store: frozenset[int], copies: frozenset[tuple[int, int]]) -> Graph:
        nodes: list[Node] = []
        for node in self.nodes:
            args = tuple(nodes[self.numbers[arg]] for arg in node.op.args)
            same = args == node.op.args
            nodes.append(
                node if same else Node(node.layout, node.dtype, replace(node.op, args=args))
            )
        numbers = {node: number for number, node in enumerate(nodes)}
        return Graph(nodes, [nodes[number] for number in self.roots], numbers, to_store, copies)
