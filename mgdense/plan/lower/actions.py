"""Lowers the roots that do something with each block: compact it, write it, describe or move it."""

from __future__ import annotations

from mgdense.expr import operations as ops
from mgdense.expr import work
from mgdense.expr.nodes import Node
from mgdense.plan.lower.builder import Inputs
from mgdense.plan.lower.compaction import compacted
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.steps import CLIENT, Role, Slot, Value


def acted(lowering: Lowering, root: Node) -> list[Value]:
    op, source = root.op, root.op.args[-1]
    deciding = op.args if type(op) is ops.Write else [source]
    on_client = all(x.placement is ops.ON_CLIENT for x in deciding)
    if type(op) is ops.Rehome:
        return [
            lowering.step("move", work.Keep(), [lowering.block(source, n)], n, role=Role.MOVE)
            for n in op.slots
        ]
    if type(op) is ops.Describe:
        made = [lowering.fetched(source)] if on_client else lowering.stored(source)
        return [lowering.described(block, "describe") for block in made]
    indices = lowering.each(range(source.layout.n_blocks))
    return [x for n in indices for x in _block(lowering, op, n, CLIENT if on_client else n)]


def _block(lowering: Lowering, op: ops.Op, index: int, slot: Slot) -> list[Value]:
    source, inputs = op.args[-1], Inputs()
    if type(op) is ops.Write:
        first, *rest = (lowering.values([x], x.layout.region(index), slot, inputs) for x in op.args)
        store = work.Store(first, op.sink, op.args[0].layout.region(index), index, tuple(rest))
        return [lowering.step("write", store, inputs, slot, fetch=True)]
    axis = op.axis if type(op) is ops.Compress else None
    kept = compacted(lowering, op.args[0], source, axis, index, slot)
    count = lowering.step("count", work.Count(axis or 0), [kept], slot, fetch=True)
    return [count] if type(op) is ops.Tally else [kept, count]
