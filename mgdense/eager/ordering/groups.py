"""Reductions of rows by integer labels, in an order that the labels and blocks fix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from mgdense.backends.block_primitives import ordering
from mgdense.backends.block_primitives.line_kernels import Combine
from mgdense.eager.ordering import sorting
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import FLOAT64, INT64, TYPES
from mgdense.expr.nodes import Node
from mgdense.expr.rounding import changed_as_reals
from mgdense.layout import Layout
from mgdense.ops import creation, views
from mgdense.ops.arguments import checked_count
from mgdense.ops.elementwise import Operand, as_node, cast, check_blocks, ufunc, where
from mgdense.ops.indexing import gathering
from mgdense.ops.ordering.by_block import as_sortable, by_block, merge_partials, partials
from mgdense.ops.reductions import reduction
from mgdense.ops.shapes import joining, reshaping
from mgdense.runtime.base import Runtime

_OPS = ("sum", "mean", "var", "min", "max", "count")
_COMBINES: dict[str, Combine] = {"sum": "add", "min": "minimum", "max": "maximum"}


def group_reduce(runtime: Runtime, x: Operand, labels: Operand, op: Any, n_groups: Any) -> Node:
    if not isinstance(op, str) or op not in _OPS:
        raise ValueError(f"op must be one of {', '.join(_OPS)}, got {op!r}")
    node, given = as_node(x), as_node(labels)
    if not node.ndim or given.shape != node.shape[:1]:
        raise ShapeError(
            f"group_reduce: the labels have shape {given.shape} and the array {node.shape}; "
            "it needs one label for each row"
        )
    count = evaluator.known_values(runtime, n_groups)
    count = None if count is None else checked_count(count, "n_groups")
    stored, count = checked_labels(runtime, given, count, "group_reduce")
    if op == "count":
        return sizes(runtime, stored, count)
    return reduce_groups(runtime, node, stored, op, count)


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
            f"{name} needs integer labels, got {labels.dtype}; "
            "use astype(int), or np.unique(labels, return_inverse=True) to number them"
        )
    labels = as_sortable(labels)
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


def sizes(runtime: Runtime, labels: Node, count: int) -> Node:
    members = _group(runtime, views.as_column(labels), labels, count).sizes()
    return reshaping.reshape(members, count)


def reduce_groups(runtime: Runtime, node: Node, labels: Node, op: str, count: int) -> Node:
    """Reduces the rows of each group with `op`. The labels must be in range."""
    matrix, own = as_sortable(node if node.ndim == 2 else views.as_column(node)), TYPES[node.dtype]
    dtype = own.real if op != "sum" or own.is_real else INT64
    shape = (count, *node.shape[1:])
    if not matrix.size:
        return creation.constant(0 if op == "sum" else np.nan, dtype, Layout(shape))
    groups = _group(runtime, matrix, labels, count)
    if op in ("mean", "var"):
        rows, members = cast(groups.rows, FLOAT64), groups.sizes()
        result = ufunc("divide", groups.fold(rows, "sum"), members)
        if op == "var":
            result = ufunc("divide", groups.fold(rows, "sum", result), members)
    elif op == "sum":
        result = groups.fold(groups.rows, op)
    else:
        result, has_rows = groups.fold(groups.rows, op), ufunc("greater", groups.sizes(), 0)
        if node.dtype == INT64:
            if evaluator.compute(runtime, [reduction("all", has_rows)])[0]:
                return reshaping.reshape(result, shape)
            result = check_blocks(where(has_rows, result, 0), _exact_as_reals)
        result = where(has_rows, cast(result, dtype), np.nan)
    return reshaping.reshape(cast(result, dtype), shape)


def _exact_as_reals(extremes: Any) -> Any:
    if (changed := extremes[changed_as_reals(extremes)]).size:
        raise InvalidDataError(
            f"group_reduce: an empty group's NaN needs float64, which would round {changed[0]}; "
            "number the groups with np.unique(labels, return_inverse=True), so that none is "
            "empty, or accept rounding with X.astype('float64')"
        )
    return extremes


def sorts_rows(runtime: Runtime, matrix: Node, count: int) -> bool:
    """Whether a sort by label, at the call, moves less than each block's table of all groups."""
    (height, width), shares = matrix.shape, count * matrix.layout.n_blocks
    is_cheaper = matrix.layout.axis == 0 and height and shares > max(count, height)
    return bool(is_cheaper) and 8 * shares * width > runtime.tuning.small_bytes


