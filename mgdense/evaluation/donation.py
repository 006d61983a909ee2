"""Persists an updated array in the memory of its old blocks, if nothing else can see those.

An expression has no list of its owners. So the array gives it up for a copy that reads the same
blocks through a new operation. If no other is left to read them, they have no other owner.
"""

from __future__ import annotations

import threading
from dataclasses import replace
from typing import Any
from weakref import WeakSet, ref

from mgdense.errors import DataLostError
from mgdense.evaluation.cache import cache_of
from mgdense.evaluation.running import Run
from mgdense.evaluation.snapshot import Snapshot
from mgdense.evaluation.tracing import trace_of
from mgdense.expr.nodes import Node, walk
from mgdense.expr.operations import Blocks, Stored
from mgdense.interrupts import interrupt_deferred
from mgdense.plan.programs.in_place import divided, shared_blocks
from mgdense.plan.steps import Given, Plan, Value
from mgdense.runtime.base import Runtime
from mgdense.runtime.embedded import Embedded


def offer(runtime: Runtime, root: Node, blocks: Blocks | None) -> Donation | None:
    """A donation of the blocks that `root` updates, unless they are too small to be worth it."""
    if isinstance(runtime, Embedded) and root.nbytes > runtime.tile_bytes and not trace_of([root]):
        for node in walk([root]):
            if type(node.op) is Stored and node.op.blocks is blocks and node is not root:
                return Donation(runtime, root, node, node.op.blocks)
    return None


class Donation:
    """Stands in for an array's expression, which the array must drop before `persist`."""

    def __init__(self, runtime: Embedded, root: Node, stored: Node, blocks: Blocks) -> None:
        self._runtime, self._lock, self._is_cancelled = runtime, threading.RLock(), False
        self._old_root, self._old_stored, self._old_op = ref(root), ref(stored), ref(stored.op)
        self._stored = Node(stored.layout, stored.dtype, replace(stored.op))
        # Another array may be donating the same blocks, so its new operation must count too.
        self._readers = blocks.readers = blocks.readers or WeakSet([stored.op])
        self._readers.add(self._stored.op)
        self._root: Node | None = self._rebuilt(root, stored, self._stored)
        """The array's value. It is None while the blocks are being overwritten."""

    def take_back(self) -> Node:
        """The array's expression. Whoever gets it is an owner, so nothing is overwritten later."""
        with self._lock:
            self._is_cancelled = True
            if self._root is None:
                raise DataLostError("this array's update failed halfway; make the array again")
            if (op := self._old_op()) is None:
                return self._root
            stored = self._old_stored() or Node(self._stored.layout, self._stored.dtype, op)
            return self._old_root() or self._rebuilt(self._root, self._stored, stored)

    def persist(self) -> None:
        """Stores the array's value, unless its blocks have another owner."""
        if len(self._readers) > 1 or (root := self._root) is None:
            return
        runtime, cache = self._runtime, cache_of(self._runtime)
        runtime.check_open()
        snapshot = Snapshot([root], cache, None)
        if snapshot.pending or self._stored not in snapshot.numbers:
            return
        run = Run(runtime, cache, snapshot, "persist")
        last, values = _run_first_part(run, self._stored)
        overwrite = runtime.postponed(last, values)
        with self._lock, interrupt_deferred(can_hang=False):
            if not self._is_cancelled:
                self._root = None
                overwrite()
                self._root = run.leaf(root.layout, root.dtype, [values[x] for x in last.roots[0]])

    def _rebuilt(self, root: Node, old: Node, new: Node) -> Node:
        """`root` with `new` in place of `old`. A node whose value is cached becomes that value."""
        cached, nodes = cache_of(self._runtime).values, {old: new}
        for node in walk([root]):
            if any(arg in nodes for arg in node.op.args):
                args = tuple(nodes.get(arg, arg) for arg in node.op.args)
                nodes[node] = cached.get(ref(node)) or node.with_args(args)
        return nodes.get(root, root)


def _run_first_part(run: Run, stored: Node) -> tuple[Plan, dict[Value, Any]]:
    """Runs all but the steps that overwrite `stored`. Returns those, and the values they need."""
    plan, snapshot = run.plan(), run.snapshot
    blocks = {x: value.base for value, x in plan.given.items() if x.kind == "block"}
    donated: list[Value | None] = []
    for index in range(stored.layout.n_blocks):
        block = blocks.get(Given("block", snapshot.numbers[stored], index))
        donated.append(None if stored.op.data(index).is_shared else block)
    crops = {x: plan.given[x.crop.offsets] for x in plan.given if x.crop}
    offsets = {x: snapshot.nodes[n].op.data(part).tolist() for x, (_, n, part) in crops.items()}
    first, last = divided(plan, donated, offsets)
    values = dict(zip(first.roots[0], run.results(first)[0], strict=True))
    # A block that the update leaves alone only passes from the old array to the new one.
    # If a step took a view of it, the first part has marked it already.
    for value in plan.derived(shared_blocks).intersection(values):
        if value not in donated or plan.roots[0].count(value) != 1:
            values[value].is_shared = True
    return last, values
