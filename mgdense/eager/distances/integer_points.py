"""Turns int64 points into float64 ones that are the same distances apart, or refuses."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mgdense.errors import InvalidDataError, Remedy
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import FLOAT64, INT64, HostArray
from mgdense.expr.nodes import Node
from mgdense.expr.rounding import EXACT
from mgdense.ops import views
from mgdense.ops.elementwise import cast, ufunc, where
from mgdense.ops.reductions import reduction
from mgdense.ops.shapes import joining
from mgdense.runtime.base import Runtime

_LARGEST_EXACT = 2**63 - 1024
_HALF_WORD = 2**32


def exact_reals(
    runtime: Runtime, function: str, nodes: list[Node], may_shift: bool, equality: bool = False
) -> list[Node]:
    """`may_shift` says that only differences matter, and `equality` only whether they are 0."""
    integers = [x for x in nodes if x.dtype == INT64 and x.size]
    ends = [reduction(name, x, 0) for x in integers for name in ("min", "max")]
    if not ends:
        return nodes
    found = np.array(evaluator.compute(runtime, ends))
    least, most = found.min(axis=0), found.max(axis=0)
    is_long = (least < -EXACT) | (most > EXACT)
    if not is_long.any():
        return nodes
    is_alone = len(integers) == len(nodes)
    if equality and is_alone:
        return [*map(_in_halves, nodes)]
    shifts = np.zeros(len(least), INT64)
    for column in np.flatnonzero(is_long) if may_shift else ():
        shifts[column] = _shift(int(least[column]), int(most[column]), is_alone)
    if shifts.any():
        nodes = [_subtract_shifts(x, shifts) for x in nodes]
    for node in nodes if not shifts[is_long].all() else ():
        if node.dtype == INT64 and node.size:
            _refuse_rounding(runtime, function, node)
    return nodes


def _shift(least: int, most: int, is_alone: bool) -> int:
    """A float64 value within 2**53 of all the integers, or else 0.

    A real operand is rounded by the shift only if it is over half the shift away from it. Then the
    integers must be much nearer than that, so that the rounding is of a large difference.
    """
    middle = min(int(float((least + most) // 2)), _LARGEST_EXACT)
    reach = max(most - middle, middle - least)
    return middle if reach <= EXACT and (is_alone or 4 * reach <= abs(middle)) else 0


def _subtract_shifts(node: Node, shifts: HostArray) -> Node:
    if node.dtype == INT64:
        return ufunc("subtract", node, shifts)
    return ufunc("subtract", cast(node, FLOAT64), shifts.astype(FLOAT64))


def _in_halves(node: Node) -> Node:
    halves = [ufunc(name, node, _HALF_WORD) for name in ("floor_divide", "remainder")]
    both = joining.concatenate(halves, 1)
    return views.relayout(both, replace(node.layout, shape=both.shape))


def _refuse_rounding(runtime: Runtime, function: str, node: Node) -> None:
    reals = cast(node, FLOAT64)
    back = cast(where(ufunc("greater", reals, float(_LARGEST_EXACT)), 0.0, reals), INT64)
    changed = ufunc("not_equal", back, node)
    is_any, first = evaluator.compute(runtime, [reduction(x, changed) for x in ("any", "argmax")])
    if is_any:
        row, column = divmod(int(first), node.shape[1])
        (values,) = evaluator.compute(runtime, [views.part(node, 0, range(row, row + 1))])
        raise InvalidDataError(
            f"{function}: column {column} holds {values[0, column]}, which float64 would round",
            "subtract an offset or use a coarser unit",
            Remedy("accept rounding with {dtype:astype('float64')}", dtype="float64"),
        )
