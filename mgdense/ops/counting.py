"""Counts by bin, which add across blocks."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.errors import InvalidDataError, ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr import routines
from mgdense.expr.dtypes import FLOAT64, INT64, TYPES, HostArray, widened
from mgdense.expr.nodes import Node
from mgdense.ops import creation, groups, reshaping, views
from mgdense.ops.elementwise import Operand, as_node, cast, common_type, ufunc, where
from mgdense.ops.fibers import elements_of, merged, ordered, partials
from mgdense.ops.reductions import reduction
from mgdense.ops.searching import counted
from mgdense.runtime.base import Runtime


def bincount(runtime: Runtime, x: Operand, weights: Operand = None, minlength: Any = 0) -> Node:
    least = groups.checked_count(minlength, "minlength")
    labels, count = groups.checked_labels(runtime, as_node(x), None, "bincount")
    if weights is None:
        return groups.sizes(labels, max(count, least))
    terms = _checked_weights(weights, labels, "bincount")
    return groups.reduced(runtime, cast(terms, FLOAT64), labels, "sum", max(count, least))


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
    values = ordered(a)
    edges = _edges(runtime, values, bins, range)
    values = cast(values, common_type(values, edges))
    limits = edges.astype(values.dtype)
    if weights is None:
        # The last bin includes its right edge, so it ends at the next value up.
        counts = between(values, np.concatenate([limits[:-1], next_up(limits[-1:])]))
        counts = _inner(counts, len(edges))
    else:
        terms = _checked_weights(weights, values, "histogram")
        places = counted(creation.local(limits), values, "right")
        places = where(ufunc("equal", values, limits[-1]), len(edges) - 1, places)
        terms, places = map(reshaping.ravel, (terms, places))
        totals = groups.reduced(runtime, terms, places, "sum", len(edges) + 1)
        counts = cast(_inner(totals, len(edges)), widened(terms.dtype))
    if density:
        per_unit = ufunc("divide", counts, np.diff(edges).astype(FLOAT64))
        counts = ufunc("divide", per_unit, reduction("sum", counts))
    return counts, creation.local(edges)


def _inner(counts: Node, n_edges: int) -> Node:
    return views.part(counts, 0, range(1, n_edges))


def _edges(runtime: Runtime, values: Node, bins: Any, span: Any) -> HostArray:
    """NumPy makes and checks them, from the extremes alone."""
    if isinstance(bins, str):
        raise TypeError(f"bins={bins!r} is not supported; give a number of bins, or their edges")
    bins, span = (evaluator.known_values(runtime, x) for x in (bins, span))
    extremes = np.empty(0, values.dtype)
    if span is None and not np.ndim(bins) and values.size:
        ends = [reduction("min", values), reduction("max", values)]
        if not np.isfinite(extremes := np.array(evaluator.compute(runtime, ends))).all():
            raise InvalidDataError(
                f"histogram: the values run from {extremes[0]} to {extremes[1]}, which gives no "
                "bins; give range=, or the edges"
            )
    edges = np.histogram_bin_edges(extremes, bins, span)
    if not edges.size or np.isnan(edges).any():
        raise ValueError(f"bins must be edges that rise, with no NaN, got {bins!r}")
    return np.array(edges, widened(edges.dtype))


def next_up(values: HostArray) -> HostArray:
    """The next value of their type for each that has one."""
    if TYPES[values.dtype].is_real:
        with np.errstate(all="ignore"):
            return np.nextafter(values[values < np.inf], np.inf)
    return np.asarray(values[values < np.iinfo(values.dtype).max] + 1)


def between(values: Node, edges: HostArray) -> Node:
    """How many values have 0, 1, ... of the edges at or below them. NaN is left out."""
    if not edges.size:
        return reshaping.reshape(reduction("sum", ufunc("equal", values, values)), 1)
    matrix, size = elements_of(values).matrix, len(edges) + 1
    shares = partials(routines.CountBins(), matrix, [creation.local(edges)], size, INT64)
    return merged(shares, (size,))
