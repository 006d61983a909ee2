"""What an array shows of itself: its corner values, its plan and its blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mgdense.expr import work
from mgdense.expr.dtypes import INT64, DType
from mgdense.expr.nodes import Node, Product, Read, walk
from mgdense.expr.window import Window
from mgdense.layout import Shape, replaced, whole
from mgdense.ops import evaluation, joining, products, views
from mgdense.plan.explain import explanation
from mgdense.plan.snapshot import Snapshot
from mgdense.plan.steps import step
from mgdense.runtime.base import Runtime


def corners(runtime: Runtime, node: Node) -> str:
    """The text that NumPy would print, from the values that it would show."""
    options = np.get_printoptions()
    edge, abridged = options["edgeitems"], node.size > options["threshold"]
    if abridged and isinstance(op := node.op, Product):
        node = products.matmul(_ends(op.args[0], 0, edge), _ends(op.args[1], 1, edge), op.precision)
    elif abridged:
        for axis in range(node.ndim):
            node = _ends(node, axis, edge)
    (values,) = evaluation.compute(runtime, [node])
    return np.array2string(values, threshold=0) if abridged else str(values)


def _ends(node: Node, axis: int, edge: int) -> Node:
    """The first and last `edge` along an axis, and one between for NumPy to print as "..."."""
    if (length := node.shape[axis]) <= 2 * edge:
        return node
    ends = (range(edge + 1), range(length - edge, length))
    windows = [Window.onto(replaced(whole(node.shape), axis, end)) for end in ends]
    return joining.concatenate([views.view(node, window) for window in windows], axis)


def reads_files(node: Node) -> bool:
    return any(isinstance(op, Read) for _, op in walk([node]))


def explain(runtime: Runtime, nodes: Sequence[Node], goal: evaluation.Goal) -> str:
    planner = evaluation.planner(runtime, Snapshot(nodes))
    plan = planner.plan(*goal(planner))
    return explanation(planner, plan, runtime.route(plan))


class BlockFacts(NamedTuple):
    shape: Shape
    dtype: DType
    strides: Shape


def blocks(runtime: Runtime, node: Node) -> list[BlockFacts]:
    """What each block really is, as its worker sees it."""
    snapshot = Snapshot([node])
    planner = evaluation.planner(runtime, snapshot)
    made = [planner.fetched(node)] if node.small else planner.stored(node)
    asked = [
        step("describe", work.Describe(), [x], x.slot, (5,), INT64, to_host=True) for x in made
    ]
    facts = []
    for answer in evaluation.run(runtime, snapshot, planner.plan([], asked))[1]:
        code, *numbers = answer.tolist()
        facts.append(BlockFacts(tuple(numbers[::2]), np.dtype(chr(code)), tuple(numbers[1::2])))
    return facts
