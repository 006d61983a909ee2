"""Plans the blocks of a matrix product."""

from __future__ import annotations

from collections.abc import Sequence

from mgdense.expr import work
from mgdense.expr.dtypes import DType, accumulator
from mgdense.expr.nodes import Node, Product
from mgdense.expr.program import Fused
from mgdense.layout import box_shape, whole
from mgdense.plan.planner import Planner
from mgdense.plan.steps import CLIENT, Inputs, Slot, Value, step
from mgdense.plan.trees import merge_tree


def product_block(planner: Planner, node: Node, op: Product, index: int) -> Value:
    a, b = op.args
    rows, cols = box = node.layout.box(index)
    shape, order = box_shape(box), node.layout.order
    symmetric = op.symmetric and rows == cols

    def multiply(inner: range, slot: Slot, dtype: DType, to_host: bool) -> Value:
        inputs = Inputs()
        left = planner.fuse([a], (rows, inner), slot, inputs)
        right = planner.fuse([b], (inner, cols), slot, inputs)
        product = work.Multiply(left, right, dtype, order, symmetric, to_host)
        label = "gram" if symmetric else "gemm"
        return step(label, product, inputs, slot, shape, dtype, order, to_host=to_host)

    def merge(partials: Sequence[Value], slot: Slot, last: bool) -> Value:
        dtype = node.dtype if last else partials[0].dtype
        total = Fused.total(partials, dtype)
        assemble = work.Assemble(shape, dtype, order, ((total, whole(shape)),))
        return step("merge", assemble, partials, slot, shape, dtype, order, on_cpu=node.small)

    if op.split != "inner" or not a.shape[1]:
        on_client = a.small and b.small and node.small
        return multiply(range(a.shape[1]), CLIENT if on_client else index, node.dtype, node.small)
    lead = max((a, b), key=lambda x: x.nbytes if x.layout.axis == int(x is a) else -1).layout
    partials = [
        multiply(range(start, start + size), slot, accumulator(node.dtype), node.small)
        for slot, (start, size) in enumerate(zip(lead.offsets, lead.parts, strict=False))
        if size
    ]
    return merge_tree(partials, merge, CLIENT if node.small else index)
