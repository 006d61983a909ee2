"""NumPy's weighted mean and covariance. Weights are checked at the call."""

from __future__ import annotations

from typing import Any

from mgdense.callers import warn
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.evaluation.evaluator import compute
from mgdense.expr.dtypes import FLOAT64, TYPES
from mgdense.expr.nodes import Node
from mgdense.ops import creation, views
from mgdense.ops.algebra import products
from mgdense.ops.algebra.covariance import centre, clip_to_range, finish, observations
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
        if not compute(runtime, [reduction("all", total)])[0]:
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


def cov(
    runtime: Runtime,
    m: Operand,
    y: Operand = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Operand = None,
    aweights: Operand = None,
    *,
    dtype: Any = None,
) -> Node:
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"ddof must be an integer, got {ddof!r}")
    ddof = int(not bias) if ddof is None else ddof
    x = observations(m, y, rowvar)
    counts = _weights(runtime, fweights, "fweights", x)
    trust = _weights(runtime, aweights, "aweights", x)
    if (weights := trust if counts is None else counts) is None:
        centred, freedom = centre(x), float(x.shape[0] - ddof)
    else:
        if counts is not None and trust is not None:
            weights = ufunc("multiply", counts, trust)
        trusted = weights if trust is None else ufunc("multiply", weights, trust)
        total, lost = map(
            float, compute(runtime, [reduction("sum", w) for w in (weights, trusted)])
        )
        if not total:
            raise ZeroDivisionError("the weights add up to 0, so there is no covariance")
        mean = ufunc("divide", reduction("sum", ufunc("multiply", x, weights), 0), total)
        # The root on both sides keeps the product symmetric.
        centred = ufunc("subtract", x, clip_to_range(mean, x))
        centred = ufunc("multiply", centred, ufunc("sqrt", weights))
        freedom = total - ddof * lost / total
    if freedom <= 0:
        warn(f"Degrees of freedom <= 0: {x.shape[0]} observations with ddof={ddof}", RuntimeWarning)
    squares = products.gram(centred, runtime.precision)
    return finish(ufunc("divide", squares, max(freedom, 0.0)), dtype)


def _weights(runtime: Runtime, given: Operand, name: str, x: Node) -> Node | None:
    """Checks weights, and returns them as a column. The errors have NumPy's types."""
    if given is None:
        return None
    weights = cast(as_node(given), FLOAT64)
    if weights.shape != x.shape[:1]:
        raise RuntimeError(
            f"{name} has shape {weights.shape}; it needs one weight for each of the "
            f"{x.shape[0]} observations"
        )
    tests = ufunc("less", weights, 0), ufunc("not_equal", weights, ufunc("rint", weights))
    negative, broken = compute(runtime, [reduction("count_nonzero", test) for test in tests])
    if broken and name == "fweights":
        raise TypeError(f"fweights must be integers, and {broken} are not; aweights takes any")
    if negative:
        raise InvalidDataError(f"{name} cannot be negative, and {negative} of them are")
    return views.as_column(weights)
