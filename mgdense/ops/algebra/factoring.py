"""Factorizations: a tall matrix to its triangular factor, and a square system to its solution."""

from __future__ import annotations

import numpy as np

from mgdense.expr.dtypes import FLOAT64
from mgdense.expr.nodes import Node
from mgdense.layout import Layout
from mgdense.ops import views
from mgdense.ops.algebra import norms
from mgdense.ops.elementwise import cast, frexp, ufunc
from mgdense.ops.shapes import joining
from mgdense.primitives.qr import Triangle
from mgdense.primitives.solve import Solve

_EXPONENT_LIMIT = 1000


def triangle(*matrices: Node) -> Node:
    """The square, float64 R of the matrices side by side. The signs of its rows are arbitrary."""
    scaled, factors = [], []
    for matrix in (cast(matrix, FLOAT64) for matrix in matrices):
        # A power of two rounds nothing, and lets a block function square any value.
        exponent = frexp(norms.nrm_max(matrix, 0))[1]
        exponent = ufunc("maximum", ufunc("minimum", exponent, _EXPONENT_LIMIT), -_EXPONENT_LIMIT)
        factors.append(ufunc("ldexp", np.float64(1), ufunc("negative", exponent)))
        scaled.append(ufunc("multiply", matrix, factors[-1]))
    return ufunc("divide", Triangle.of(*scaled), joining.concatenate(factors))


def solution(a: Node, b: Node) -> Node:
    """The `x` for which `a @ x = b`, in the layout of `b`. Both are real."""
    solved = Node(Layout(b.shape), np.result_type(a.dtype, b.dtype), Solve((a, b)))
    return views.relayout(solved, b.layout)
