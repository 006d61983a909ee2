"""Cuts a matrix product so that a lazy operand is never held whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import compress

from mgdense.layout import spans


def product_slabs(
    m: int, n: int, k: int, lazy: Sequence[bool], most: int
) -> Iterator[tuple[range, range, list[range]]]:
    """Tiles of the result, each with the pieces of the inner dimension to add up.

    A lazy operand's part in one piece has at most `most` elements.
    """
    sizes = [m, n, k]
    operands = compress(((0, 2), (1, 2)), lazy)
    for dims in operands:
        while sizes[dims[0]] * sizes[dims[1]] > most:
            longer = max(dims[::-1], key=sizes.__getitem__)
            # Powers of two keep every piece aligned.
            sizes[longer] = 1 << ((sizes[longer] - 1).bit_length() - 1)
    for rows in spans(m, sizes[0]):
        for cols in spans(n, sizes[1]):
            yield rows, cols, spans(k, sizes[2])
