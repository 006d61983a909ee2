"""The ways to divide a matrix product, each named for the matrix that stays in place.

These are pure functions of layouts. Bytes are counted as if every block had a worker to itself,
so that the choice, and with it the bits, does not depend on how many workers there are.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from mgdense.layout import Layout, even_parts, merged_layout, whole
from mgdense.plan.lower.panels import count_remote

_MOST_TILED_SHARES = 8
_MOST_WHOLE_TOTAL = 8192**2
"""Elements of a total that reads a file. A tree holds one 64-bit total for each of its levels."""


class Variant(NamedTuple):
    stationary: Literal["A", "B", "C"]
    layout: Layout
    """The product's own. If a target has another, `moved` includes the move to it."""
    inner_parts: tuple[int, ...]
    """If the inner dimension is divided, each slot's share; their partial products are summed."""
    moved: int

    def shares(self) -> list[tuple[int, range]]:
        """Each slot that makes a partial product, with its span of the inner dimension."""
        spans = (range(*x) for x in pairwise(accumulate(self.inner_parts, initial=0)))
        return [(slot, span) for slot, span in enumerate(spans) if span]

    def moves(self, a: Layout, b: Layout) -> tuple[int, int]:
        """How many elements of A, and of B, the slots need and do not hold."""
        layout = self.layout
        if self.inner_parts:
            needs = [(slot, whole(layout.shape), inner) for slot, inner in self.shares()]
        else:
            needs = [(n, layout.region(n), range(a.shape[1])) for n in range(layout.n_blocks)]
        return (
            sum(count_remote(a, (rows, inner), n) for n, (rows, cols), inner in needs if cols),
            sum(count_remote(b, (inner, cols), n) for n, (rows, cols), inner in needs if rows),
        )


def variants(
    a: Layout, b: Layout, itemsize: int, large_bytes: int, target: Layout | None = None
) -> list[Variant]:
    """The candidates, in order of preference among equals."""
    shape = (a.shape[0], b.shape[1])
    found: list[Variant] = []
    name: Literal["A", "B"]
    for name, kept, outer in (("A", a, 0), ("B", b, 1)):
        if kept.axis == outer:
            found.append(by_result(name, a, b, Layout(shape, outer, kept.parts, kept.order)))
        elif kept.axis is not None:
            usual = merged_layout(shape, itemsize, kept.n_blocks, large_bytes)
            layouts = _sum_layouts(usual, kept.n_blocks, target)
            found += [_by_inner(name, a, b, layout, itemsize) for layout in layouts]
    if target is not None:
        found.insert(0, by_result("C", a, b, target))
    elif (a.axis, b.axis) in ((None, None), (1, 0)):
        layout = merged_layout(shape, itemsize, max(a.n_blocks, b.n_blocks), large_bytes)
        found.append(by_result("C", a, b, layout))
    return [_in_target_order(variant, target, itemsize) for variant in found]


@lru_cache(maxsize=256)
def cheapest(
    a: Layout, b: Layout, itemsize: int, large_bytes: int, target: Layout | None = None
) -> Variant:
    return min(variants(a, b, itemsize, large_bytes, target), key=lambda variant: variant.moved)


def summed_whole(variant: Variant, symmetric: bool, reads_files: bool, panel: int) -> Variant:
    """The variant with a replicated total, where a split total would cost too much.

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
    variant = Variant(name, layout, (), 0)
    return variant._replace(moved=sum(variant.moves(a, b)))


def _sum_layouts(usual: Layout, n_blocks: int, target: Layout | None) -> list[Layout]:
    if usual.axis is None:
        return [usual]
    layouts = [usual] if target is None or target.axis is None else [target, usual]
    if (shape := usual.shape)[other := 1 - usual.axis] >= n_blocks:
        layouts.append(Layout(shape, other, even_parts(shape[other], n_blocks)))
    return layouts


def _by_inner(
    name: Literal["A", "B"], a: Layout, b: Layout, layout: Layout, itemsize: int
) -> Variant:
    """Each block of the operand that stays makes a partial product."""
    variant = Variant(name, layout, (a if name == "A" else b).parts, 0)
    (rows, cols), moved = whole(layout.shape), 0
    # The other operand's share is fetched again for each block of the result that needs all of it.
    fetches = 1 if layout.axis == (name == "A") else layout.n_blocks
    # A replicated result's partials travel in 64 bits.
    widening = 8 // itemsize if layout.axis is None else 1
    for slot, inner in variant.shares():
        operands = count_remote(a, (rows, inner), slot) + count_remote(b, (inner, cols), slot)
        moved += fetches * operands + widening * count_remote(layout, (rows, cols), slot)
    return variant._replace(moved=moved)


def _in_target_order(variant: Variant, target: Layout | None, itemsize: int) -> Variant:
    """The variant in the target's order, with its count of elements turned into bytes."""
    layout, moved = variant.layout, variant.moved
    if target is not None:
        layout = replace(layout, order=target.order)
        moved += sum(
            count_remote(layout, target.region(slot), slot) for slot in range(target.n_blocks)
        )
    return variant._replace(layout=layout, moved=moved * itemsize)
