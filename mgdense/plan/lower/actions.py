"""Lowers the roots that do something with each block: compact it, write it, describe or move it."""

from __future__ import annotations

from mgdense.expr import operations as ops
from mgdense.expr import work
from mgdense.expr.dtypes import BOOL, INT64
from mgdense.expr.nodes import Node
from mgdense.layout import Layout, box_shape, whole
from mgdense.plan.lower.boxes import Lowering
from mgdense.plan.lower.ledger import Inputs
from mgdense.plan.steps import CLIENT, Slot, Value


def acted(lowering: Lowering, root: Node) -> list[Value]:
    op, source = root.op, root.op.args[-1]
    on_client = source.placement is ops.ON_CLIENT
    if type(op) is ops.Rehome:
        blocks = (lowering.block(source, slot) for slot in op.slots)
        return [
            lowering.step("move", work.Keep(), [x], x.slot, x.shape, x.dtype, x.order)
            for x in blocks
        ]
    if type(op) is ops.Describe:
        made = [lowering.fetched(source)] if on_client else lowering.stored(source)
        return [lowering.described(block, "describe") for block in made]
    indices = lowering.each(range(source.layout.n_blocks))
    return [x for n in indices for x in _block(lowering, op, n, CLIENT if on_client else n)]


def _block(lowering: Lowering, op: ops.Op, index: int, slot: Slot) -> list[Value]:
    source, inputs = op.args[-1], Inputs()
    box, order = source.layout.box(index), source.layout.order
    facts = (slot, box_shape(box), source.dtype)
    if type(op) is ops.Write:
        store = work.Store(lowering.values([source], box, slot, inputs), op.sink, box, index)
        return [lowering.step("write", store, inputs, slot, (), BOOL, result_on_host=True)]
    if type(op) is ops.Compress:
        axis, picks = op.axis, _picks(lowering, op.args[0], box[op.axis], slot)
        values = lowering.values([source], box, slot, inputs)
        gather = work.Gather(values, inputs.number(picks), axis, order, ascending=True)
        kept = lowering.step("compress", gather, inputs, *facts, order)
    else:
        select = work.Select(
            *(lowering.values([x], box, slot, inputs, tiles=True) for x in op.args)
        )
        axis, kept = 0, lowering.step("select", select, inputs, *facts)
    return [
        kept,
        lowering.step("count", work.Count(axis), [kept], slot, (), INT64, result_on_host=True),
    ]


def _picks(lowering: Lowering, mask: Node, span: range, slot: Slot) -> Value:
    def scan() -> Value:
        inputs, shape = Inputs(), (len(span),)
        flags = lowering.values([mask], (span,), slot, inputs)
        positions = lowering.values(
            [Node(Layout(shape), INT64, ops.Position(()))], whole(shape), slot, inputs
        )
        return lowering.step("scan", work.Select(flags, positions), inputs, slot, shape, INT64)

    return lowering.once(("picks", mask, span, lowering.worker(slot)), scan)
