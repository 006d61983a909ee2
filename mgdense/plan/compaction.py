"""Plans compaction: flag, scan and move within each block, and report each block's count."""

from __future__ import annotations

from mgdense.expr import work
from mgdense.expr.dtypes import INT64
from mgdense.expr.nodes import Node, Position
from mgdense.layout import Layout, box_shape, whole
from mgdense.plan.planner import Planner
from mgdense.plan.steps import CLIENT, Inputs, Slot, Value, step


def selected(planner: Planner, flags: Node, values: Node) -> list[tuple[Value, Value]]:
    """For each block of `values`, its flagged elements and their count."""
    blocks: list[tuple[Value, Value]] = []
    for index in range(values.layout.n_blocks):
        slot = CLIENT if values.small else index
        box, inputs = values.layout.box(index), Inputs()
        select = work.Select(*(planner.fuse([x], box, slot, inputs) for x in (flags, values)))
        kept = step("select", select, inputs, slot, box_shape(box), values.dtype)
        blocks.append((kept, _count(kept, 0)))
    return blocks


def compressed(planner: Planner, mask: Node, source: Node, axis: int) -> list[tuple[Value, Value]]:
    """For each block of `source`, the rows or columns that `mask` keeps and their count."""
    layout = source.layout
    blocks: list[tuple[Value, Value]] = []
    for index in range(layout.n_blocks):
        slot = CLIENT if source.small else index
        box, inputs = layout.box(index), Inputs()
        picks = _picks(planner, mask, box[axis], slot)
        values = planner.fuse([source], box, slot, inputs)
        gather = work.Gather(values, inputs.number(picks), axis, layout.order, ascending=True)
        kept = step("compress", gather, inputs, slot, box_shape(box), source.dtype, layout.order)
        blocks.append((kept, _count(kept, axis)))
    return blocks


def _picks(planner: Planner, mask: Node, span: range, slot: Slot) -> Value:
    def scan() -> Value:
        inputs, shape = Inputs(), (len(span),)
        flags = planner.fuse([mask], (span,), slot, inputs)
        positions = Node(Layout(shape), INT64, Position(()))
        select = work.Select(flags, planner.fuse([positions], whole(shape), slot, inputs))
        return step("scan", select, inputs, slot, shape, INT64)

    picks: Value = planner.once(("picks", mask, span, planner.worker(slot)), scan)
    return picks


def _count(block: Value, axis: int) -> Value:
    return step("count", work.Count(axis), [block], block.slot, (), INT64, to_host=True)
