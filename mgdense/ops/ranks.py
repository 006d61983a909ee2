"""The values at given ranks of each fiber, exactly.

A long fiber is neither sorted nor moved. Each pass counts one digit of its keys, among those that
share the digits found so far, and such counts add across blocks.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np

from mgdense.expr import routines
from mgdense.expr.dtypes import HALVES, INT64, DType
from mgdense.expr.nodes import Node
from mgdense.expr.routines import DIGIT_BITS, DIGITS
from mgdense.layout import Layout
from mgdense.ops import creation, views
from mgdense.ops.elementwise import ufunc
from mgdense.ops.fibers import (
    Fibers,
    by_block,
    elements_of,
    fibers_of,
    keyed_values,
    merged,
    order_keys,
    ordered,
    partials,
    replicated,
)

_LEAST_PER_COUNT = 8
"""Values of a fiber for each count that is kept of it. With fewer, it is sorted."""


def at_ranks(node: Node, axis: int | None, ranks: Node) -> Node:
    """`ranks` and the result have a row for each fiber. With no axis, there is one."""
    values, width = ordered(node), ranks.shape[1]
    is_flat = axis is None and node.ndim == 2
    fibers = elements_of(values) if axis is None else fibers_of(values, axis)
    sharers = node.layout.n_blocks if is_flat or fibers.are_split else 1
    if (node.size if is_flat else fibers.length) < _LEAST_PER_COUNT * DIGITS * width * sharers:
        return _by_sorting(fibers_of(values, axis).made_whole(), ranks)
    keys = _by_counting(fibers.like(order_keys(fibers.matrix)), is_flat, ranks, node.dtype)
    return keyed_values(keys, values.dtype)


def _by_sorting(fibers: Fibers, ranks: Node) -> Node:
    matrix, axis, layout = fibers.matrix, fibers.axis, fibers.layout(ranks.shape[1])
    table = fibers.beside(ranks if axis else views.transpose(ranks), 1 - axis)
    (found,) = by_block(routines.Sort(axis), matrix, [table], layout, matrix.dtype)
    return found if axis else views.transpose(found)


def _by_counting(keys: Fibers, is_flat: bool, ranks: Node, stored: DType) -> Node:
    matrix, count = keys.matrix, ranks.shape[0]
    are_dealt_out = not is_flat and matrix.layout.axis == 1 - keys.axis

    def laid_out(width: int) -> Layout:
        return Layout((count, width), *((0, matrix.layout.parts) if are_dealt_out else ()))

    ranks, bits = views.relayout(ranks, laid_out(ranks.shape[1])), 8 * matrix.dtype.itemsize
    lows = creation.constant(-DIGITS // 2, INT64, laid_out(1))
    for shift in range(bits - DIGIT_BITS, _zero_bits(stored) - DIGIT_BITS, -DIGIT_BITS):
        routine = routines.CountDigits(None if is_flat else keys.axis, shift)
        layout = laid_out(lows.shape[1] * DIGITS)
        if are_dealt_out:
            (counts,) = by_block(routine, matrix, [lows], layout, INT64)
        else:
            shares = partials(routine, matrix, [lows], count * layout.shape[1], INT64)
            counts = replicated(merged(shares, layout.shape))
        tops, ranks = by_block(
            routines.ChooseDigit(), counts, [lows, ranks], ranks.layout, INT64, INT64
        )
        lows = ufunc("multiply", tops, DIGITS)
    return ufunc("left_shift", tops, shift)


def _zero_bits(stored: DType) -> int:
    """Those in which every key ends, and which so take no pass."""
    return (
        int(np.finfo(np.float32).nmant - ml_dtypes.finfo(stored).nmant) if stored in HALVES else 0
    )
