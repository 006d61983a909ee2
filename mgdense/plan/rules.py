"""The rule that plans a block for each blockwise operation."""

from __future__ import annotations

from collections.abc import Sequence

from mgdense.expr import work
from mgdense.expr.nodes import MapBlocks, Node, Once, Op, Product, Reduce, Stored
from mgdense.layout import box_shape
from mgdense.plan.planner import BlockRule, Planner
from mgdense.plan.products import product_block
from mgdense.plan.reductions import reduced_block
from mgdense.plan.steps import CLIENT, Given, Value, step


def _stored(planner: Planner, node: Node, op: Stored, index: int) -> Value:
    shape = box_shape(node.layout.box(index))
    return Given(shape, node.dtype, node.layout.order, index, False, op.blocks[index])


def _once(planner: Planner, node: Node, op: Once, index: int) -> Value:
    slot = CLIENT if node.small else index
    return planner.region(op.args[0], node.layout.box(index), slot, node.layout.order)


def _called(planner: Planner, node: Node, op: MapBlocks, index: int) -> Value:
    order = node.layout.order
    block = planner.region(op.args[0], node.layout.box(index), index)
    call = work.Call(op.function, node.dtype, order, op.cast)
    inputs = [planner.anchored(block, index, order)]
    return step("map_blocks", call, inputs, index, block.shape, node.dtype, order)


_RULES: dict[type[Op], BlockRule] = {
    Stored: _stored,
    Once: _once,
    MapBlocks: _called,
    Reduce: reduced_block,
    Product: product_block,
}


def planner_for(roots: Sequence[Node], n_workers: int) -> Planner:
    return Planner(roots, n_workers, _RULES)
