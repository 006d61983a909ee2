"""NumPy's reductions."""

from __future__ import annotations

from typing import Any

from mgdense.errors import ShapeError
from mgdense.expr.dtypes import BOOL, INT64, TYPES, DType, is_narrow, widened
from mgdense.expr.nodes import Node
from mgdense.layout import Layout
from mgdense.ops import client_vectors, views
from mgdense.ops.arguments import checked_axis
from mgdense.ops.conversion import convert, low_bits
from mgdense.ops.creation import positions
from mgdense.ops.elementwise import cast, check_blocks, ufunc, where, workable
from mgdense.primitives.reductions import Reduce
from mgdense.reducers import find

AxisLike = int | tuple[int, ...] | None


def reduced_axis(node: Node, axis: AxisLike) -> int | None:
    """The axis of a matrix that is reduced, or `None` if all axes are."""
    if axis is None:
        return None
    if not isinstance(axis, tuple):
        axis = checked_axis(node, axis)
        return axis if node.ndim == 2 else None
    axes = [checked_axis(node, each) for each in axis]
    if len(set(axes)) < len(axes) or (node.ndim and not axes):
        raise ShapeError(f"axis={axis} must name one or more axes of shape {node.shape}, each once")
    return None if len(axes) == node.ndim else axes[0]


def reduced_length(node: Node, axis: int | None) -> int:
    return node.size if axis is None else node.shape[axis]


def reduce(kind: str, node: Node, axis: int | None, result: DType, parameter: float = 0) -> Node:
    reducer = (found := find(kind, node.dtype, result)).reducer
    if node.ndim == 1:
        node = client_vectors.on_client(node) or node
    elif (matrix := views.transpose_source(node)) and (axis is not None or reducer.arity == 1):
        # Without the transpose, it can share a pass with the matrix's other reductions.
        node, axis = matrix, None if axis is None else 1 - axis
    args = (node, _positions_along(node, axis)) if reducer.arity == 2 else (node,)
    return Reduce.of(args, found, float(parameter), axis)


def _positions_along(node: Node, axis: int | None) -> Node:
    if axis is None:
        return positions(node.layout)
    along = positions(Layout((node.shape[axis],), 0, (node.shape[axis],)))
    return views.expand(along, node.shape, [axis])


def reduction(
    name: str,
    node: Node,
    axis: AxisLike = None,
    dtype: DType | None = None,
    keepdims: bool = False,
    ddof: float = 0,
) -> Node:
    """The NumPy function `name`: sum, prod, mean, var, std, min, ..., or a nan form."""
    node, along = workable(node), reduced_axis(node, axis)
    if not TYPES[node.dtype].is_real:
        name = name.removeprefix("nan")
    if dtype is None:
        result = _reduction(name, node, along, None, ddof)
    else:
        result = _in_type(name, node, along, dtype, ddof)
    return views.keep_dims(result, node, along) if keepdims else result


def _in_type(name: str, node: Node, axis: int | None, dtype: DType, ddof: float) -> Node:
    """A reduction with `dtype=`. In an integer type, NumPy truncates and wraps at every step."""
    if name in ("nansum", "nanprod"):
        name, node = name[3:], _without_nan(node, name == "nanprod")
    if name in ("sum", "prod"):
        terms = low_bits(node, dtype) if is_narrow(dtype) else workable(convert(node, dtype))
        return convert(reduce(name, terms, axis, terms.dtype), dtype)
    if dtype.kind not in "biu" or name.startswith("nan"):
        return convert(_reduction(name, node, axis, widened(dtype), ddof), dtype)
    if name == "std":
        return convert(ufunc("sqrt", _in_type("var", node, axis, dtype, ddof)), dtype)
    if name == "var":
        mean = views.keep_dims(_in_type("mean", node, axis, dtype, 0), node, axis)
        node = ufunc("square", ufunc("subtract", node, mean))
    count = max(reduced_length(node, axis) - ddof, 0)
    return convert(ufunc("divide", _in_type("sum", node, axis, dtype, 0), count), dtype)


def _without_nan(node: Node, replacement: float) -> Node:
    return where(ufunc("isnan", node), float(replacement), node)


def _reduction(name: str, node: Node, axis: int | None, dtype: DType | None, ddof: float) -> Node:
    real = TYPES[node.dtype].real if dtype is None else dtype
    match name:
        case "sum" | "prod":
            return reduce(name, node, axis, node.dtype if TYPES[node.dtype].is_real else INT64)
        case "nansum" | "nanprod":
            return reduce(name[3:], _without_nan(node, name == "nanprod"), axis, node.dtype)
        case "count_nonzero":
            return reduce("sum", cast(node, BOOL), axis, INT64)
        case "all" | "any":
            return reduce(name, cast(node, BOOL), axis, BOOL)
        case "mean":
            return reduce(name, node, axis, real, reduced_length(node, axis))
        case "nanmean":
            total = reduce("sum", _without_nan(node, 0), axis, TYPES[node.dtype].accumulator)
            count = reduce("sum", ufunc("equal", node, node), axis, INT64)
            return cast(ufunc("divide", total, count), real)
        case "var" | "std" | "nanvar" | "nanstd":
            return reduce(name, node, axis, real, ddof)
    if not reduced_length(node, axis):
        raise ShapeError(
            f"{name} of no elements has no value: the array has shape {node.shape}"
            + ("" if axis is None else f" and axis={axis}")
        )
    result = reduce(name, node, axis, INT64 if "arg" in name else node.dtype)
    if not name.startswith("nanarg"):
        return result
    return check_blocks(result, _reject_all_nan)


def _reject_all_nan(found: Any) -> Any:
    if (found < 0).any():
        raise ValueError("All-NaN slice encountered: nanargmin and nanargmax have no answer for it")
    return found
