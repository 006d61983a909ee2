"""Cuts a matrix product so that its scratch memory is bounded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import compress

from mgdense.layout import power_at_most, spans


def product_slabs(
    shape: tuple[int, int, int], lazy: Sequence[bool], most: int, most_result: int | None
) -> Iterator[tuple[range, range, Sequence[range]]]:
    """Tiles of an (m, n, k) product's result, each with the pieces of k to add up.

    A lazy operand's part in one piece has at most `most` elements, and a tile `most_result`.
    """
    sizes = list(shape)
    bounds = [(dims, most) for dims in compress(((2, 0), (2, 1)), lazy)]
    for dims, bound in [((0, 1), most_result), *bounds]:
        while bound is not None and sizes[dims[0]] * sizes[dims[1]] > max(bound, 1):
            longer = max(dims, key=sizes.__getitem__)
            # Powers of two keep every piece aligned.
            sizes[longer] = power_at_most(sizes[longer] - 1)
    for rows in spans(shape[0], sizes[0]):
        for cols in spans(shape[1], sizes[1]):
            yield rows, cols, spans(shape[2], sizes[2])
