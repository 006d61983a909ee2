"""An expression as one call finds it: cached values in place, repeats merged, and a plan's key."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any
from weakref import ref

from mgdense.evaluation.cache import Cache
from mgdense.expr.dtypes import BOOL
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.operations import Checkpoint, Local, Resident, Stored
from mgdense.plan.graph import Graph
from mgdense.plan.passes import Reducing
from mgdense.tuning import Tuning

_MOST_PASSED = 4
LEAST_CHAIN = 8
"""An expression of no more weight is cheap enough to make in every call."""


class Snapshot:
    """The walk stops at a checkpoint with no value, unless `substitutes` has a node for it.

    If `substitutes` is None, it passes through a few checkpoints on the client, since those exist
    only to free a loop's history.
    """

    def __init__(
        self, roots: Sequence[Node], cache: Cache, substitutes: Mapping[Node, Node] | None
    ) -> None:
        self.nodes: list[Node] = []
        self.numbers: dict[Node, int] = {}
        """The position in `nodes` of each node, or of the one that replaces it."""
        self.pending: list[Node] = []
        """The checkpoints at which the walk stopped."""
        self.vectors: list[Node] = []
        """The products and reductions that give a vector on the workers."""
        self.chains: list[Node] = []
        """The nodes with a long expression, arguments first."""
        self.stored: list[Node] = []
        self.replicas: list[Node] = []
        """The replicated leaves, of which workers may hold copies."""
        self.traces: dict[Any, None] = {}
        """Of the loops whose state it reads."""
        self.reusable = True
        """Whether a plan for this expression serves every other with the same `key`."""
        nodes, numbers, cached = self.nodes, self.numbers, cache.values.get
        may_pass = _MOST_PASSED
        forms: list[Hashable] = []
        first_with: dict[Hashable, int] = {}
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
                    source = op.cell.value or (substitutes.get(node) if substitutes else None)
                    is_open = not source and substitutes is None and not op.cell.is_function
                    if is_open and may_pass and node.placement is ON_CLIENT:
                        source, may_pass = op.cell.expression, may_pass - 1
                        cache.to_review.append(ref(node))
                elif substitutes and node in substitutes:
                    source = substitutes[node]
                elif op.args and (
                    node.placement is ON_CLIENT or isinstance(op, Reducing) or node.dtype is BOOL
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
            plan_key, data_key = op.key()
            form = (type(op), node.layout, node.dtype, plan_key)
            args, count = [*map(number_of, op.args)], len(nodes)
            first = first_with.setdefault((form, data_key, *map(first_of, args)), count)
            if plan_key is None:
                self.reusable = False
            if args:
                is_vector = node.placement is not ON_CLIENT and node.size in node.shape
                if is_vector and isinstance(op, Reducing):
                    self.vectors.append(node)
                if node.weight > LEAST_CHAIN:
                    self.chains.append(node)
            elif type(op) is Stored:
                if op.blocks.trace:
                    self.traces[op.blocks.trace] = None
                else:
                    self.stored.append(node)
                if node.layout.axis is None:
                    self.replicas.append(node)
            elif type(op) is Resident:
                if op.blocks.trace:
                    self.traces[op.blocks.trace] = None
            elif type(op) is Local:
                if node.layout.axis is None and node.placement is not ON_CLIENT:
                    self.replicas.append(node)
            elif type(op) is Checkpoint:
                self.pending.append(node)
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

    def graph(
        self, to_store: frozenset[int], copies: frozenset[tuple[int, int]], tuning: Tuning
    ) -> Graph:
        nodes: list[Node] = []
        for node in self.nodes:
            made = node.with_args(tuple(nodes[self.numbers[arg]] for arg in node.op.args))
            nodes.append(made if made.tuning is tuning else made.tuned(tuning))
        numbers = {node: number for number, node in enumerate(nodes)}
        return Graph(nodes, [nodes[number] for number in self.roots], numbers, to_store, copies)
