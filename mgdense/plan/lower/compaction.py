"""Lowers the compaction of one block: a scan of its mask, and a copy of what that flags."""

from __future__ import annotations

from mgdense.expr import work
from mgdense.expr.dtypes import INT64
from mgdense.expr.nodes import Node
from mgdense.expr.operations import ON_CLIENT, Filtered, Position
from mgdense.layout import Layout, whole
from mgdense.plan.lower.builder import Inputs
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.steps import CLIENT, Slot, Value


def filtered_block(lowering: Lowering, node: Node, op: Filtered, index: int) -> Value:
    mask, source = op.args
    slot = CLIENT if node.placement is source.placement is ON_CLIENT else index
    count = len(node.layout.region(index)[op.axis or 0])
    return compacted(lowering, mask, source, op.axis, index, slot, count)


def compacted(
    lowering: Lowering,
    mask: Node,
    source: Node,
    axis: int | None,
    index: int,
    slot: Slot,
    count: int | None = None,
) -> Value:
    """A block's flagged rows or columns, or with no axis its flagged elements."""
    region, inputs = source.layout.region(index), Inputs()
    if axis is None:
        flags, values = (lowering.values([x], region, slot, inputs, True) for x in (mask, source))
        return lowering.step("select", work.Select(flags, values, count), inputs, slot)
    picks = inputs.number(_picks(lowering, mask, region[axis], slot, count))
    values = lowering.values([source], region, slot, inputs, tiles=True)
    gather = work.Gather(values, picks, axis, source.layout.order, ascending=True)
    return lowering.step("compress", gather, inputs, slot)


def _picks(lowering: Lowering, mask: Node, span: range, slot: Slot, count: int | None) -> Value:
    def scan() -> Value:
        inputs, positions = Inputs(), Node(Layout((len(span),)), INT64, Position(()))
        flags = lowering.values([mask], (span,), slot, inputs)
        numbers = lowering.values([positions], whole(flags.shape), slot, inputs)
        return lowering.step("scan", work.Select(flags, numbers, count), inputs, slot)

    return lowering.once(("picks", mask, span, lowering.worker(slot), count), scan)
