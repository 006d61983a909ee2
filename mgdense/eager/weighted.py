"""NumPy's weighted mean, covariance and correlation. Weights are checked at the call."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.callers import warn
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.evaluation.evaluator import compute
from mgdense.expr.dtypes import FLOAT64, TYPES
from mgdense.expr.nodes import Node
from mgdense.ops import conversion, creation, views
from mgdense.ops.algebra import diagonals, norms, products
from mgdense.ops.elementwise import Operand, as_node, cast, clip, common_type, ufunc
from mgdense.ops.reductions import AxisLike, reduced_axis, reduced_length, reduction
from mgdense.ops.shapes import joining, reshaping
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
    x = _observations(m, y, rowvar)
    counts = _weights(runtime, fweights, "fweights", x)
    trust = _weights(runtime, aweights, "aweights", x)
    if (weights := trust if counts is None else counts) is None:
        centred, freedom = _centre(x, reduction("mean", x, 0)), float(x.shape[0] - ddof)
    else:
        if counts is not None and trust is not None:
            weights = ufunc("multiply", counts, trust)
        trusted = weights if trust is None else ufunc("multiply", weights, trust)
        sums = [reduction("sum", weights), reduction("sum", trusted)]
        total, lost = map(float, compute(runtime, sums))
        if not total:
            raise ZeroDivisionError("the weights add up to 0, so there is no covariance")
        mean = ufunc("divide", reduction("sum", ufunc("multiply", x, weights), 0), total)
        # The root on both sides keeps the product symmetric.
        centred = ufunc("multiply", _centre(x, mean), ufunc("sqrt", weights))
        freedom = total - ddof * lost / total
    if freedom <= 0:
        warn(f"Degrees of freedom <= 0: {x.shape[0]} observations with ddof={ddof}", RuntimeWarning)
    squares = products.gram(centred, runtime.precision)
    return _finish(ufunc("divide", squares, max(freedom, 0.0)), dtype)


def corrcoef(
    runtime: Runtime, x: Operand, y: Operand = None, rowvar: bool = True, *, dtype: Any = None
) -> Node:
    data = _observations(x, y, rowvar)
    centred = _centre(data, reduction("mean", data, 0))
    squares = products.gram(centred, runtime.precision)
    # A split product may be made in tiles, and its diagonal would then make some of them again.
    is_whole = squares.layout.axis is None
    own = diagonals.diagonal(squares) if is_whole else norms.squared_norm(centred, 0)
    spread = ufunc("sqrt", own)
    scaled = ufunc("divide", ufunc("divide", squares, views.as_column(spread)), spread)
    return _finish(clip(scaled, -1.0, 1.0), dtype)


def _observations(m: Operand, y: Operand, rowvar: bool) -> Node:
    """The data as a float64 matrix, with a column for each variable."""
    sides = []
    for given in (m,) if y is None else (m, y):
        node = cast(as_node(given), FLOAT64)
        if node.ndim < 2:
            sides.append(views.as_column(reshaping.ravel(node)))
        else:
            # NumPy takes a `y` of one row for one variable, whatever `rowvar` says.
            by_rows = rowvar or (bool(sides) and node.shape[0] == 1)
            sides.append(views.transpose(node) if by_rows else node)
    if sides[0].shape[0] != sides[-1].shape[0]:
        raise ShapeError(
            f"the two arrays hold {sides[0].shape[0]} and {sides[1].shape[0]} observations with "
            f"rowvar={rowvar}; they need the same number"
        )
    return sides[0] if y is None else joining.concatenate(sides, 1)


def _centre(x: Node, mean: Node) -> Node:
    if x.shape[0]:  # the rounded mean of equal values can differ from them, and give a variance
        mean = clip(mean, reduction("min", x, 0), reduction("max", x, 0))
    return ufunc("subtract", x, mean)


def _finish(matrix: Node, dtype: Any) -> Node:
    if dtype is not None:
        if np.dtype(dtype).kind in "biu":
            raise TypeError(f"dtype must be a floating-point type, got {np.dtype(dtype)}")
        matrix = conversion.convert(matrix, dtype)
    return reshaping.reshape(matrix, ()) if matrix.size == 1 else matrix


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
