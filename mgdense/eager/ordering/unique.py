"""`np.unique`. Values that are common in a sample are counted, and only the rest are sorted."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.eager.indexing import compaction
from mgdense.eager.ordering import sorting
from mgdense.eager.ordering.counting import count_between, next_up
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import INT64, HostArray
from mgdense.expr.nodes import Node, walk
from mgdense.ops import creation, views
from mgdense.ops.elementwise import cast, ufunc
from mgdense.ops.indexing import gathering, updates
from mgdense.ops.ordering.by_block import as_sortable, order_keys
from mgdense.ops.ordering.scans import cumulative, differences, extend
from mgdense.ops.shapes import joining, reshaping
from mgdense.primitives.products.operations import Product
from mgdense.runtime.base import Runtime

_SAMPLE = 8191  # a prime, so that few periods keep step with it
_LEAST_REPEATS = 4
"""How often a sample's values must occur in it, on average, for counting to pay."""


def unique(
    runtime: Runtime,
    ar: Node,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Node | tuple[Node, ...]:
    if axis is not None and (ar.ndim != 1 or axis not in (0, -1)):
        raise TypeError(
            f"np.unique with axis={axis!r} is not supported for shape {ar.shape}; "
            "leave it out for the distinct elements"
        )
    flat = reshaping.ravel(as_sortable(ar))
    if any(type(node.op) is Product for node in walk([flat])):
        flat = evaluator.persist(runtime, flat)  # its last bits could differ from pass to pass
    common = np.empty(0, flat.dtype)
    if flat.size and equal_nan and not return_index:
        common = _common_values(runtime, flat)
    if flat.size and not common.size:
        results = _by_sorting(runtime, flat, equal_nan, return_index, return_inverse, return_counts)
    else:
        values, counts = _by_counting(runtime, flat, common)
        results = [values, cast(flat, INT64)] if return_index else [values]  # it is empty then
        results += [sorting.search(values, flat, "left")] if return_inverse else []
        results += [counts] if return_counts else []
    results[0] = cast(results[0], ar.dtype)
    if return_inverse:
        place = 2 if return_index else 1
        results[place] = reshaping.reshape(results[place], ar.shape)
    return tuple(results) if results[1:] else results[0]


def _common_values(runtime: Runtime, flat: Node) -> HostArray:
    """The unique values of a sample, apart from NaN, or none if the sample has many."""
    sample = views.part(flat, 0, range(0, flat.size, flat.size // _SAMPLE | 1))
    values = np.unique(evaluator.compute(runtime, [sample])[0])
    return values[values == values] if len(values) * _LEAST_REPEATS <= sample.size else values[:0]


def _by_counting(runtime: Runtime, flat: Node, common: HostArray) -> list[Node]:
    """The unique values and their counts. Only the values that are not `common` are sorted."""
    edges = np.sort(np.concatenate([common, next_up(common)]))
    counts = np.array(evaluator.compute(runtime, [count_between(flat, edges)])[0][1::2])
    found = [creation.local(common), creation.local(counts)]
    if counts.sum() == flat.size:
        return found
    is_rare = sorting.isin(runtime, flat, common, invert=True)
    rest = compaction.select(runtime, is_rare, flat, "unique")
    rare = _by_sorting(runtime, rest, equal_nan=True, index=False, inverse=False, counts=True)
    both = [joining.concatenate(pair) for pair in zip(found, rare, strict=True)]
    order = sorting.argsort(runtime, both[0])
    return evaluator.persist_all(runtime, [gathering.lookup(x, order, 0) for x in both])


def _by_sorting(
    runtime: Runtime, flat: Node, equal_nan: bool, index: bool, inverse: bool, counts: bool
) -> list[Node]:
    """The unique values, and then each of NumPy's other results that is asked for."""
    if index or inverse:
        order = evaluator.persist(runtime, sorting.argsort(runtime, flat))
        ascending = evaluator.persist(runtime, gathering.lookup(flat, order, 0))
    else:
        ascending = evaluator.persist(runtime, sorting.sort(runtime, flat))
    keys = order_keys(ascending) if equal_nan else ascending
    is_first = ufunc("equal", creation.positions(ascending.layout), 0)
    is_first = ufunc("logical_or", is_first, ufunc("not_equal", keys, joining.roll(keys, 1)))
    is_first = evaluator.persist(runtime, is_first)
    results = [compaction.select(runtime, is_first, ascending, "unique")]
    if index:
        results.append(compaction.select(runtime, is_first, order, "unique"))
    if inverse:
        numbers = ufunc("subtract", cumulative("cumsum", is_first), 1)
        target = creation.constant(0, INT64, flat.layout)
        results.append(updates.assign_by_index(target, order, 0, numbers, True))
    if counts:
        starts = compaction.flatnonzero(runtime, is_first)
        results.append(differences(extend(starts, 0, None, flat.size), 0))
    return results
