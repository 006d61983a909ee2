"""The rule that plans a block for each blockwise operation."""

from __future__ import annotations

from mgdense.expr import work
from mgdense.expr.nodes import MapBlocks, Node, Once, Op, Product, Reduce, Stored, Take, Triangle
from mgdense.layout import box_shape
from mgdense.plan.factoring import triangle_block
from mgdense.plan.planner import BlockRule, Planner
from mgdense.plan.products import product_block
from mgdense.plan.reductions import passes_of, reduced_block
from mgdense.plan.snapshot import Snapshot
from mgdense.plan.steps import CLIENT, Value, step


def _stored(planner: Planner, node: Node, op: Stored, index: int) -> Value:
    return planner.leaf(node, box_shape(node.layout.box(index)), index, index)


def _once(planner: Planner, node: Node, op: Once, index: int) -> Value:
    slot = CLIENT if node.small else index
    return planner.region(op.args[0], node.layout.box(index), slot, node.layout.order)


def _called(planner: Planner, node: Node, op: MapBlocks, index: int) -> Value:
    order = node.layout.order
    block = planner.region(op.args[0], node.layout.box(index), index)
    call = work.Call(op.function, node.dtype, order, op.cast)
    inputs = [planner.anchored(block, index, order)]
    return step("map_blocks", call, inputs, index, block.shape, node.dtype, order)


def _taken(planner: Planner, node: Node, op: Take, index: int) -> Value:
    slot = CLIENT if node.small and op.args[0].small else index
    return planner.taken(node, op, node.layout.box(index), slot)


def _multiplied(planner: Planner, node: Node, op: Product, index: int) -> Value:
    rule = reduced_block if node in passes_of(planner).of else product_block
    return rule(planner, node, op, index)


_RULES: dict[type[Op], BlockRule] = {
    Stored: _stored,
    Once: _once,
    Take: _taken,
    MapBlocks: _called,
    Reduce: reduced_block,
    Product: _multiplied,
    Triangle: triangle_block,
}


def planner_for(snapshot: Snapshot, n_workers: int, panel_bytes: int) -> Planner:
    return Planner(snapshot, n_workers, panel_bytes, _RULES)
