"""Counts by bin, which add across blocks."""

from __future__ import annotations

import builtins
from numbers import Integral
from typing import Any

import numpy as np

from mgdense.backends.block_primitives import ordering
from mgdense.eager.ordering import groups
from mgdense.eager.ordering.sorting import search
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import FLOAT64, INT64, TYPES, HostArray, widened
from mgdense.expr.nodes import Node
from mgdense.layout import check_size
from mgdense.ops import creation, views
from mgdense.ops.arguments import checked_count
from mgdense.ops.elementwise import Operand, as_node, cast, common_type, ufunc, where
from mgdense.ops.ordering.by_block import as_sortable, elements_of, merge_partials, partials
from mgdense.ops.reductions import reduction
from mgdense.ops.shapes import reshaping
from mgdense.runtime.base import Runtime


def bincount(runtime: Runtime, x: Operand, weights: Operand = None, minlength: Any = 0) -> Node:
    least = checked_count(evaluator.known_values(runtime, minlength), "minlength")
    labels, count = groups.checked_labels(runtime, as_node(x), None, "bincount")
    if weights is None:
        return groups.sizes(runtime, labels, max(count, least))
    terms = _checked_weights(weights, labels, "bincount")
    return groups.reduce_groups(runtime, cast(terms, FLOAT64), labels, "sum", max(count, least))


def _checked_weights(weights: Operand, like: Node, name: str) -> Node:
    if (node := as_node(weights)).shape != like.shape:
        raise ShapeError(f"{name}: the weights have shape {node.shape} and the values {like.shape}")
    return node


def histogram(
    runtime: Runtime,
    a: Operand,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Operand = None,
) -> tuple[Node, Node]:
    values = as_sortable(a)
    bins, span = (evaluator.known_values(runtime, x) for x in (bins, range))
    edges = _edges(runtime, values, bins, span)
    values, count = cast(values, common_type(values, edges)), len(edges) - 1
    limits = edges.astype(values.dtype)
    if span is None and not np.ndim(bins):
        # No value is outside, even of a product whose tiles round otherwise in this pass.
        limits, first = limits[1:-1], 0
    else:  # the last bin includes its right edge, so it ends at the next value up
        limits, first = np.concatenate([limits[:-1], next_up(limits[-1:])]), 1
    if weights is None:
        counts = count_between(values, limits)
    else:
        terms = _checked_weights(weights, values, "histogram")
        places = search(creation.local(limits), values, "right")
        places = where(ufunc("equal", values, values), places, len(limits) + 1)  # a bin for NaN
        flat, places = map(reshaping.ravel, (terms, places))
        totals = groups.reduce_groups(runtime, flat, places, "sum", len(limits) + 2)
        counts = cast(totals, widened(terms.dtype))
    counts = views.part(counts, 0, builtins.range(first, first + count))
    if density:
        per_unit = ufunc("divide", counts, np.diff(edges).astype(FLOAT64))
        counts = ufunc("divide", per_unit, reduction("sum", counts))
    return counts, creation.local(edges)


def _edges(runtime: Runtime, values: Node, bins: Any, span: Any) -> HostArray:
    """NumPy makes and checks them, from the extremes alone."""
    if isinstance(bins, str):
        raise TypeError(f"bins={bins!r} is not supported; give a number of bins, or their edges")
    if isinstance(bins, Integral):
        check_size((int(bins),))
    extremes = np.empty(0, values.dtype)
    if span is None and not np.ndim(bins) and values.size:
        ends = [reduction("min", values), reduction("max", values)]
        if not np.isfinite(extremes := np.array(evaluator.compute(runtime, ends))).all():
            raise InvalidDataError(
                f"histogram: the values run from {extremes[0]} to {extremes[1]}, which gives no "
                "bins; give range=, or the edges"
            )
    try:
        edges = np.histogram_bin_edges(extremes, bins, span)
    except (TypeError, ValueError) as error:
        raise type(error)(f"histogram got bins={bins!r} and range={span!r}: {error}") from None
    if not edges.size or np.isnan(edges).any():
        raise ValueError(f"bins must be edges that rise, with no NaN, got {bins!r}")
    return np.array(edges, widened(edges.dtype))


def next_up(values: HostArray) -> HostArray:
    """The next larger value of the same type, for each value that has one."""
    if TYPES[values.dtype].is_real:
        with np.errstate(all="ignore"):
            return np.nextafter(values[values < np.inf], np.inf)
    return np.asarray(values[values < np.iinfo(values.dtype).max] + 1)


def count_between(values: Node, edges: HostArray) -> Node:
    """How many values have 0, 1, ... of the edges at or below them. NaN is left out."""
    if not edges.size:
        return reshaping.reshape(reduction("sum", ufunc("equal", values, values)), 1)
    matrix, size = elements_of(values).matrix, len(edges) + 1
    shares = partials(ordering.CountBins(), matrix, [creation.local(edges)], size, INT64)
    return merge_partials(shares, (size,))
