"""What an array shows of itself: its corner values, its plan and its blocks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mgdense.expr import work
from mgdense.expr.dtypes import INT64, DType
from mgdense.expr.nodes import Node
from mgdense.expr.window import Window
from mgdense.layout import Shape, replaced, whole
from mgdense.ops import evaluation, joining, views
from mgdense.plan.explain import explanation
from mgdense.plan.steps import step
from mgdense.runtime.base import Runtime


def corners(runtime: Runtime, node: Node) -> str:
    """The text that NumPy would print, from the values that it would show."""
    options = np.get_printoptions()
    edge, abridged = options["edgeitems"], node.size > options["threshold"]
    for axis, length in enumerate(node.shape):
        if abridged and length > 2 * edge:
            # One more than the edges, for NumPy to print as "...".
            ends = (range(edge + 1), range(length - edge, length))
            windows = [Window.onto(replaced(whole(node.shape), axis, end)) for end in ends]
            node = joining.concatenate([views.view(node, window) for window in windows], axis)
    (values,) = evaluation.compute(runtime, [node])
    return np.array2string(values, threshold=0) if abridged else str(values)


def explain(runtime: Runtime, node: Node) -> str:
    planner = evaluation.plan(runtime, [node])
    return explanation(planner, [planner.fetched(node)] if node.small else planner.stored(node))


class BlockFacts(NamedTuple):
    shape: Shape
    dtype: DType
    strides: Shape


def blocks(runtime: Runtime, node: Node) -> list[BlockFacts]:
    """What each block really is, as its worker sees it."""
    planner = evaluation.plan(runtime, [node])
    made = [planner.fetched(node)] if node.small else planner.stored(node)
    asked = [
        step("describe", work.Describe(), [x], x.slot, (5,), INT64, to_host=True) for x in made
    ]
    facts = []
    for answer in evaluation.run(runtime, planner, [], asked)[1]:
        code, *numbers = answer.tolist()
        facts.append(BlockFacts(tuple(numbers[::2]), np.dtype(chr(code)), tuple(numbers[1::2])))
    return facts
