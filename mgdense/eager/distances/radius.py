"""Rows within a radius of each other. Pairs are counted before any is stored."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import numpy as np

from mgdense.backends.block_primitives.searches import CountWithin, ListWithin
from mgdense.eager.distances import points
from mgdense.eager.ordering import sorting
from mgdense.eager.validity import validate
from mgdense.errors import OutOfMemoryError
from mgdense.evaluation import evaluator
from mgdense.expr.distances import Ball
from mgdense.expr.dtypes import BOOL, FLOAT64, INT64, HostArray
from mgdense.expr.nodes import Node
from mgdense.layout import Layout, even_parts
from mgdense.ops import creation, views
from mgdense.ops.elementwise import Operand, cast, ufunc
from mgdense.ops.indexing import gathering
from mgdense.ops.ordering.by_block import by_block
from mgdense.ops.reductions import reduction
from mgdense.ops.shapes import joining
from mgdense.runtime.base import Runtime

_BYTES_PER_PAIR = 96
"""A pair has three values, which are copied while they are sorted."""
_SAMPLED, _TRIMMED = 256, 8


def _check_arguments(
    runtime: Runtime, function: str, radius: Any, metric: Any, side: int, **operands: Operand
) -> tuple[Ball, list[Node]]:
    nodes = points.as_points(function, metric, **operands)
    given = evaluator.known_values(runtime, radius)
    given = given[()] if isinstance(given, np.ndarray) else given
    if not isinstance(given, Real):
        raise TypeError(f"radius must be a number, got {given!r}")
    if math.isnan(given) or (given < 0 and metric != "inner"):
        least = "a number" if metric == "inner" else "0 or more"
        raise ValueError(f"radius must be {least} for the {metric} metric, got {given!r}")
    nodes = [points.persist_if_reused(runtime, x, 2) for x in nodes]
    for name, node in zip(operands, nodes, strict=True):  # a search may not meet every row
        if not validate(runtime, node).ok:
            raise points.not_finite_error(runtime, function, **{name: node})
    ball = Ball(metric, float(given), side)
    return ball, points.as_reals(runtime, function, metric, nodes, ball.radius)


def _counts(primitive: CountWithin, rows: Node, queries: Node, ids: Node) -> Node:
    """Each query's count of rows within the radius, with a column for each block of rows."""
    blocks = rows.layout.n_blocks
    layout = Layout((ids.size, blocks), *((1, (1,) * blocks) if blocks > 1 else ()))
    tables = [views.replicate(queries), views.replicate(ids)]
    return by_block(primitive, rows, tables, layout, INT64)[0]


def _panel_counts(primitive: CountWithin, rows: Node, queries: Node, span: range) -> Node:
    ids = ufunc("add", creation.positions(Layout((len(span),))), span.start)
    return _counts(primitive, rows, views.part(queries, 0, span), ids)


def find_duplicates(runtime: Runtime, x: Operand, radius: Any, metric: Any) -> Node:
    ball, (rows,) = _check_arguments(runtime, "duplicated", radius, metric, -1, X=x)
    cuts = points.panels(runtime, rows, 8 * rows.layout.n_blocks)
    pieces = [] if rows.size else [creation.constant(False, BOOL, Layout((0,)))]
    with points.explain_not_finite(runtime, "duplicated"):
        for span in points.with_progress(runtime, "duplicated", cuts if rows.size else []):
            counts = _panel_counts(CountWithin(ball, stops_at_one=True), rows, rows, span)
            flags = reduction("any", ufunc("greater", counts, 0), 1)
            pieces.append(evaluator.persist(runtime, flags))
    return evaluator.persist(runtime, points.join_like(pieces, rows))


def find_pairs(
    runtime: Runtime, x: Operand, q: Operand, radius: Any, metric: Any
) -> tuple[Node, ...]:
    """Each pair's query, row and distance. With no `q`, of each row with the later ones."""
    operands = {"X": x} if q is None else {"X": x, "Q": q}
    side = int(q is None)
    ball, nodes = _check_arguments(runtime, "pairs_within", radius, metric, side, **operands)
    rows, queries, dtypes = nodes[0], nodes[-1], (INT64, INT64, points.distance_type(*nodes))
    with points.explain_not_finite(runtime, "pairs_within"):
        counted = _count_pairs(runtime, ball, rows, queries) if rows.size and queries.size else []
        pieces = [_list_pairs(runtime, ball, rows, queries, *panel) for panel in counted]
    if not pieces:
        return tuple(creation.constant(0, dtype, Layout((0,))) for dtype in dtypes)
    total = sum(piece[0].size for piece in pieces)
    layout = Layout((total,), 0, even_parts(total, runtime.default_parts(8 * total)))
    columns = (joining.in_layout(column, 0, layout) for column in zip(*pieces, strict=True))
    return tuple(evaluator.persist_all(runtime, [*map(cast, columns, dtypes)]))


def _count_pairs(
    runtime: Runtime, ball: Ball, rows: Node, queries: Node
) -> list[tuple[HostArray, HostArray]]:
    """For each panel with a pair: the queries that have any, and how many each block has."""
    primitive, room = CountWithin(ball), runtime.memory() // _BYTES_PER_PAIR
    tuning, is_gpu = runtime.tuning, runtime.device == "cuda"
    most = max(tuning.gpu_counted_pairs if is_gpu else tuning.cpu_counted_pairs, 2 * room)
    if rows.shape[0] * queries.shape[0] > most and queries.shape[0] > 16 * _SAMPLED:
        ids = np.linspace(0, queries.shape[0] - 1, _SAMPLED).astype(INT64)
        sample = _counts(primitive, rows, gathering.take(queries, ids, 0), creation.local(ids))
        counts = evaluator.compute(runtime, [sample])[0].sum(axis=1) * queries.shape[0] / _SAMPLED
        if np.sort(counts)[:-_TRIMMED].sum() > most:  # a few busy rows prove nothing
            raise _too_many(f"about {int(counts.sum()):,}", ball, room)
    found, cuts = [], points.panels(runtime, queries, 8 * rows.layout.n_blocks)
    for span in points.with_progress(runtime, "pairs_within", cuts):
        table = _panel_counts(primitive, rows, queries, span)
        sums = reduction("any", ufunc("greater", table, 0), 1), reduction("sum", table, 0)
        has_any, by_block = evaluator.compute(runtime, sums)
        if by_block.any():
            found.append((span.start + np.flatnonzero(has_any), by_block))
    if (total := sum(int(by_block.sum()) for _, by_block in found)) > room:
        raise _too_many(f"{total:,}", ball, room)
    return found


def _too_many(count: str, ball: Ball, room: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{count} pairs lie within the radius {ball.radius:g}, and there is room for {room:,}; "
        "use a smaller radius, or mg.neighbors or mg.duplicated, which list no pairs"
    )


def _list_pairs(
    runtime: Runtime, ball: Ball, rows: Node, queries: Node, ids: HostArray, sizes: HostArray
) -> list[Node]:
    layout = Layout((int(sizes.sum()),), 0, tuple(sizes.tolist()))
    tables = [views.replicate(gathering.take(queries, ids, 0)), creation.local(ids)]
    columns = by_block(ListWithin(ball), rows, tables, layout, INT64, INT64, FLOAT64)
    columns = evaluator.persist_all(runtime, columns)
    if np.count_nonzero(sizes) == 1:
        return columns
    # Each block's are in order, and the blocks' rows ascend, so a stable sort by query is enough.
    order = evaluator.persist(runtime, sorting.argsort(runtime, columns[0]))
    return evaluator.persist_all(runtime, [gathering.lookup(x, order, 0) for x in columns])
