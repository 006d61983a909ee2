"""Lowers the roots that do something with each block: compact it, write it, describe or move it."""

from __future__ import annotations

from functools import partial

from mgdense.expr import operations as ops
from mgdense.expr import work
from mgdense.expr.dtypes import INT64
from mgdense.expr.nodes import Node
from mgdense.layout import Layout, whole
from mgdense.plan.lower.boxes import Lowering
from mgdense.plan.lower.ledger import Inputs
from mgdense.plan.steps import CLIENT, Slot, Value


def acted(lowering: Lowering, root: Node) -> list[Value]:
    op, source = root.op, root.op.args[-1]
    on_client = source.placement is ops.ON_CLIENT
    if type(op) is ops.Rehome:
        return [
            lowering.step("move", work.Keep(), [lowering.block(source, n)], n) for n in op.slots
        ]
    if type(op) is ops.Describe:
        made = [lowering.fetched(source)] if on_client else lowering.stored(source)
        return [lowering.described(block, "describe") for block in made]
    indices = lowering.each(range(source.layout.n_blocks))
    return [x for n in indices for x in _block(lowering, op, n, CLIENT if on_client else n)]


def _block(lowering: Lowering, op: ops.Op, index: int, slot: Slot) -> list[Value]:
    source, inputs, axis = op.args[-1], Inputs(), 0
    values = partial(
        lowering.values, box=(box := source.layout.box(index)), slot=slot, inputs=inputs
    )
    if type(op) is ops.Write:
        store = work.Store(values([source]), op.sink, box, index)
        return [lowering.step("write", store, inputs, slot, fetch=True)]
    if type(op) is ops.Compress:
        axis, picks = op.axis, inputs.number(_picks(lowering, op.args[0], box[op.axis], slot))
        gather = work.Gather(
            values([source], tiles=True), picks, axis, source.layout.order, ascending=True
        )
        kept = lowering.step("compress", gather, inputs, slot)
    else:
        select = work.Select(*(values([arg], tiles=True) for arg in op.args))
        kept = lowering.step("select", select, inputs, slot)
    return [kept, lowering.step("count", work.Count(axis), [kept], slot, fetch=True)]


def _picks(lowering: Lowering, mask: Node, span: range, slot: Slot) -> Value:
    def scan() -> Value:
        inputs, positions = Inputs(), Node(Layout((len(span),)), INT64, ops.Position(()))
        flags = lowering.values([mask], (span,), slot, inputs)
        select = work.Select(flags, lowering.values([positions], whole(flags.shape), slot, inputs))
        return lowering.step("scan", select, inputs, slot)

    return lowering.once(("picks", mask, span, lowering.worker(slot)), scan)
