"""NumPy's comparisons within a tolerance."""

from __future__ import annotations

from mgdense.expr.dtypes import TYPES
from mgdense.expr.nodes import Node
from mgdense.ops.elementwise import Operand, as_node, common_type, ufunc


def isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Node:
    dtype = TYPES[common_type(a, b)].real
    x, y = as_node(a, dtype), as_node(b, dtype)
    allowed = ufunc("add", atol, ufunc("multiply", rtol, ufunc("absolute", y)))
    near = ufunc("less_equal", ufunc("absolute", ufunc("subtract", x, y)), allowed)
    close = ufunc(
        "logical_or", ufunc("logical_and", near, ufunc("isfinite", y)), ufunc("equal", x, y)
    )
    if equal_nan:
        close = ufunc(
            "logical_or", close, ufunc("logical_and", ufunc("isnan", x), ufunc("isnan", y))
        )
    return close
