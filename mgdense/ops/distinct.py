"""`np.unique`. Values that are common in a sample are counted, and only the rest are sorted."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import INT64, HostArray
from mgdense.expr.nodes import Node
from mgdense.layout import Layout
from mgdense.ops import (
    compaction,
    creation,
    gathering,
    joining,
    reshaping,
    scattering,
    sorting,
    views,
)
from mgdense.ops.counting import between, next_up
from mgdense.ops.elementwise import cast, ufunc
from mgdense.ops.fibers import order_keys, ordered
from mgdense.ops.scans import cumulative, diff
from mgdense.ops.searching import counted, isin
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
    flat = reshaping.ravel(ordered(ar))
    wanted = (True, return_index, return_inverse, return_counts)
    if not flat.size:
        nothing = creation.constant(0, INT64, Layout((0,)))
        found: list[Any] = [flat, nothing, nothing, nothing]
    elif equal_nan and not return_index and (common := _common_values(runtime, flat)).size:
        values, counts = _by_counting(runtime, flat, common)
        found = [values, None, return_inverse and counted(values, flat, "left"), counts]
    else:
        found = _by_sorting(runtime, flat, equal_nan, *wanted[1:])
    found[0] = cast(found[0], ar.dtype)
    found[2] = return_inverse and reshaping.reshape(found[2], ar.shape)
    results = tuple(x for x, is_wanted in zip(found, wanted, strict=True) if is_wanted)
    return results if results[1:] else results[0]


def _common_values(runtime: Runtime, flat: Node) -> HostArray:
    """Those of a sample, apart from NaN, if it has few."""
    sample = views.part(flat, 0, range(0, flat.size, flat.size // _SAMPLE | 1))
    values = np.unique(evaluator.compute(runtime, [sample])[0])
    return values[values == values] if len(values) * _LEAST_REPEATS <= sample.size else values[:0]


def _by_counting(runtime: Runtime, flat: Node, common: HostArray) -> tuple[Node, Node]:
    edges = np.sort(np.concatenate([common, next_up(common)]))
    counts = evaluator.compute(runtime, [between(flat, edges)])[0][1::2]
    found = creation.local(common), creation.local(np.array(counts))
    if counts.sum() == flat.size:
        return found
    rest = compaction.select(runtime, isin(runtime, flat, common, invert=True), flat, "unique")
    rare, _, _, rare_counts = _by_sorting(runtime, rest, True, False, False, True)
    both = [joining.concatenate(pair) for pair in zip(found, (rare, rare_counts), strict=True)]
    order = sorting.argsort(runtime, both[0])
    values, all_counts = evaluator.persist_all(
        runtime, [gathering.lookup(x, order, 0) for x in both]
    )
    return values, all_counts


def _by_sorting(
    runtime: Runtime, flat: Node, equal_nan: bool, index: bool, inverse: bool, counts: bool
) -> list[Any]:
    """NumPy's four results, with `False` for each that is not wanted."""
    if index or inverse:
        order = evaluator.persist(runtime, sorting.argsort(runtime, flat))
        ascending = evaluator.persist(runtime, gathering.lookup(flat, order, 0))
    else:
        ascending = evaluator.persist(runtime, sorting.sort(runtime, flat))
    keys = order_keys(ascending) if equal_nan else ascending
    is_first = ufunc("equal", creation.positions(ascending.layout), 0)
    is_first = ufunc("logical_or", is_first, ufunc("not_equal", keys, joining.roll(keys, 1)))
    is_first = evaluator.persist(runtime, is_first)
    found: list[Any] = [compaction.select(runtime, is_first, ascending, "unique"), *[False] * 3]
    if index:
        found[1] = compaction.select(runtime, is_first, order, "unique")
    if inverse:
        numbers = ufunc("subtract", cumulative("add", False, is_first), 1)
        found[2] = scattering.by_index(
            creation.constant(0, INT64, flat.layout), order, 0, numbers, True
        )
    if counts:
        found[3] = diff(compaction.flatnonzero(runtime, is_first), append=flat.size)
    return found
