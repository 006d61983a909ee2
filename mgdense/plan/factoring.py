"""Plans the QR tree: a triangular factor for each block of rows, and a tree of merges."""

from __future__ import annotations

from collections.abc import Sequence

from mgdense.expr import work
from mgdense.expr.nodes import Node, Triangle
from mgdense.expr.program import Fused
from mgdense.layout import by_rows, spans
from mgdense.plan.planner import Planner
from mgdense.plan.steps import CLIENT, Inputs, Slot, Step, Value, step
from mgdense.plan.trees import merge_tree


def triangle_block(planner: Planner, node: Node, op: Triangle, index: int) -> Value:
    lead, width = op.args[0].layout, node.shape[0]
    blocks = by_rows(lead)
    in_panels = lead.axis == 1 or any(matrix.patchwork for matrix in op.args)

    def factor(rows: range, slot: int, after: tuple[Step, ...] = ()) -> Step:
        inputs = Inputs()
        boxes = [(rows, range(matrix.shape[1])) for matrix in op.args]
        groups = (
            planner.fuse([x], box, slot, inputs) for x, box in zip(op.args, boxes, strict=True)
        )
        job = work.Factor(tuple(groups), 1, planner.panel_bytes)
        made = step("qr", job, inputs, slot, node.shape, node.dtype, to_host=True)
        made.after = after
        return made

    def merge(factors: Sequence[Value], slot: Slot, last: bool) -> Value:
        stacked = (Fused.reading(n, node.shape, node.dtype) for n in range(len(factors)))
        job = work.Factor(tuple(stacked), 0, planner.panel_bytes)
        return step("qr_merge", job, factors, slot, node.shape, node.dtype, on_cpu=True)

    partials = []
    for slot in [slot for slot, size in enumerate(blocks.parts) if size] or [0]:
        rows = blocks.box(slot)[0]
        if not in_panels or not rows:
            partials.append(factor(rows, slot))
            continue
        for span in spans(len(rows), max(width, planner.panel_bytes // (8 * width))):
            with planner.panel(gate := planner.pacer.admit(slot, planner.panel_bytes)):
                partials.append(factor(rows[span.start : span.stop], slot, gate))
            planner.pacer.used_by(partials[-1], slot, planner.panel_bytes)
    merged = merge_tree(partials, merge, CLIENT) if partials[1:] else partials[0]
    return merged if node.small else planner.anchored(merged, 0, "C")
