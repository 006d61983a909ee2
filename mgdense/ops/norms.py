"""Inner products and norms. Products are formed in 64 bits, so float32 ones are exact."""

from __future__ import annotations

from mgdense.errors import ShapeError
from mgdense.expr.dtypes import BOOL, FLOAT32, FLOAT64, accumulator, floating
from mgdense.expr.nodes import Node
from mgdense.ops.creation import constant
from mgdense.ops.elementwise import Operand, as_node, cast, common_type, ufunc
from mgdense.ops.reductions import AxisLike, reduce, reduced_axis, reduced_length


def vdot(x: Operand, y: Operand, name: str = "vdot") -> Node:
    dtype = common_type(x, y)
    left, right = (as_node(operand, accumulator(dtype)) for operand in (x, y))
    if left.shape != right.shape:
        raise ShapeError(f"{name} needs equal shapes, got {left.shape} and {right.shape}")
    products = ufunc("multiply", left, right)
    if dtype == BOOL:
        return reduce("any", cast(products, BOOL), None, BOOL)
    return reduce("sum", products, None, dtype)


def dot(u: Node, v: Node) -> Node:
    if u.ndim != 1 or v.ndim != 1:
        raise ShapeError(
            f"dot takes two vectors, got shapes {u.shape} and {v.shape}; "
            "use mg.vdot for equal shapes, or @ for a matrix product"
        )
    return vdot(u, v, "dot")


def _squares(node: Node) -> Node:
    return ufunc("square", cast(node, FLOAT64))


def _magnitudes(node: Node) -> Node:
    return ufunc("absolute", cast(node, floating(node.dtype)))


def squared_norm(node: Node, axis: AxisLike = None) -> Node:
    return reduce("sum", _squares(node), reduced_axis(node, axis), floating(node.dtype))


def nrm1(node: Node, axis: AxisLike = None) -> Node:
    return reduce("sum", _magnitudes(node), reduced_axis(node, axis), floating(node.dtype))


def nrm2(node: Node, axis: AxisLike = None) -> Node:
    along = reduced_axis(node, axis)
    if node.dtype == FLOAT64:
        return reduce("scaled_norm", node, along, FLOAT64)
    # The square of any other type fits in float64.
    return reduce(
        "root_of_sum", _squares(node), along, FLOAT32 if node.dtype == FLOAT32 else FLOAT64
    )


def nrm_max(node: Node, axis: AxisLike = None) -> Node:
    along = reduced_axis(node, axis)
    largest = reduce("max", _magnitudes(node), along, floating(node.dtype))
    return largest if reduced_length(node, along) else constant(0, largest.dtype, largest.layout)
