"""Plans expressions and runs them. Plans are kept by their expression's key, for loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mgdense.errors import DeviceError, TransferLost
from mgdense.expr import work
from mgdense.expr.dtypes import BOOL, HostArray
from mgdense.expr.files import Sink, SourceChanged, SourceUnseen
from mgdense.expr.nodes import Local, Node, Product, Reduce, Stored, walk
from mgdense.ops import capacity, losses, sources
from mgdense.plan.planner import Planner
from mgdense.plan.rules import planner_for
from mgdense.plan.snapshot import Snapshot
from mgdense.plan.steps import CLIENT, Inputs, Plan, Value, step
from mgdense.runtime.base import Runtime

LINEAGE_DEPTH = 32
"""After this many generations of stored blocks, the record of how they were made is dropped."""

_USES_BEFORE_STORING = 3

Goal = Callable[[Planner], tuple[Sequence[Value], Sequence[Value]]]
"""Gives the blocks to keep on the workers, and the values to bring to the client."""


def planner(runtime: Runtime, snapshot: Snapshot) -> Planner:
    runtime.check_open()
    for node in snapshot.nodes:
        if node.copies:
            node.copies = {slot: copy for slot, copy in node.copies.items() if runtime.holds(copy)}
    return planner_for(snapshot, runtime.n_workers, runtime.panel_bytes)


def planned(runtime: Runtime, snapshot: Snapshot, goal: Goal) -> Plan:
    key = (goal, runtime.n_workers, runtime.panel_bytes, snapshot.key)
    if (plan := runtime.plans.get(key) if snapshot.reusable else None) is None:
        fresh = planner(runtime, snapshot)
        plan = fresh.plan(*goal(fresh))
        if snapshot.reusable:
            runtime.plans.put(key, plan)
    return plan


def run(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> tuple[list[Any], list[HostArray]]:
    """Runs a plan, and leaves each replicated node with what was made for it."""
    runtime.check_open()
    values: dict[Value, Any] = {given: given.data(snapshot.found) for given in plan.givens}
    capacity.check_workers(runtime, plan)
    try:
        handles = runtime.run(plan, values)
        if runtime.client is not None:
            sources.check_on_client(plan)
    except (SourceChanged, SourceUnseen) as error:
        raise sources.explained(error, runtime, snapshot, plan) from None
    except (TransferLost, DeviceError):
        losses.check_held(runtime, snapshot)
        raise
    kept = len(handles) - len(plan.copies)
    for (number, slot), handle in zip(plan.copies, handles[kept:], strict=True):
        snapshot.nodes[number].copies[slot] = handle
    for number, value in plan.settles.items():
        snapshot.nodes[number].settle(Local((), values[value]))
    return handles[:kept], [values[value] for value in plan.fetch]


def fetch_roots(planner: Planner) -> tuple[Sequence[Value], Sequence[Value]]:
    return [], [planner.fetched(root) for root in planner.roots]


def store_root(planner: Planner) -> tuple[Sequence[Value], Sequence[Value]]:
    return planner.stored(planner.roots[0]), []


@losses.retried
def compute(runtime: Runtime, nodes: Sequence[Node]) -> list[HostArray]:
    """Each node's values, as an array that the caller may change."""
    known = [op.value for node in nodes if isinstance(op := node.op, Local)]
    if len(known) == len(nodes):
        return [np.array(value) for value in known]
    capacity.check_client(sum(node.nbytes for node in nodes))
    snapshot = snapshot_of(runtime, nodes)
    plan = planned(runtime, snapshot, fetch_roots)
    _, values = run(runtime, snapshot, plan)
    shared, results = {*plan.settles.values(), *plan.givens}, []
    for output, value in zip(plan.fetch, values[: len(nodes)], strict=False):
        results.append(np.array(value) if output in shared or not value.flags.owndata else value)
        shared.add(output)
    return results


