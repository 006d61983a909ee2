"""An array's corner values, which are all that printing a large one evaluates."""

from __future__ import annotations

import numpy as np

from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import HostArray
from mgdense.expr.nodes import Node
from mgdense.expr.operations import Local, Stored, behind_views
from mgdense.ops import views
from mgdense.ops.algebra import products
from mgdense.ops.shapes import joining
from mgdense.primitives.products.operations import Product
from mgdense.runtime.base import Runtime


def corners(runtime: Runtime, node: Node) -> str:
    """The text that NumPy would print, from the values that it would show."""
    options = np.get_printoptions()
    if node.size <= options["threshold"]:
        return str(evaluator.compute(runtime, [node])[0])
    return np.array2string(corner_values(runtime, node, options["edgeitems"]), threshold=0)


def corner_values(runtime: Runtime, node: Node, edge: int) -> HostArray:
    if isinstance(op := node.op, Product) and not op.distance:
        node = products.matmul(_ends(op.args[0], 0, edge), _ends(op.args[1], 1, edge), op.precision)
    else:
        for axis in range(node.ndim):
            node = _ends(node, axis, edge)
    return evaluator.compute(runtime, [node])[0]


def is_shown(node: Node) -> bool:
    """Whether the values are cheap enough for a notebook to show without being asked."""
    return node.fits_client or type(behind_views(node).op) in (Stored, Local)


def _ends(node: Node, axis: int, edge: int) -> Node:
    """The first and last `edge` along an axis, and one between for NumPy to print as "..."."""
    if (length := node.shape[axis]) <= 2 * edge:
        return node
    ends = (range(edge + 1), range(length - edge, length))
    return joining.concatenate([views.part(node, axis, end) for end in ends], axis)
