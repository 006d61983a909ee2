"""NumPy's medians and quantiles, from the values at the ranks on either side."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.errors import ShapeError
from mgdense.expr.dtypes import FLOAT64, INT64, TYPES, DType, HostArray
from mgdense.expr.nodes import Node
from mgdense.layout import Layout, Shape
from mgdense.ops import creation, views
from mgdense.ops.arguments import no_out
from mgdense.ops.elementwise import Operand, as_node, cast, ufunc, where, workable
from mgdense.ops.ordering.ranks import at_ranks
from mgdense.ops.reductions import AxisLike, reduced_axis, reduced_length, reduction
from mgdense.ops.shapes import joining, reshaping
from mgdense.ops.unsupported import unsupported

_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "rint"}
_METHODS = ("linear", *_ROUNDINGS, "midpoint")


def median(
    name: str,
    a: Node,
    axis: AxisLike = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Node:
    return quantile(name, a, 0.5, axis, out, overwrite_input, "midpoint", keepdims)


def quantile(
    name: str,
    a: Operand,
    q: Any,
    axis: AxisLike = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: None = None,
) -> Node:
    """The NumPy function `name`: quantile, percentile, median, or a nan form."""
    no_out(out)
    if weights is not None:
        raise unsupported("a quantile with weights=")
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}, got {method!r}")
    given, scale = np.asarray(q), 100 if name.endswith("percentile") else 1
    if given.dtype.kind not in "iuf":
        raise TypeError(f"q must be a number or a list of numbers, got {q!r}")
    if not (fits := (given >= 0) & (given <= scale)).all():
        hint = "; np.percentile takes percentages" if scale == 1 else ""
        raise ValueError(f"q must be between 0 and {scale}, got {given[~fits][0]}{hint}")
    if method == "linear" and scale == 1 and given.dtype.kind != "f":
        method = "lower"  # as in NumPy, integers then stay exact
    node = as_node(a)
    dtype = workable(node).dtype
    if method not in _ROUNDINGS:
        weight = q if type(q) in (int, float) else given.dtype
        dtype = np.result_type(dtype, weight) if TYPES[dtype].is_real else FLOAT64
    method = "median" if name.endswith("median") else method
    axis = reduced_axis(node, tuple(axis) if isinstance(axis, list) else axis)
    q, skips_nan = given.astype(FLOAT64) / scale, name.startswith("nan")
    shape, length = _result_shape(node, q, axis, keepdims), reduced_length(node, axis)
    if not length and not TYPES[dtype].is_real:
        raise ShapeError(
            f"a quantile of no integers has no value: the array has shape {node.shape}"
        )
    if not (node.size and q.size):
        return creation.constant(np.nan if TYPES[dtype].is_real else 0, dtype, Layout(shape))
    is_real, last = TYPES[node.dtype].is_real, np.array(length - 1)
    if skips_nan and is_real:  # NaN ranks last, and is the answer where there is nothing else
        missing = reshaping.reshape(reduction("sum", ufunc("isnan", node), axis), (-1, 1))
        last = _apply_now("maximum", _apply_now("subtract", last, missing), 0)
    places, count = _apply_now("multiply", last, q.reshape(1, -1)), node.size // length

    ways = [_ROUNDINGS[method]] if method in _ROUNDINGS else ["floor", "ceil"]
    ranks = [_apply_now(way, places) for way in ways]
    joined = joining.concatenate(ranks, 1) if isinstance(places, Node) else np.hstack(ranks)
    table = views.broadcast(cast(as_node(joined), INT64), (count, joined.shape[1]))
    found = at_ranks(node, axis, table, is_real and not skips_nan)
    if method not in _ROUNDINGS:
        found = _interpolate(found, places, method, dtype)
    return reshaping.reshape(views.transpose(cast(found, dtype)), shape)


def _apply_now(name: str, *operands: Any) -> Any:
    """Applies a ufunc in NumPy if no operand is a node, since each node takes time to plan."""
    is_lazy = any(isinstance(x, Node) for x in operands)
    return ufunc(name, *operands) if is_lazy else getattr(np, name)(*operands)


def _result_shape(node: Node, q: HostArray, axis: int | None, keepdims: bool) -> Shape:
    kept = [size if axis == 1 - n else 1 for n, size in enumerate(node.shape)]
    shape = (*q.shape, *(kept if keepdims else [] if axis is None else [kept[1 - axis]]))
    if len(shape) > 2:
        raise ShapeError(
            f"q of shape {q.shape} would give a result of shape {shape}, and arrays have at most "
            "2 dimensions; give q as a number or a flat list, and with a list leave keepdims out"
        )
    return shape


def _interpolate(both: Node, places: Any, method: str, dtype: DType) -> Node:
    """`places` are ranks that need not be whole, and `both` the values below and above them."""
    both, width = cast(both, TYPES[both.dtype].real), places.shape[1]
    low, high = views.part(both, 1, range(width)), views.part(both, 1, range(width, 2 * width))
    share = (
        _apply_now("subtract", places, _apply_now("floor", places)) if method == "linear" else 0.5
    )
    rest, share = (as_node(x, dtype) for x in (_apply_now("subtract", 1, share), share))
    unbounded = ufunc("add", ufunc("multiply", low, rest), ufunc("multiply", high, share))
    if method == "median":
        usual = ufunc("multiply", ufunc("add", low, high), share)
        return where(ufunc("isfinite", usual), usual, unbounded)
    gap = ufunc("subtract", high, low)
    usual = where(  # NumPy's steps, for its bits
        ufunc("less", share, 0.5),
        ufunc("add", low, ufunc("multiply", gap, share)),
        ufunc("subtract", high, ufunc("multiply", gap, rest)),
    )
    return where(ufunc("equal", low, high), low, where(ufunc("isfinite", usual), usual, unbounded))
