"""`np.unique`. Values that are common in a sample are counted, and only the rest are sorted."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.eager.indexing import compaction
from mgdense.eager.ordering import sorting
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import INT64, HostArray
from mgdense.expr.nodes import Node, walk
from mgdense.ops import creation, views
from mgdense.ops.elementwise import cast, ufunc
from mgdense.ops.indexing import gathering, scattering
from mgdense.ops.ordering.by_block import as_sortable, order_keys
from mgdense.ops.ordering.scans import cumulative, differences, extend
from mgdense.ops.ordering.searching import count_between, next_up, search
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
    found: _ByCounting | _BySorting
    if not flat.size:
        found = _ByCounting(runtime, flat, np.empty(0, flat.dtype))
    elif equal_nan and not return_index and (common := _common_values(runtime, flat)).size:
        found = _ByCounting(runtime, flat, common)
    else:
        found = _BySorting(runtime, flat, equal_nan, return_index or return_inverse)
    results = [cast(found.values, ar.dtype)]
    if return_index:
        results.append(found.index() if isinstance(found, _BySorting) else cast(flat, INT64))
    if return_inverse:
        results.append(reshaping.reshape(found.inverse(), ar.shape))
    if return_counts:
        results.append(found.counts())
    return tuple(results) if results[1:] else results[0]


def _common_values(runtime: Runtime, flat: Node) -> HostArray:
    """The unique values of a sample, apart from NaN, or none if the sample has many."""
    sample = views.part(flat, 0, range(0, flat.size, flat.size // _SAMPLE | 1))
    values = np.unique(evaluator.compute(runtime, [sample])[0])
    return values[values == values] if len(values) * _LEAST_REPEATS <= sample.size else values[:0]


class _ByCounting:
    def __init__(self, runtime: Runtime, flat: Node, common: HostArray) -> None:
        edges = np.sort(np.concatenate([common, next_up(common)]))
        counts = np.array(evaluator.compute(runtime, [count_between(flat, edges)])[0][1::2])
        self._flat, self.values, self._counts = flat, creation.local(common), creation.local(counts)
        if counts.sum() == flat.size:
            return
        rest = compaction.select(
            runtime, sorting.isin(runtime, flat, common, invert=True), flat, "unique"
        )
        rare = _BySorting(runtime, rest, True, False)
        pairs = (self.values, rare.values), (self._counts, rare.counts())
        both = [joining.concatenate(pair) for pair in pairs]
        order = sorting.argsort(runtime, both[0])
        self.values, self._counts = evaluator.persist_all(
            runtime, [gathering.lookup(x, order, 0) for x in both]
        )

    def inverse(self) -> Node:
        return search(self.values, self._flat, "left")

    def counts(self) -> Node:
        return self._counts


class _BySorting:
    """Finds the unique values by sorting. `index` and `inverse` need `keeps_order`."""

    def __init__(self, runtime: Runtime, flat: Node, equal_nan: bool, keeps_order: bool) -> None:
        self._runtime, self._layout = runtime, flat.layout
        if keeps_order:
            self._order = evaluator.persist(runtime, sorting.argsort(runtime, flat))
            ascending = evaluator.persist(runtime, gathering.lookup(flat, self._order, 0))
        else:
            ascending = evaluator.persist(runtime, sorting.sort(runtime, flat))
        keys = order_keys(ascending) if equal_nan else ascending
        is_first = ufunc("equal", creation.positions(ascending.layout), 0)
        is_first = ufunc("logical_or", is_first, ufunc("not_equal", keys, joining.roll(keys, 1)))
        self._is_first = evaluator.persist(runtime, is_first)
        self.values = compaction.select(runtime, self._is_first, ascending, "unique")

    def index(self) -> Node:
        return compaction.select(self._runtime, self._is_first, self._order, "unique")

    def inverse(self) -> Node:
        numbers = ufunc("subtract", cumulative("add", False, self._is_first), 1)
        target = creation.constant(0, INT64, self._layout)
        return scattering.assign_by_index(target, self._order, 0, numbers, True)

    def counts(self) -> Node:
        starts = compaction.flatnonzero(self._runtime, self._is_first)
        return differences(extend(starts, 0, None, self._is_first.size), 0)
