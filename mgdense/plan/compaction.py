"""Plans compaction: flag, scan and move within each block, and report each block's count."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mgdense.expr import work
from mgdense.expr.dtypes import INT64
from mgdense.expr.nodes import Node, Position
from mgdense.layout import Layout, box_shape, whole
from mgdense.plan.planner import Planner
from mgdense.plan.steps import CLIENT, Inputs, Slot, Value, step

Kept = tuple[list[Value], list[Value]]
"""The blocks that stay on the workers; and each block's count, after the block if it is NumPy."""


def flagged_elements(planner: Planner) -> Kept:
    """The roots are the flags and the values."""
    (flags, values), blocks = planner.roots, []
    for index in range(values.layout.n_blocks):
        slot = CLIENT if values.small else index
        box, inputs = values.layout.box(index), Inputs()
        select = work.Select(*(planner.fuse([x], box, slot, inputs) for x in (flags, values)))
        blocks.append(step("select", select, inputs, slot, box_shape(box), values.dtype))
    return _with_counts(blocks, 0)


def masked_rows(planner: Planner) -> Kept:
    """The roots are the mask and the arrays."""
    return _with_counts(list(_masked(planner, 0)), 0)


def masked_columns(planner: Planner) -> Kept:
    return _with_counts(list(_masked(planner, 1)), 1)


def _masked(planner: Planner, axis: int) -> Iterator[Value]:
    mask, *sources = planner.roots
    for source in sources:
        layout = source.layout
        for index in range(layout.n_blocks):
            slot = CLIENT if source.small else index
            box, inputs = layout.box(index), Inputs()
            picks = _picks(planner, mask, box[axis], slot)
            values = planner.fuse([source], box, slot, inputs)
            gather = work.Gather(values, inputs.number(picks), axis, layout.order, ascending=True)
            yield step("compress", gather, inputs, slot, box_shape(box), source.dtype, layout.order)


def _picks(planner: Planner, mask: Node, span: range, slot: Slot) -> Value:
    def scan() -> Value:
        inputs, shape = Inputs(), (len(span),)
        flags = planner.fuse([mask], (span,), slot, inputs)
        positions = Node(Layout(shape), INT64, Position(()))
        select = work.Select(flags, planner.fuse([positions], whole(shape), slot, inputs))
        return step("scan", select, inputs, slot, shape, INT64)

    picks: Value = planner.once(("picks", mask, span, planner.worker(slot)), scan)
    return picks


def _with_counts(blocks: Sequence[Value], axis: int) -> Kept:
    keep, fetch = list[Value](), list[Value]()
    for block in blocks:
        (fetch if block.in_numpy else keep).append(block)
        fetch.append(step("count", work.Count(axis), [block], block.slot, (), INT64, to_host=True))
    return keep, fetch
