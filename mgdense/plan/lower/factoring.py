"""Lowers the QR tree: a triangular factor for each block of rows, and a tree of merges."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from mgdense.expr import work
from mgdense.expr.formula import Fused
from mgdense.expr.nodes import Node
from mgdense.expr.operations import ON_CLIENT, Triangle
from mgdense.layout import as_slice, by_rows, spans
from mgdense.plan.lower.builder import Inputs
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.lower.trees import merge_tree
from mgdense.plan.steps import CLIENT, Slot, Value


def triangle_block(lowering: Lowering, node: Node, op: Triangle, index: int) -> Value:
    lead, width, panel = op.args[0].layout, node.shape[0], lowering.panel_bytes
    blocks, facts = by_rows(lead), (node.shape, node.dtype)
    in_panels = lead.axis == 1 or not lowering.fusion.pieced.isdisjoint(op.args)

    def factor(rows: range, slot: int) -> Value:
        inputs = Inputs()
        groups = (lowering.values([x], (rows, range(x.shape[1])), slot, inputs) for x in op.args)
        spec = work.Factor(tuple(groups), 1, panel)
        return lowering.step("qr", spec, inputs, slot, fetch=True, after=lowering.gate)

    def merge(factors: Sequence[Value], slot: Slot, last: bool) -> Value:
        spec = work.Factor(tuple(Fused.reading(n, *facts) for n in range(len(factors))), 0, panel)
        return lowering.step("qr_merge", spec, factors, slot, on_host=True)

    partials = []
    for slot in lowering.each([slot for slot, size in enumerate(blocks.parts) if size] or [0]):
        if not (rows := blocks.region(slot)[0]) or not in_panels:
            partials.append(factor(rows, slot))
            continue
        for span in spans(len(rows), max(width, panel // (8 * width))):
            make = partial(factor, rows[as_slice(span)], slot)
            partials.append(lowering.paced(slot, panel, make))
    merged = merge_tree(partials, merge, CLIENT, small=True) if partials[1:] else partials[0]
    return merged if node.placement is ON_CLIENT else lowering.anchored(merged, 0, "C")