def _group(runtime: Runtime, matrix: Node, labels: Node, count: int) -> _AllGroups | _GroupRanges:
    if sorts_rows(runtime, matrix, count):
        return _GroupRanges(runtime, matrix, labels, count)
    return _AllGroups(matrix, labels, count)


class _AllGroups:
    """Each block folds its rows into a table of all the groups."""

    def __init__(self, matrix: Node, labels: Node, count: int) -> None:
        self.rows, self._labels, self._count = matrix, _align_labels(labels, matrix), count

    def sizes(self) -> Node:
        shares = partials(ordering.CountBins(), views.as_row(self._labels), [], self._count, INT64)
        return merge_partials(shares, (self._count, 1))

    def fold(self, rows: Node, kind: str, centres: Node | None = None) -> Node:
        primitive, dtype = ordering.FoldGroups(_COMBINES[kind]), TYPES[rows.dtype].accumulator
        own, shape = rows.layout, (self._count, rows.shape[1])
        tables = [self._labels, creation.constant(0, INT64)]
        if own.axis == 0 and own.n_blocks > 1:
            tables += [views.replicate(centres)] if centres else []
            shares = partials(primitive, rows, tables, math.prod(shape), dtype)
            return merge_partials(shares, shape, kind)
        layout = replace(own, shape=shape, parts=shape[:1] if own.axis == 0 else own.parts)
        tables += [views.relayout(centres, layout)] if centres else []
        return by_block(primitive, rows, tables, layout, dtype)[0]


class _GroupRanges:
    """The rows are sorted by label, so that each block has a range of groups.

    A block's last group is the next one's first. A second fold joins their shares, in the last
    block that has the group.
    """

    def __init__(self, runtime: Runtime, matrix: Node, labels: Node, count: int) -> None:
        order = evaluator.persist(runtime, sorting.argsort(runtime, _align_labels(labels, matrix)))
        self.rows = gathering.lookup(matrix, order, 0)
        labels = _align_labels(gathering.lookup(labels, order, 0), self.rows)
        self._labels = evaluator.persist(runtime, labels)
        starts = np.minimum(labels.layout.offsets[1:-1], labels.size - 1)
        (inner,) = evaluator.compute(runtime, [gathering.take(self._labels, starts, 0)])
        bounds = np.array([0, *inner, count], INT64)
        self._firsts = views.relayout(creation.local(bounds[:-1]), _split([1] * (len(inner) + 1)))
        self._spans = [range(a, min(b + 1, count)) for a, b in pairwise(bounds.tolist())]
        self._groups_by_block = np.diff(bounds).tolist()
        self._shares_by_block = np.diff(bounds + np.searchsorted(inner, bounds)).tolist()
        numbers = creation.positions(_split([count]))
        self._shares_labels = self._for_each_span(numbers, _split(self._shares_by_block))

    def sizes(self) -> Node:
        ones = creation.constant(1, INT64, _split(self.rows.layout.parts, 1))
        return self.fold(ones, "sum")

    def fold(self, rows: Node, kind: str, centres: Node | None = None) -> Node:
        primitive, dtype = ordering.FoldGroups(_COMBINES[kind]), TYPES[rows.dtype].accumulator
        width, tables = rows.shape[1], [self._labels, self._firsts]
        layout = _split([*map(len, self._spans)], width)
        tables += [self._for_each_span(centres, layout)] if centres else []
        (shares,) = by_block(primitive, rows, tables, layout, dtype)
        shares = views.relayout(shares, _split(self._shares_by_block, width))
        tables, layout = [self._shares_labels, self._firsts], _split(self._groups_by_block, width)
        return by_block(primitive, shares, tables, layout, dtype)[0]

    def _for_each_span(self, by_group: Node, layout: Layout) -> Node:
        return joining.in_layout([views.part(by_group, 0, x) for x in self._spans], 0, layout)


def _split(parts: Sequence[int], *width: int) -> Layout:
    return Layout((sum(parts), *width), 0, tuple(parts))


def _align_labels(labels: Node, matrix: Node) -> Node:
    if matrix.layout.axis != 0:
        return views.replicate(labels)
    return views.relayout(labels, _split(matrix.layout.parts))
