"""All distances between two sets of rows, as a lazy product."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import FLOAT64
from mgdense.expr.nodes import Node
from mgdense.ops import norms, points, products, views
from mgdense.ops.elementwise import Operand, cast, ufunc, where
from mgdense.ops.reductions import reduction
from mgdense.runtime.base import Runtime

_SAMPLED = 101


def cdist(runtime: Runtime, a: Operand, b: Operand, metric: Any) -> Node:
    metric, sides = points.checked_metric(metric), points.as_points("cdist", A=a, B=b)
    sides = points.in_range(runtime, metric, sides)
    dtype, wide = points.distance_type(*sides), [cast(x, FLOAT64) for x in sides]
    squares = evaluator.persist_all(runtime, [norms.squared_norm(x, 1) for x in wide])
    if not all(
        evaluator.compute(runtime, [reduction("all", ufunc("isfinite", x)) for x in squares])
    ):
        raise points.bad_values(runtime, "cdist", A=sides[0], B=sides[1])
    if metric == "inner" or not all(x.size for x in sides):
        left, right = (cast(x, dtype) for x in sides)
        return ufunc(
            "subtract", 0, products.matmul(left, views.transpose(right), runtime.precision)
        )
    if metric == "euclidean":
        return cast(ufunc("sqrt", _squared_distances(runtime, *wide)), dtype)
    is_zero = [ufunc("equal", x, 0) for x in squares]
    lengths = (where(zero, 1.0, ufunc("sqrt", x)) for zero, x in zip(is_zero, squares, strict=True))
    units = [ufunc("divide", x, views.as_column(by)) for x, by in zip(wide, lengths, strict=True)]
    found = ufunc("minimum", ufunc("multiply", _squared_distances(runtime, *units), 0.5), 2.0)
    has_zero = ufunc("logical_or", views.as_column(is_zero[0]), views.as_row(is_zero[1]))
    return cast(where(has_zero, 1.0, found), dtype)


def _squared_distances(runtime: Runtime, a: Node, b: Node) -> Node:
    """In float64 and about B's middle, since the terms cancel for rows that are close."""
    sample = views.part(b, 0, range(0, b.shape[0], -(-b.shape[0] // _SAMPLED)))
    centre = np.median(evaluator.compute(runtime, [sample])[0], axis=0)
    a, b = (ufunc("subtract", x, centre) for x in (a, b))
    ours, theirs = evaluator.persist_all(runtime, [norms.squared_norm(x, 1) for x in (a, b)])
    both = ufunc("add", views.as_column(ours), views.as_row(theirs))
    crossed = products.matmul(a, views.transpose(b), runtime.precision)
    squared = ufunc("subtract", both, ufunc("multiply", crossed, 2.0))
    # What is within the product's rounding is 0, so that equal rows are.
    noise = ufunc("multiply", both, float(np.finfo(FLOAT64).eps * (4 + a.shape[1] ** 0.5)))
    return where(ufunc("greater", squared, noise), squared, 0.0)
