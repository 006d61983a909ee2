"""The ways to divide a matrix product, each named for the matrix that stays in place.

These are pure functions of layouts. Bytes are counted as if every block had a worker to itself,
so that the choice, and with it the bits, does not depend on how many workers there are.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Literal

from mgdense.expr.operations import Variant
from mgdense.layout import (
    Layout,
    Region,
    even_parts,
    merged_layout,
    positions_between,
    region_shape,
    replaced,
    whole,
)

_MOST_TILED_SHARES = 8
_MOST_WHOLE_TOTAL = 8192**2
"""Elements, for a file. A tree holds one 64-bit total for each of its levels."""


def away(layout: Layout, region: Region, slot: int) -> int:
    """How many elements of `region` a slot does not hold."""
    if layout.axis is None:
        return math.prod(region_shape(region)) if slot else 0
    span, held = region[layout.axis], 0
    if slot < layout.n_blocks:
        held = len(positions_between(span, *layout.offsets[slot : slot + 2]))
    return math.prod(region_shape(replaced(region, layout.axis, span[held:])))


def variants(a: Layout, b: Layout, itemsize: int, target: Layout | None = None) -> list[Variant]:
    """The candidates, in order of preference among equals."""
    shape = (a.shape[0], b.shape[1])
    found: list[Variant] = []
    name: Literal["A", "B"]
    for name, kept, outer in (("A", a, 0), ("B", b, 1)):
        if kept.axis == outer:
            found.append(by_result(name, a, b, Layout(shape, outer, kept.parts, kept.order)))
        elif kept.axis is not None:
            layouts = _sum_layouts(shape, itemsize, kept.n_blocks, target)
            found += [_by_inner(name, a, b, layout, itemsize) for layout in layouts]
    if target is not None:
        found.insert(0, by_result("C", a, b, target))
    elif (a.axis, b.axis) in ((None, None), (1, 0)):
        found.append(
            by_result("C", a, b, merged_layout(shape, itemsize, max(a.n_blocks, b.n_blocks)))
        )
    return [_delivered(variant, target, itemsize) for variant in found]


@lru_cache(maxsize=256)
def cheapest(a: Layout, b: Layout, itemsize: int, target: Layout | None = None) -> Variant:
    return min(variants(a, b, itemsize, target), key=lambda variant: variant.moved)


def summed_whole(variant: Variant, symmetric: bool, reads_files: bool, panel: int) -> Variant:
    """With its partial products added up whole, where a split total would cost too much.

    Each block of a split total reads the operands again, and a symmetric one's tiles grow with the
    cube of the blocks.
    """
    layout, shares = variant.layout, len(variant.inner_parts)
    most = panel // 8 if symmetric and shares > _MOST_TILED_SHARES else 0
    if shares < 2 or math.prod(layout.shape) > (_MOST_WHOLE_TOTAL if reads_files else most):
        return variant
    return variant._replace(layout=Layout(layout.shape, order=layout.order))


def by_result(name: Literal["A", "B", "C"], a: Layout, b: Layout, layout: Layout) -> Variant:
    """Each block of the result is made on its own slot, from whatever that takes."""
    inner, moved = range(a.shape[1]), 0
    for slot in range(layout.n_blocks):
        rows, cols = layout.region(slot)
        if rows and cols:
            moved += away(a, (rows, inner), slot) + away(b, (inner, cols), slot)
    return Variant(name, layout, (), moved)


def travelling(variant: Variant, a: Layout, b: Layout) -> tuple[bool, bool]:
    """Whether a slot needs any of A, and any of B, that it does not hold."""
    layout, ends = variant.layout, [*accumulate(variant.inner_parts, initial=0)]
    needs = [(slot, whole(layout.shape), range(*x)) for slot, x in enumerate(pairwise(ends))] or [
        (slot, layout.region(slot), range(a.shape[1])) for slot in range(layout.n_blocks)
    ]
    return (
        any(away(a, (rows, inner), slot) for slot, (rows, cols), inner in needs if cols),
        any(away(b, (inner, cols), slot) for slot, (rows, cols), inner in needs if rows),
    )


def _sum_layouts(
    shape: tuple[int, int], itemsize: int, n_blocks: int, target: Layout | None
) -> list[Layout]:
    usual = merged_layout(shape, itemsize, n_blocks)
    if usual.axis is None:
        return [usual]
    layouts = [usual] if target is None or target.axis is None else [target, usual]
    if shape[other := 1 - usual.axis] >= n_blocks:
        layouts.append(Layout(shape, other, even_parts(shape[other], n_blocks)))
    return layouts


def _by_inner(
    name: Literal["A", "B"], a: Layout, b: Layout, layout: Layout, itemsize: int
) -> Variant:
    """Each block of the operand that stays makes a partial product."""
    kept, everything, moved = a if name == "A" else b, tuple(map(range, layout.shape)), 0
    # The other operand's share is fetched again for each block of the result that needs all of it.
    fetches = 1 if layout.axis == (name == "A") else layout.n_blocks
    for slot, size in enumerate(kept.parts):
        if size:
            inner = range(*kept.offsets[slot : slot + 2])
            moved += fetches * (
                away(a, (everything[0], inner), slot) + away(b, (inner, everything[1]), slot)
            )
            # A replicated result's partials travel in 64 bits.
            moved += away(layout, everything, slot) * (8 // itemsize if layout.axis is None else 1)
    return Variant(name, layout, kept.parts, moved)


def _delivered(variant: Variant, target: Layout | None, itemsize: int) -> Variant:
    """The variant in the target's order, with its count of elements turned into bytes."""
    layout, moved = variant.layout, variant.moved
    if target is not None:
        layout = replace(layout, order=target.order)
        moved += sum(away(layout, target.region(slot), slot) for slot in range(target.n_blocks))
    return variant._replace(layout=layout, moved=moved * itemsize)