@losses.retried
def persist(runtime: Runtime, node: Node) -> Node:
    if isinstance(node.op, Stored):
        losses.check_held(runtime, snapshot_of(runtime, [node]))
        return node
    snapshot = snapshot_of(runtime, [node])
    plan = planned(runtime, snapshot, fetch_roots if node.small else store_root)
    handles, values = run(runtime, snapshot, plan)
    op = Local((), values[0]) if node.small else stored(runtime, snapshot, handles)
    return Node(node.layout, node.dtype, op)


@losses.retried
def blocks(runtime: Runtime, node: Node) -> list[Any]:
    """Handles to the blocks, which are on the workers even if the array is small."""
    snapshot = snapshot_of(runtime, [node])
    return run(runtime, snapshot, planned(runtime, snapshot, store_root))[0]


def cut_down(runtime: Runtime, node: Node) -> None:
    """Evaluates enough of an overgrown expression: its small parts first, which takes no task."""
    parts = [part for part, _ in walk([node])]
    feeding = {arg for part in parts if not part.small for arg in part.op.args if arg.small}
    for to_settle in ([], [part for part in parts if part in feeding and part.op.args]):
        compute(runtime, to_settle)
        for part in parts:
            part.measure()
        if not node.overgrown:
            return
    node.settle(persist(runtime, node).op)


def stored(runtime: Runtime, snapshot: Snapshot, handles: Sequence[Any]) -> Stored:
    """The operation for blocks that were just made from `snapshot`."""
    generation, origin = 0, None
    for node, op in zip(snapshot.nodes, snapshot.found, strict=True):
        if isinstance(op, Stored) and op.generation >= LINEAGE_DEPTH:
            runtime.cut_lineage(op.blocks)
            node.settle(replace(op, generation=0, origin=(origin := losses.CUT)))
        elif isinstance(op, Stored):
            generation, origin = max(generation, op.generation), origin or op.origin
        elif isinstance(op, Local) and not node.small and runtime.client is not None:
            origin = origin or losses.sent_origin(node)
    return Stored((), tuple(handles), False, generation + 1, runtime.epoch, origin)


def _rehome(runtime: Runtime, node: Node) -> bool:
    """Moves stored blocks to their slots' present workers, if workers have come or gone."""
    if not isinstance(op := node.op, Stored) or op.epoch == (epoch := runtime.epoch):
        return False
    mover, slots = planner(runtime, snapshot := Snapshot([node])), runtime.misplaced(op.blocks)
    blocks = [mover.block(node, slot) for slot in slots]
    moves = [step("move", work.Keep(), [x], x.slot, x.shape, x.dtype, x.order) for x in blocks]
    handles = dict(enumerate(op.blocks))
    handles.update(zip(slots, run(runtime, snapshot, mover.plan(moves, []))[0], strict=True))
    node.copies = {}
    node.settle(replace(op, blocks=tuple(handles.values()), epoch=epoch))
    return True


def snapshot_of(runtime: Runtime, roots: Sequence[Node]) -> Snapshot:
    """The expression, once the vectors that call after call has recomputed are stored.

    Otherwise each step of a solver's loop would redo the products of all earlier steps.
    """
    snapshot, changed = Snapshot(roots), False
    for node, op in zip(snapshot.nodes, snapshot.found, strict=True):
        if isinstance(op, Stored):
            changed |= _rehome(runtime, node)
        elif isinstance(op, Product | Reduce) and not node.small and node.size in node.shape:
            node.uses += 1
            if node.uses == _USES_BEFORE_STORING:
                node.settle(persist(runtime, node).op)
                changed = True
    return Snapshot(roots) if changed else snapshot


@losses.retried
def write(runtime: Runtime, node: Node, sink: Sink) -> None:
    """Has each block's worker write that block."""
    snapshot = snapshot_of(runtime, [node])
    writer, writes = planner(runtime, snapshot), []
    for index in range(node.layout.n_blocks):
        slot = CLIENT if node.small else index
        box, inputs = node.layout.box(index), Inputs()
        job = work.Store(writer.fuse([node], box, slot, inputs), sink, box, index)
        writes.append(step("write", job, inputs, slot, (), BOOL, to_host=True))
    run(runtime, snapshot, writer.plan([], writes))
