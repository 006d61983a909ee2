"""Lowers a routine: one step for each block, from which each of its results is picked."""

from __future__ import annotations

from mgdense.expr import work
from mgdense.expr.nodes import Node
from mgdense.expr.operations import ON_CLIENT, ByBlock
from mgdense.layout import region_shape
from mgdense.plan.lower.builder import Inputs
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.steps import CLIENT, Value


def routine_block(lowering: Lowering, node: Node, op: ByBlock, index: int) -> Value:
    (matrix, *tables), shape = op.args, region_shape(node.layout.region(index))
    slot = CLIENT if all(x.placement is ON_CLIENT for x in (node, *op.args)) else index

    def lowered() -> Value:
        inputs, region = Inputs(), matrix.layout.region(index)
        values = lowering.values([matrix], region, slot, inputs, tiles=True)
        read = tuple(lowering.values([x], x.layout.region(index), slot, inputs) for x in tables)
        spec = work.RunRoutine(op.routine, values, read, region, shape, op.dtypes)
        return lowering.step(op.label, spec, inputs, slot)

    made = lowering.once(("routine", op.routine, op.args, op.dtypes, shape, slot), lowered)
    if len(op.dtypes) == 1:
        return made
    return lowering.step("pick", work.Pick(op.result, shape, node.dtype), [made], slot)
