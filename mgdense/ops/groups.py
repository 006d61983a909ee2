"""Reductions of rows by integer labels, in an order that the labels and blocks fix."""

from __future__ import annotations

import operator
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from mgdense.errors import InvalidDataError, ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr import routines
from mgdense.expr.dtypes import FLOAT64, INT64, TYPES, DType
from mgdense.expr.nodes import Node, fits_client
from mgdense.layout import Layout
from mgdense.ops import creation, gathering, joining, reshaping, sorting, views
from mgdense.ops.elementwise import Operand, as_node, cast, ufunc, where, workable
from mgdense.ops.fibers import by_block, merged, ordered, partials, replicated
from mgdense.ops.reductions import reduction
from mgdense.runtime.base import Runtime

_OPS = ("sum", "mean", "var", "min", "max", "count")
_COMBINES: dict[str, routines.Combine] = {"sum": "add", "min": "minimum", "max": "maximum"}


def group_reduce(runtime: Runtime, x: Operand, labels: Operand, op: Any, n_groups: Any) -> Node:
    if not isinstance(op, str) or op not in _OPS:
        raise ValueError(f"op must be one of {', '.join(_OPS)}, got {op!r}")
    node, given = as_node(x), as_node(labels)
    if not node.ndim or given.shape != node.shape[:1]:
        raise ShapeError(
            f"group_reduce: the labels have shape {given.shape} and the array {node.shape}; "
            "it needs one label for each row"
        )
    count = None if n_groups is None else checked_count(n_groups, "n_groups")
    stored, count = checked_labels(runtime, given, count, "group_reduce")
    return sizes(stored, count) if op == "count" else reduced(runtime, node, stored, op, count)


def checked_count(count: Any, name: str) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"{name} must be an integer, got {count!r}")
    if operator.index(count) < 0:
        raise ValueError(f"{name} must be 0 or more, got {count}")
    return operator.index(count)


def checked_labels(
    runtime: Runtime, labels: Node, count: int | None, name: str
) -> tuple[Node, int]:
    """The labels, which are stored if that saves work, and the number of groups."""
    if labels.ndim != 1:
        raise ShapeError(f"{name} needs a vector of labels, got shape {labels.shape}")
    if not labels.size:
        return cast(labels, INT64), count or 0
    if TYPES[labels.dtype].is_real:
        raise TypeError(
            f"{name} needs integer labels, got {labels.dtype}; use astype(int), or "
            "np.unique(labels, return_inverse=True) to number them"
        )
    labels = ordered(labels)
    roots = [reduction("min", labels), reduction("max", labels), labels]
    low, high, *stored = evaluator.persist_all(
        runtime, roots[: 2 + runtime.would_store(labels.nbytes, 0)]
    )
    least, most = map(int, evaluator.compute(runtime, [low, high]))
    if least < 0:
        raise InvalidDataError(f"{name}: labels count from 0, got {least}; drop or renumber those")
    if count is not None and most >= count:
        raise InvalidDataError(
            f"{name}: label {most} is out of range for n_groups={count}; raise it, or leave it out"
        )
    return stored[0] if stored else labels, most + 1 if count is None else count


def sizes(labels: Node, count: int) -> Node:
    return merged(partials(routines.CountBins(), views.as_row(labels), [], count, INT64), (count,))


def reduced(runtime: Runtime, node: Node, labels: Node, op: str, count: int) -> Node:
    """For labels that are in range."""
    matrix, own = ordered(node if node.ndim == 2 else views.as_column(node)), workable(node).dtype
    dtype = TYPES[own].real if op != "sum" or TYPES[own].is_real else INT64
    if not matrix.size:
        layout = Layout((count, *node.shape[1:]))
        return creation.constant(0 if op == "sum" else np.nan, dtype, layout)
    # Every block's table of all groups would be more to move than the rows themselves.
    shares = count * matrix.layout.n_blocks
    sorts = matrix.layout.axis == 0 and shares > max(count, matrix.shape[0])
    sorts = sorts and not fits_client(8 * shares * matrix.shape[1])
    groups = (
        _InRanges(runtime, matrix, labels, count) if sorts else _Everywhere(matrix, labels, count)
    )
    members = views.as_column(sizes(labels, count))
    if op in ("mean", "var"):
        result = ufunc("divide", groups.folded("sum", FLOAT64), members)
        if op == "var":
            result = ufunc("divide", groups.folded("sum", FLOAT64, result), members)
    else:
        result = cast(groups.folded(op, TYPES[own].accumulator), dtype)
        result = result if op == "sum" else where(ufunc("greater", members, 0), result, np.nan)
    return reshaping.reshape(cast(result, dtype), (count, *node.shape[1:]))


