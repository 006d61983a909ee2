"""The values at given ranks of each line, exactly.

A long line is neither sorted nor moved. Each pass counts one digit of its keys, among those that
share the digits found so far, and such counts add across blocks.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np

from mgdense.backends.block_primitives import ordering
from mgdense.backends.block_primitives.line_kernels import DIGIT_BITS, DIGITS, FIRST_LOW, Digit
from mgdense.expr.dtypes import HALVES, INT32, INT64, TYPES, DType
from mgdense.expr.keys import KEYED_VALUE, key_type, order_key
from mgdense.expr.nodes import Node
from mgdense.layout import Layout
from mgdense.ops import creation, views
from mgdense.ops.elementwise import apply, cast
from mgdense.ops.ordering.by_block import (
    Lines,
    as_sortable,
    by_block,
    elements_of,
    lines_of,
    merge_partials,
    order_keys,
    partials,
)


def at_ranks(node: Node, axis: int | None, ranks: Node, spreads_nan: bool = False) -> Node:
    """`ranks` and the result have a row for each line. With no axis, there is one.

    With `spreads_nan`, a line that has a NaN gives it for every rank.
    """
    values, width = as_sortable(node), ranks.shape[1]
    is_flat = axis is None and node.ndim == 2
    lines = elements_of(values) if axis is None else lines_of(values, axis)
    sharers = node.layout.n_blocks if is_flat or lines.are_split else 1
    length = node.size if is_flat else lines.length
    if length < node.tuning.values_per_counter * DIGITS * width * sharers:
        return _by_sorting(lines_of(values, axis).unsplit(), ranks, spreads_nan)
    keys, along = order_keys(lines.matrix), None if is_flat else lines.axis
    digits = _digits(values.dtype, node.dtype, length if spreads_nan else 0)
    if sharers > 1:
        found = _across_blocks(keys, along, ranks, digits, length)
    else:
        ranks = views.replicate(ranks) if is_flat else lines.align(ranks, 0)
        (found,) = by_block(ordering.AtRanks(along, digits), keys, [ranks], ranks.layout, INT64)
    found = cast(found, key_type(values.dtype))
    return apply(KEYED_VALUE, values.dtype, found) if TYPES[values.dtype].is_real else found


def _by_sorting(lines: Lines, ranks: Node, spreads_nan: bool) -> Node:
    matrix, axis, layout = lines.matrix, lines.axis, lines.layout(ranks.shape[1])
    table = lines.align(ranks if axis else views.transpose(ranks), 1 - axis)
    (found,) = by_block(ordering.Sort(axis, spreads_nan), matrix, [table], layout, matrix.dtype)
    return found if axis else views.transpose(found)


def _across_blocks(
    keys: Node, axis: int | None, ranks: Node, digits: tuple[Digit, ...], length: int
) -> Node:
    ranks, count = views.replicate(ranks), ranks.shape[0]
    counter = INT32 if length <= np.iinfo(INT32).max else INT64
    lows = creation.constant(FIRST_LOW, INT64, Layout((count, 1)))
    for digit in digits:
        size = lows.size * DIGITS * counter.itemsize // INT64.itemsize
        shares = partials(ordering.CountDigits(axis, digit, counter), keys, [lows], size, INT64)
        counts = views.as_row(views.replicate(merge_partials(shares, (size,))))
        choose = ordering.ChooseDigit(digit, counter)
        lows, ranks = by_block(choose, counts, [lows, ranks], ranks.layout, INT64, INT64)
    return lows


def _digits(dtype: DType, stored: DType, length: int) -> tuple[Digit, ...]:
    """The digit of each pass. If the lines' `length` is given, the first looks for NaN too."""
    # The low bits of a widened half type are zero in every key, and so need no pass.
    zeros = np.finfo(np.float32).nmant - ml_dtypes.finfo(stored).nmant if stored in HALVES else 0
    shifts = range(8 * dtype.itemsize - DIGIT_BITS, zeros - DIGIT_BITS, -DIGIT_BITS)
    first, *rest = (Digit(x, x if x == shifts[-1] else DIGIT_BITS) for x in shifts)
    if length:
        first = first._replace(nan=int(order_key(np.array([np.nan], dtype))[0]), length=length)
    return first, *rest
