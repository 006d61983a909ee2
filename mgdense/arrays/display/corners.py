"""What an array shows of itself: its corner values, its plan and its blocks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import BFLOAT16, DType, HostArray
from mgdense.expr.nodes import Node, fits_client
from mgdense.expr.operations import Local, Stored, behind_views
from mgdense.expr.window import Window
from mgdense.layout import Shape, replaced, whole
from mgdense.ops import views
from mgdense.ops.algebra import products
from mgdense.ops.shapes import joining
from mgdense.primitives.blocks import Describe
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
    """Whether a notebook shows its values unasked."""
    return fits_client(node.nbytes) or type(behind_views(node).op) in (Stored, Local)


def _ends(node: Node, axis: int, edge: int) -> Node:
    """The first and last `edge` along an axis, and one between for NumPy to print as "..."."""
    if (length := node.shape[axis]) <= 2 * edge:
        return node
    ends = (range(edge + 1), range(length - edge, length))
    windows = [Window.onto(replaced(whole(node.shape), axis, end)) for end in ends]
    return joining.concatenate([views.view(node, window) for window in windows], axis)


class BlockFacts(NamedTuple):
    shape: Shape
    dtype: DType
    strides: Shape


def blocks(runtime: Runtime, node: Node) -> list[BlockFacts]:
    """What each block really is, as its worker sees it."""
    facts, root = [], Node(node.layout, node.dtype, Describe((node,)))
    for answer in evaluator.blocks(runtime, root):
        code, *numbers = answer.tolist()
        dtype = BFLOAT16 if chr(code) == BFLOAT16.char else np.dtype(chr(code))
        facts.append(BlockFacts(tuple(numbers[::2]), dtype, tuple(numbers[1::2])))
    return facts
