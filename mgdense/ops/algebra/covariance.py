"""NumPy's covariance and correlation, from the Gram matrix of data that is centred lazily."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.errors import ShapeError
from mgdense.expr.dtypes import FLOAT64
from mgdense.expr.formula import Precision
from mgdense.expr.nodes import Node
from mgdense.ops import conversion, views
from mgdense.ops.algebra import diagonals, norms, products
from mgdense.ops.elementwise import Operand, as_node, cast, clip, ufunc
from mgdense.ops.reductions import reduction
from mgdense.ops.shapes import joining, reshaping


def corrcoef(x: Operand, y: Operand, rowvar: bool, dtype: Any, precision: Precision) -> Node:
    centred = centre(observations(x, y, rowvar))
    squares = products.gram(centred, precision)
    # A split product may be made in tiles, and its diagonal would then make some of them again.
    is_whole = squares.layout.axis is None
    own = diagonals.diagonal(squares) if is_whole else norms.squared_norm(centred, 0)
    spread = ufunc("sqrt", own)
    scaled = ufunc("divide", ufunc("divide", squares, views.as_column(spread)), spread)
    return finish(clip(scaled, -1.0, 1.0), dtype)


def observations(m: Operand, y: Operand, rowvar: bool) -> Node:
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


def centre(x: Node) -> Node:
    return ufunc("subtract", x, clip_to_range(reduction("mean", x, 0), x))


def clip_to_range(mean: Node, x: Node) -> Node:
    """The rounded mean of equal values can differ from them, which would give a variance."""
    return clip(mean, reduction("min", x, 0), reduction("max", x, 0)) if x.shape[0] else mean


def finish(matrix: Node, dtype: Any) -> Node:
    if dtype is not None:
        if np.dtype(dtype).kind in "biu":
            raise TypeError(f"dtype must be a floating-point type, got {np.dtype(dtype)}")
        matrix = conversion.convert(matrix, dtype)
    return reshaping.reshape(matrix, ()) if matrix.size == 1 else matrix
