"""Plans reductions: one pass over each block for all that can share it, then a merge tree."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from mgdense.expr import work
from mgdense.expr.dtypes import INT64
from mgdense.expr.nodes import MAX_NODES, Blockwise, Node, Op, Reduce
from mgdense.expr.reducers import MAX_WORDS
from mgdense.layout import Box, box_shape, replaced
from mgdense.plan.planner import Planner
from mgdense.plan.steps import CLIENT, Inputs, Slot, Value, step
from mgdense.plan.trees import merge_tree

Pass = dict[Node, Reduce]


def reduced_block(planner: Planner, node: Node, op: Reduce, index: int) -> Value:
    passes: dict[Node, Pass] = planner.once(("passes",), lambda: shared_passes(planner.ops))
    members = passes.get(node, {node: op})
    first = next(iter(members))
    results: Value = planner.once(("pass", first, index), lambda: _pass(planner, members, index))
    if len(members) == 1:
        return results
    pick = work.Pick(list(members).index(node))
    shape = box_shape(node.layout.box(index))
    slot = CLIENT if results.in_numpy else results.slot
    return step("pick", pick, [results], slot, shape, node.dtype)


def shared_passes(ops: dict[Node, Op]) -> dict[Node, Pass]:
    """Groups reductions that have the same geometry and do not wait for one another."""
    depth: dict[Node, int] = {}
    filling: dict[tuple[Any, ...], Pass] = {}
    passes: dict[Node, Pass] = {}
    for node, op in ops.items():
        depth[node] = max((depth[arg] for arg in op.args), default=0) + isinstance(op, Blockwise)
        if isinstance(op, Reduce):
            source = op.args[0]
            key = (depth[node], op.axis, source.layout, source.small, node.layout, node.small)
            if key not in filling or not _fits([*filling[key].values(), op]):
                filling[key] = {}
            filling[key][node] = op
            passes[node] = filling[key]
    return passes


def _fits(ops: list[Reduce]) -> bool:
    words = sum(op.reducer.words for op in ops)
    return words <= MAX_WORDS and sum(op.args[0].weight for op in ops) <= MAX_NODES


def _pass(planner: Planner, members: Pass, index: int) -> Value:
    node, op = next(iter(members.items()))
    source = op.args[0]
    arguments = [arg for member in members.values() for arg in member.args]
    reducers = tuple(member.reducer for member in members.values())
    shape = box_shape(node.layout.box(index))
    finish = work.Finish(tuple(member.parameter for member in members.values()), shape)
    state_shape = (sum(reducer.words for reducer in reducers), math.prod(shape))
    results_shape = shape if len(members) == 1 else (len(members), *shape)
    label = "-".join(dict.fromkeys(reducer.kind for reducer in reducers))

    def reduce(slot: Slot, box: Box, last: bool) -> Value:
        inputs = Inputs()
        values = planner.fuse(arguments, box, slot, inputs)
        block = work.ReduceBlock(
            values, reducers, op.axis, source.layout.order, finish if last else None, node.small
        )
        facts = (results_shape, node.dtype) if last else (state_shape, INT64)
        return step(label, block, inputs, slot, *facts, to_host=node.small)

    def merge(states: Sequence[Value], slot: Slot, last: bool) -> Value:
        merged = work.MergeStates(reducers, finish if last else None)
        facts = (results_shape, node.dtype) if last else (state_shape, INT64)
        return step("merge", merged, states, slot, *facts, on_cpu=node.small)

    parts = _parts(node, op, index)
    root = CLIENT if node.small else index
    if len(parts) == 1:
        return reduce(*parts[0], last=True)
    return merge_tree([reduce(slot, box, last=False) for slot, box in parts], merge, root)


def _parts(node: Node, op: Reduce, index: int) -> list[tuple[Slot, Box]]:
    """The boxes of the source that feed one block of the result, each with its slot."""
    source = op.args[0]
    layout = source.layout
    if layout.axis is None:
        return [(CLIENT if source.small and node.small else 0, layout.box(0))]
    if op.axis is not None and op.axis != layout.axis:
        return [(index, layout.box(index))]
    filled = [block for block, size in enumerate(layout.parts) if size] or [0]
    if op.axis is None:
        return [(block, layout.box(block)) for block in filled]
    (kept,) = node.layout.box(index)
    return [(block, replaced(layout.box(block), 1 - op.axis, kept)) for block in filled]