class _Everywhere:
    """Each block folds its rows into a table of all the groups."""

    def __init__(self, matrix: Node, labels: Node, count: int) -> None:
        self._matrix, self._shape = matrix, (count, matrix.shape[1])
        self._tables = [_beside_rows(labels, matrix), creation.constant(0, INT64)]

    def folded(self, kind: str, dtype: DType, centres: Node | None = None) -> Node:
        matrix, routine = self._matrix, routines.FoldGroups(_COMBINES[kind])
        if (own := matrix.layout).axis == 0 and own.n_blocks > 1:
            tables = [*self._tables, *([replicated(centres)] if centres else [])]
            shares = partials(routine, matrix, tables, self._shape[0] * self._shape[1], dtype)
            return merged(shares, self._shape, kind)
        layout = replace(
            own, shape=self._shape, parts=self._shape[:1] if own.axis == 0 else own.parts
        )
        tables = [*self._tables, *([views.relayout(centres, layout)] if centres else [])]
        return by_block(routine, matrix, tables, layout, dtype)[0]


class _InRanges:
    """The rows are sorted by label, so that each block has a range of groups.

    A block's last group is the next one's first. A second fold joins their parts.
    """

    def __init__(self, runtime: Runtime, matrix: Node, labels: Node, count: int) -> None:
        order = sorting.argsort(runtime, _beside_rows(labels, matrix))
        self._rows = gathering.lookup(matrix, order, 0)
        self._labels = _beside_rows(gathering.lookup(labels, order, 0), self._rows)
        self._labels = evaluator.persist(runtime, self._labels)
        starts = np.minimum(self._rows.layout.offsets[1:-1], labels.size - 1)
        (firsts,) = evaluator.compute(runtime, [gathering.take(self._labels, starts, 0)])
        self._firsts = [0, *firsts.tolist()]
        self._spans = [range(a, b + 1) for a, b in pairwise([*self._firsts, count - 1])]
        self._count = count

    def folded(self, kind: str, dtype: DType, centres: Node | None = None) -> Node:
        routine, width = routines.FoldGroups(_COMBINES[kind]), self._rows.shape[1]
        blocks = len(self._spans)
        firsts = creation.local(np.array(self._firsts, INT64))
        firsts = views.relayout(firsts, Layout((blocks,), 0, (1,) * blocks))
        shared = _by_rows([*map(len, self._spans)], width)
        tables = [self._labels, firsts]
        if centres:
            tables.append(
                joining.in_layout([views.part(centres, 0, x) for x in self._spans], 0, shared)
            )
        (shares,) = by_block(routine, self._rows, tables, shared, dtype)
        # A group goes to the last block that has it, with one row from each earlier one that does.
        bounds = [*self._firsts, self._count]
        rows_before = [first + bisect_left(self._firsts[1:], first) for first in bounds]
        shares = views.relayout(shares, _by_rows(np.diff(rows_before).tolist(), width))
        numbers = creation.positions(Layout((self._count,), 0, (self._count,)))
        groups = joining.in_layout(
            [views.part(numbers, 0, x) for x in self._spans],
            0,
            Layout(shares.shape[:1], 0, shares.layout.parts),
        )
        result = _by_rows(np.diff(bounds).tolist(), width)
        return by_block(routine, shares, [groups, firsts], result, dtype)[0]


def _by_rows(parts: Sequence[int], width: int) -> Layout:
    return Layout((sum(parts), width), 0, tuple(parts))


def _beside_rows(labels: Node, matrix: Node) -> Node:
    if matrix.layout.axis != 0:
        return replicated(labels)
    return views.relayout(labels, Layout(labels.shape, 0, matrix.layout.parts))
