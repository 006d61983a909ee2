"""An operation that the planner has never heard of works through the protocol alone."""

import numpy as np

from mgdense.evaluation import evaluator
from mgdense.expr import work
from mgdense.layout import replaced
from mgdense.ops.elementwise import ufunc
from mgdense.plan.lower.builder import Inputs
from mgdense.plan.primitive import Primitive
from tests.helpers import check, sample


class FlipBlocks(Primitive):
    axis: int

    def lower(self, lowering, node, index):
        inputs, region = Inputs(), node.layout.region(index)
        flipped = replaced(region, self.axis, region[self.axis][::-1])
        values = lowering.bind(self.args, flipped, index, inputs)
        return lowering.step(self.label, work.Assemble.of(values, "C"), inputs, index)


def test_an_operation_needs_only_its_lowering(cpu):
    x = cpu.asarray(a := sample((6, 4)), parts=2) + 1
    by_rows = np.concatenate([a[2::-1], a[:2:-1]])
    for axis, expected in [(0, by_rows), (1, a[:, ::-1])]:  # the field is part of the plan's key
        twice = ufunc("add", *(FlipBlocks.like(x._node, axis) for _ in range(2)))
        check(evaluator.compute(cpu._runtime, [twice])[0], 2 * (expected + 1), exact=True)
        assert "flip_blocks x 2 on the workers" in evaluator.explain(cpu._runtime, [twice], "fetch")
