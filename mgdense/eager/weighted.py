"""NumPy's weighted mean."""

from __future__ import annotations

from mgdense.errors import ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import FLOAT64, TYPES
from mgdense.expr.nodes import Node
from mgdense.ops import creation, views
from mgdense.ops.elementwise import Operand, as_node, cast, common_type, ufunc
from mgdense.ops.reductions import AxisLike, reduced_axis, reduced_length, reduction
from mgdense.runtime.base import Runtime


def average(
    runtime: Runtime,
    a: Operand,
    axis: AxisLike = None,
    weights: Operand = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Node | tuple[Node, Node]:
    node = as_node(a)
    along = reduced_axis(node, axis)
    if weights is None:
        mean = reduction("mean", node, along, None, keepdims)
        total = creation.constant(reduced_length(node, along), mean.dtype)
    else:
        factors = _aligned(as_node(weights), node, along)
        dtype = common_type(node, factors) if TYPES[node.dtype].is_real else FLOAT64
        node, factors = cast(node, FLOAT64), cast(factors, FLOAT64)
        total = reduction("sum", factors, along, None, keepdims)
        if not evaluator.compute(runtime, [reduction("all", total)])[0]:
            raise ZeroDivisionError("the weights add up to 0, so there is no average")
        terms = reduction("sum", ufunc("multiply", node, factors), along, None, keepdims)
        mean, total = cast(ufunc("divide", terms, total), dtype), cast(total, dtype)
    return (mean, views.broadcast(total, mean.shape)) if returned else mean


def _aligned(weights: Node, node: Node, axis: int | None) -> Node:
    if weights.shape == node.shape:
        return weights
    if axis is not None and weights.shape == (node.shape[axis],):
        return views.as_row(weights) if axis else views.as_column(weights)
    raise ShapeError(
        f"average: the weights have shape {weights.shape} and the array {node.shape}; they need "
        "that shape, or else axis= and one weight for each entry along it"
    )
