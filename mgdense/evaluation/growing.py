"""Finds a loop that evaluates something at each step, and never persists its array.

Each call would make the array again from the start. So once a chain has grown between several
calls, its end gets a checkpoint when it is next built on. Expressions that exist keep their bits.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import ref

from mgdense.evaluation.cache import Cache, put
from mgdense.evaluation.snapshot import LEAST_CHAIN, Snapshot
from mgdense.expr.nodes import Node, walk
from mgdense.expr.operations import Cell, Checkpoint, View
from mgdense.ops import views
from mgdense.runtime.base import Runtime

_CALLS = 3
"""In so many calls, each with a longer chain than the last, it counts as a loop."""


@dataclass(eq=False)
class _LoopCell(Cell):
    """What is built on it belongs to the same loop."""

    older: list[ref[_LoopCell]] = field(default_factory=list)
    """Those of the steps before, which its expression read."""


def note(runtime: Runtime, cache: Cache, snapshot: Snapshot) -> None:
    """Counts a call's long expressions, and marks the new ones that continue a loop."""
    calls: dict[Node, int] = {}  # for each node, how many calls have lengthened its chain
    for node in snapshot.chains:
        count = cache.chains.get(ref(node), 0) + 1
        put(cache.chains, node, count)
        found = 1
        for arg in node.op.args:
            if type(arg.op) is Checkpoint and type(arg.op.cell) is _LoopCell:
                found = _CALLS
            elif arg in calls:
                is_older = arg.size == node.size and cache.chains[ref(arg)] > count
                found = max(found, calls[arg] + is_older)
        calls[node] = found
        if found >= _CALLS and type(node.op) is not View and _can_store(runtime, node):
            _mark(runtime.growing, node)


def _mark(marked: dict[int, Any], node: Node) -> None:
    key = id(node)
    marked[key] = ref(node, lambda _: marked.pop(key, None))


def _can_store(runtime: Runtime, node: Node) -> bool:
    return node.layout.axis is not None and node.nbytes <= runtime.limits.reused_bytes


def add_checkpoint(runtime: Runtime, node: Node) -> Node:
    """For a node that `note` has marked."""
    runtime.growing.pop(id(node), None)
    if node.nbytes > runtime.tuning.unchecked_bytes and not runtime.can_hold(2 * node.nbytes):
        return node
    cells = (x.op.cell for x in walk([node]) if type(x.op) is Checkpoint)
    read = {cell for cell in cells if type(cell) is _LoopCell}
    # Another expression, such as a lazy total, keeps past steps: it would hold a copy for each.
    if any((old := each()) and old not in read for cell in read for each in cell.older):
        return node
    cell = _LoopCell(views.detach(node), older=[*map(ref, read)])
    op = Checkpoint((), cell, leaf_weight=LEAST_CHAIN)
    return Node(node.layout, node.dtype, op, tuning=node.tuning)
