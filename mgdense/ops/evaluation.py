"""Plans expressions and runs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgdense.expr import work
from mgdense.expr.dtypes import BOOL, HostArray
from mgdense.expr.nodes import Local, Node, Stored
from mgdense.layout import Order
from mgdense.plan.planner import Planner
from mgdense.plan.rules import planner_for
from mgdense.plan.steps import CLIENT, Given, Inputs, Value, step
from mgdense.runtime.base import Runtime


def plan(runtime: Runtime, roots: Sequence[Node]) -> Planner:
    runtime.check_open()
    planner = planner_for(roots, runtime.n_workers, runtime.panel_bytes)
    for node in planner.ops:
        if node.copies:
            node.copies = {slot: copy for slot, copy in node.copies.items() if runtime.holds(copy)}
    return planner


def run(
    runtime: Runtime, planner: Planner, keep: Sequence[Value], fetch: Sequence[Value]
) -> tuple[list[Any], list[HostArray]]:
    """Runs a plan, and leaves each replicated node with what was made for it."""
    handles, values = runtime.run(
        [*keep, *planner.copies.values()], [*fetch, *planner.settled.values()]
    )
    for (node, slot), handle in zip(planner.copies, handles[len(keep) :], strict=True):
        node.copies[slot] = handle
    for node, value in zip(planner.settled, values[len(fetch) :], strict=True):
        node.settle(value)
    return handles[: len(keep)], values[: len(fetch)]


def compute(runtime: Runtime, nodes: Sequence[Node]) -> list[HostArray]:
    """Each node's values, as an array that the caller may change."""
    known = [op.value for node in nodes if isinstance(op := node.op, Local)]
    if len(known) == len(nodes):
        return [np.array(value) for value in known]
    planner = plan(runtime, nodes)
    outputs = [planner.fetched(node) for node in nodes]
    _, values = run(runtime, planner, [], outputs)
    shared = {*planner.settled.values()}
    results = []
    for output, value in zip(outputs, values, strict=True):
        results.append(np.array(value) if output in shared or isinstance(output, Given) else value)
        shared.add(output)
    return results


def persist(runtime: Runtime, node: Node) -> Node:
    if isinstance(node.op, Stored):
        return node
    planner = plan(runtime, [node])
    if node.small:
        _, (value,) = run(runtime, planner, [], [planner.fetched(node)])
        return Node(node.layout, node.dtype, Local((), value))
    handles, _ = run(runtime, planner, planner.stored(node), [])
    return Node(node.layout, node.dtype, Stored((), tuple(handles)))


def store(runtime: Runtime, node: Node, sink: work.Sink, order: Order) -> None:
    """Has each block's worker write that block."""
    planner, writes = plan(runtime, [node]), []
    for index in range(node.layout.n_blocks):
        slot = CLIENT if node.small else index
        box, inputs = node.layout.box(index), Inputs()
        write = work.Store(planner.fuse([node], box, slot, inputs), sink, box, order)
        writes.append(step("write", write, inputs, slot, (), BOOL, to_host=True))
    run(runtime, planner, [], writes)
