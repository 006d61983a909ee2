"""All distances between two sets of rows, as a lazy product."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.eager.distances import points
from mgdense.evaluation import evaluator
from mgdense.expr.distances import Distance
from mgdense.expr.dtypes import FLOAT64, HostArray
from mgdense.expr.nodes import Node
from mgdense.layout import check_size
from mgdense.ops import views
from mgdense.ops.algebra import norms, products
from mgdense.ops.elementwise import Operand, cast, ufunc
from mgdense.ops.reductions import reduction
from mgdense.primitives.products.operations import Product
from mgdense.runtime.base import Runtime

_SAMPLED = 101


def cdist(runtime: Runtime, a: Operand, b: Operand, metric: Any) -> Node:
    sides = points.as_points("cdist", metric, A=a, B=b)
    check_size(tuple(x.shape[0] for x in sides))
    sides = points.as_reals(runtime, "cdist", metric, sides)
    checked = [norms.squared_norm(cast(x, FLOAT64), 1) if metric == "inner" else x for x in sides]
    finite = [reduction("all", ufunc("isfinite", x)) for x in checked]
    if not all(evaluator.compute(runtime, finite)):
        raise points.not_finite_error(runtime, "cdist", A=sides[0], B=sides[1])
    dtype = points.distance_type(*sides)
    left, right = cast(sides[0], dtype), views.transpose(cast(sides[1], dtype))
    if metric == "inner" or not all(x.size for x in sides):
        return ufunc("subtract", 0, products.matmul(left, right, runtime.precision))
    count = sides[1].shape[0]
    sample = views.part(sides[1], 0, range(0, count, -(-count // _SAMPLED)))
    centre = column_medians(evaluator.compute(runtime, [cast(sample, FLOAT64)])[0], metric)
    return Product.of(left, right, False, "highest", Distance(metric, centre.tobytes()))


def column_medians(rows: HostArray, metric: str) -> HostArray:
    """The columns' medians, which an outlier does not move."""
    if metric == "cosine":
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        rows = rows / np.where(lengths, lengths, 1)
    return np.asarray(np.quantile(rows, 0.5, axis=0, method="lower"))
