"""Each query's nearest rows. The smaller side is sent to the other, a panel at a time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mgdense.backends.block_primitives.searches import Nearest
from mgdense.eager.distances import points
from mgdense.eager.ordering import topk
from mgdense.errors import OutOfMemoryError, ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.distances import Metric
from mgdense.expr.dtypes import FLOAT64, INT64
from mgdense.expr.nodes import Node
from mgdense.layout import Layout, even_parts
from mgdense.ops import creation, views
from mgdense.ops.arguments import checked_count
from mgdense.ops.elementwise import Operand, cast, ufunc, where
from mgdense.ops.ordering import scans
from mgdense.ops.ordering.by_block import Lines, by_block
from mgdense.ops.shapes import reshaping
from mgdense.runtime.base import Runtime

MOST_NEIGHBORS = 100_000
"""Keeping a query's list in order takes a time that grows with the square of its length."""
_BYTES_PER_NEIGHBOR = 16


def neighbors(runtime: Runtime, x: Operand, q: Operand, k: Any, metric: Any) -> tuple[Node, Node]:
    is_own = q is None
    sides = points.as_points("neighbors", metric, X=x, **({} if is_own else {"Q": q}))
    count = sides[0].shape[0]
    if not 1 <= (k := checked_count(evaluator.known_values(runtime, k), "k")) <= count - is_own:
        raise ShapeError(
            f"k must be from 1 to the number of X's {'other ' * is_own}rows, "
            f"{max(count - is_own, 0)}, got {k}"
        )
    _check_size(runtime, sides[-1].shape[0], k)
    rows, *given = points.as_reals(runtime, "neighbors", metric, sides)
    queries = given[0] if given else rows
    dtype = points.distance_type(rows, queries)
    with points.explain_not_finite(runtime, "neighbors", X=rows, Q=queries):
        found, indices = _nearest(runtime, rows, queries, k + is_own, metric)
        if is_own:  # the lists are read twice
            found, indices = _without_own(*evaluator.persist_all(runtime, [found, indices]))
        found, indices = evaluator.persist_all(runtime, [cast(found, dtype), indices])
    return found, indices


def nearest_centres(rows: Node, centres: Node, with_distances: bool) -> list[Node]:
    """Each row's nearest centre, after its float64 distance if wanted. Values must be finite."""
    rows, centres = points.as_points("KMeans", "euclidean", X=rows, centres=centres)
    dtypes = (FLOAT64, INT64) if with_distances else (INT64,)
    layout, primitive = _result_layout(rows, 1), Nearest("euclidean", holds_queries=True)
    found = by_block(primitive, rows, [views.replicate(centres)], layout, *dtypes)
    return [*map(reshaping.ravel, found)]


def _result_layout(queries: Node, k: int) -> Layout:
    return replace(queries.layout, shape=(queries.shape[0], k))


def _check_size(runtime: Runtime, queries: int, k: int) -> None:
    if k > MOST_NEIGHBORS:
        raise ShapeError(
            f"k can be at most {MOST_NEIGHBORS:,}, got {k:,}; use mg.pairs_within for the rows "
            "within a radius, or np.argsort(mg.cdist(Q, X), axis=1) to rank them all"
        )
    needed = queries * k * _BYTES_PER_NEIGHBOR
    if needed > runtime.panel_bytes and needed > (room := runtime.memory()):
        raise OutOfMemoryError(
            f"{k:,} neighbours for each of {queries:,} queries take {needed:,} bytes, and the "
            f"workers have {room:,}; use a smaller k, or search for some of the queries at a time"
        )


def _nearest(runtime: Runtime, rows: Node, queries: Node, k: int, metric: Metric) -> list[Node]:
    rows_travel = queries.layout.axis == 0 and rows.nbytes <= min(
        queries.nbytes, runtime.panel_bytes
    )
    if rows_travel or not queries.size:
        primitive, layout = Nearest(metric, holds_queries=True), _result_layout(queries, k)
        return by_block(primitive, queries, [views.replicate(rows)], layout, FLOAT64, INT64)
    cuts = points.panels(runtime, queries, 16 * k * rows.layout.n_blocks)
    if not cuts[1:]:
        return [points.join_like([x], queries) for x in _of_panel(rows, queries, k, metric)]
    stored, pieces = points.persist_if_reused(runtime, rows, len(cuts)), []
    for span in points.with_progress(runtime, "neighbors", cuts):
        panel = views.part(stored if queries is rows else queries, 0, span)
        # The results are split over all workers, so that they do not collect on one.
        layout = Layout((len(span), k), 0, even_parts(len(span), runtime.n_workers))
        lists = [views.relayout(x, layout) for x in _of_panel(stored, panel, k, metric)]
        pieces.append(evaluator.persist_all(runtime, lists))
    return [points.join_like([*column], queries) for column in zip(*pieces, strict=True)]


def _of_panel(rows: Node, queries: Node, k: int, metric: Metric) -> list[Node]:
    """Each block finds its own nearest rows, and those merge as in a top-k."""
    blocks, count = rows.layout.n_blocks, queries.shape[0]
    primitive = Nearest(metric, holds_queries=False)
    if blocks == queries.layout.n_blocks == 1:  # they lie together already
        return by_block(primitive, rows, [queries], _result_layout(queries, k), FLOAT64, INT64)
    layout = Layout((count, k * blocks), *((1, (k,) * blocks) if blocks > 1 else ()))
    found, indices = by_block(primitive, rows, [views.replicate(queries)], layout, FLOAT64, INT64)
    return [*topk.merge_candidates(Lines(found, 1, lambda result: result), indices, k, False)]


def _without_own(found: Node, indices: Node) -> list[Node]:
    """Drops each query's own row from its list, or the last entry if that row is not in it."""
    count, k = indices.shape[0], indices.shape[1] - 1
    own = creation.positions(replace(indices.layout, shape=(count, 1)))
    is_own = ufunc("equal", views.part(indices, 1, range(k)), own)
    is_after = ufunc("greater", scans.cumulative("cumsum", is_own, 1), 0)
    return [
        where(is_after, views.part(x, 1, range(1, k + 1)), views.part(x, 1, range(k)))
        for x in (found, indices)
    ]
