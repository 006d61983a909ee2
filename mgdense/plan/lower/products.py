"""Lowers the blocks of a matrix product, streaming panels where an operand is elsewhere."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from functools import partial
from itertools import accumulate, pairwise

from mgdense.expr import work
from mgdense.expr.dtypes import TYPES, DType
from mgdense.expr.formula import Fused
from mgdense.expr.nodes import Node, placement_of
from mgdense.expr.operations import ON_CLIENT, Product, Tiles
from mgdense.layout import (
    LARGE_BYTES,
    Region,
    as_slice,
    region_shape,
    replaced,
    spans,
    strips,
    whole,
)
from mgdense.plan.lower.builder import Gate, Inputs
from mgdense.plan.lower.panels import cuts, is_stored
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.lower.trees import merge_tree
from mgdense.plan.steps import CLIENT, Role, Slot, Value
from mgdense.plan.variants import away

_TILE = 64

Moving = tuple[Node, int, int]
"""An operand that has to be brought, the length of its outer side, and its inner axis."""


def product_block(lowering: Lowering, node: Node, op: Product, index: int) -> Value:
    product = lowering.once(("product", node), partial(_Product, lowering, node, op))
    if op.symmetric and node.layout.n_blocks > 1:
        return product.from_triangle(index)
    return product.region(node.layout.region(index), index)


def product_region(lowering: Lowering, node: Node, op: Tiles, region: Region, slot: int) -> Value:
    """For a reader that cannot make tiles itself."""
    product = Product(op.args, False, op.precision, op.distance)
    return _Product(lowering, node, product).region(region, slot)


class _Product:
    def __init__(self, lowering: Lowering, node: Node, op: Product) -> None:
        self._lowering, self._node, self._op = lowering, node, op
        self._panel = lowering.panel_bytes
        self._order, self._on_host = node.layout.order, node.placement is ON_CLIENT
        ends = accumulate(op.variant.inner_parts if op.variant else (), initial=0)
        self._shares = [(slot, range(*x)) for slot, x in enumerate(pairwise(ends)) if x[0] < x[1]]

    def region(self, region: Region, slot: int) -> Value:
        lowering, node, (a, b) = self._lowering, self._node, self._op.args
        if len(self._shares) < 2:
            place: Slot = self._shares[0][0] if self._shares else slot
            if self._on_host and a.placement is b.placement is ON_CLIENT:
                place = CLIENT
            inner = range(a.shape[1])
            if place is None or len(pieces := self._strips(region, place)) == 1:
                return self._streamed(region, inner, place, node.dtype, self._on_host)

            def strip(part: Region) -> Value:
                return self._streamed(part, inner, place, node.dtype, False, lowering.gate)

            made = [(x, lowering.paced(place, self._panel, partial(strip, x))) for x in pieces]
            return self._assembled(region, made, place)
        if node.layout.axis is None:
            return self._summed_in_a_tree(region)
        # A strip's 64-bit total, and the next one, take no more than a panel each.
        axis = node.layout.axis
        most = lowering.panel_bytes // (8 * len(region[1 - axis]))
        totals = [
            (strip, self._summed_in_a_ring(strip, slot)) for strip in strips(region, axis, most)
        ]
        return self._assembled(region, totals, slot)

    def _strips(self, region: Region, slot: int) -> list[Region]:
        """Cuts the result where an operand that must be copied is longer than it is deep."""
        if self._op.distance:
            return self._of_whole_rows(region, slot)
        a, pieced = self._op.args[0], self._lowering.fusion.pieced
        for axis, operand in enumerate(self._op.args):
            if operand in pieced and len(region[axis]) >= a.shape[1] > 0 and not self._op.symmetric:
                return strips(region, axis, self._panel // (a.shape[1] * a.dtype.itemsize))
        return [region]

    def _of_whole_rows(self, region: Region, slot: int) -> list[Region]:
        """Cuts a region of distances so that each operand that is copied takes at most a panel."""
        pieces, a = [region], self._op.args[0]
        for axis, operand in enumerate(self._op.args):
            layout, part = operand.layout, replaced(region, 1 - axis, range(a.shape[1]))
            travels = layout.axis is not None and away(layout, part, slot)
            if travels or operand in self._lowering.fusion.pieced:
                most = self._panel // (a.shape[1] * a.dtype.itemsize)
                pieces = [strip for piece in pieces for strip in strips(piece, axis, most)]
        return pieces

    def from_triangle(self, index: int) -> Value:
        """A block of a symmetric product. Each tile is made once, and serves its mirror image."""
        lowering, layout = self._lowering, self._node.layout
        axis, parts, mirrored = layout.axis, list[tuple[Region, Value]](), set[Region]()
        assert axis is not None
        # Tiles that are summed over workers stay within a panel, so that no diagonal one is cut.
        side = math.isqrt(lowering.panel_bytes // 8) if self._shares[1:] else layout.shape[0]
        bands = [
            (slot, layout.region(slot)[axis][as_slice(span)])
            for slot, size in enumerate(layout.parts)
            for span in spans(size, side)
        ]
        for own in (band for band in bands if band[0] == index):
            for other in lowering.each(bands):
                flips = other[1].start < own[1].start
                (maker, first), (_, second) = (other, own) if flips else (own, other)
                made = (second, first) if axis else (first, second)
                tile = lowering.once(("tile", self._node, made), partial(self.region, made, maker))
                if lowering.worker(tile.slot) != lowering.worker(index):
                    # Under a key of its own, or Dask may drop the copy that the maker still needs.
                    cut = lowering.step("cut", work.Keep(), [tile], tile.slot, role=Role.SEND)
                    tile = lowering.anchored(cut, index, self._order)
                parts.append((made[::-1] if flips else made, tile))
                mirrored.update([made[::-1]] * flips)
        return self._assembled(layout.region(index), parts, index, mirrored)

    def _assembled(
        self,
        region: Region,
        parts: list[tuple[Region, Value]],
        slot: int,
        mirrored: Container[Region] = (),
    ) -> Value:
        """The region from its parts, of which those in `mirrored` are given transposed."""
        if parts and parts[0][0] == region:
            return parts[0][1]
        inputs, pieces, dtype, on_host = Inputs(), [], self._node.dtype, False
        for part, value in parts:
            read, dtype, on_host = inputs.reading(value), value.dtype, value.on_host
            pieces.append(
                (read.T if part in mirrored else read, tuple(map(_positions, part, region)))
            )
        spec = work.Assemble(region_shape(region), dtype, self._order, tuple(pieces))
        return self._lowering.step("assemble", spec, inputs, slot, on_host=on_host)

    def _summed_in_a_tree(self, region: Region) -> Value:
        node, on_host = self._node, self._on_host
        wide = TYPES[node.dtype].accumulator
        shares = self._lowering.each(self._shares)
        partials = [self._streamed(region, inner, slot, wide, on_host) for slot, inner in shares]
        # Where the plan alone chose the client, the tree keeps the shape that it has on workers.
        usual = placement_of(node.layout, node.nbytes)
        return merge_tree(partials, self._merged, CLIENT if on_host else 0, usual is ON_CLIENT)

    def _summed_in_a_ring(self, strip: Region, owner: int) -> Value:
        """Each slot starts with its own share, so that no worker is asked by all at once."""
        lowering, dtype = self._lowering, self._node.dtype
        shares = sorted(self._shares, key=lambda share: share[0] < owner)
        nbytes, total = 8 * len(strip[0]) * len(strip[1]), None
        lowering.count_pieces(len(shares))
        for slot, inner in shares:
            after = lowering.tokens(lowering.pacer.admit(owner, nbytes))
            term = self._streamed(strip, inner, slot, dtype, False, after)
            terms = [total, lowering.anchored(term, owner, self._order)]
            total = self._merged([*filter(None, terms)], owner, last=slot == shares[-1][0])
            lowering.pacer.used_by(total, owner, nbytes)
        assert total is not None
        return total

    def _merged(self, terms: Sequence[Value], slot: Slot, last: bool) -> Value:
        shape, own = terms[0].shape, self._node.dtype
        dtype = own if last else TYPES[own].accumulator
        piece = (Fused.total(terms, dtype), whole(shape))
        spec = work.Assemble(shape, dtype, self._order, (piece,))
        return self._lowering.step("merge", spec, terms, slot, on_host=self._on_host)

    def _streamed(
        self, region: Region, inner: range, slot: Slot, dtype: DType, fetch: bool, after: Gate = ()
    ) -> Value:
        """The product over `inner`, made at `slot` and added up panel by panel."""
        lowering, moving = self._lowering, []
        multiplied = partial(self._multiplied, slot, dtype)
        if self._op.distance:
            return multiplied(region, inner, fetch, None, after)

        def summed(part: Region, panels: list[tuple[range, int]], slot: int) -> Value:
            # Each sum holds its block twice, so a worker finishes one before it starts the next.
            turn, total = () if after else lowering.tokens(lowering.pacer.last_user(slot)), None

            def add(panel: range, start: Value | None) -> Value:
                waits = () if start else (*lowering.gate, *turn)
                return multiplied(part, panel, fetch and panel is panels[-1][0], start, waits)

            for panel, nbytes in panels:
                total = lowering.paced(slot, nbytes, partial(add, panel, total), after)
            assert total is not None
            return total

        for outer, operand in enumerate(self._op.args if slot is not None else ()):
            assert slot is not None
            part = replaced(region, 1 - outer, inner)
            if max(map(len, grid := cuts(lowering, [operand], part, slot))) > 1:
                panels = [(span, self._panel) for span in grid[1 - outer]]
                pieces = [replaced(region, outer, span) for span in grid[outer]]
                return self._assembled(region, [(x, summed(x, panels, slot)) for x in pieces], slot)
            # Reading it takes a copy, which panels along the inner dimension can bound.
            deep = operand in lowering.fusion.pieced and len(inner) > len(region[outer])
            if deep or (operand.layout.axis is not None and away(operand.layout, part, slot)):
                moving.append((operand, len(region[outer]), 1 - outer))
        fits = sum(operand.nbytes for operand, _, _ in moving) <= self._panel
        by_blocks = _pays_by_blocks(region, inner, moving)
        if slot is None or (fits and not by_blocks):
            return multiplied(region, inner, fetch, None, after)
        return summed(region, self._panels(inner, slot, moving, by_blocks), slot)

    def _panels(
        self, inner: range, slot: int, moving: list[Moving], by_blocks: bool
    ) -> list[tuple[range, int]]:
        """Cuts `inner` so that a panel comes from one block, with the bytes that it brings."""
        line = self._op.args[0].dtype.itemsize * sum(width for _, width, _ in moving)
        most, pieces, panels = self._panel // line, [inner], list[tuple[range, int]]()
        along = [operand.layout for operand, _, axis in moving if operand.layout.axis == axis]
        if along and (by_blocks or len(inner) > most):
            ring = sorted(along[0].blocks_meeting((inner, inner)), key=lambda home: home[0] < slot)
            pieces = [inner[as_slice(at)] for _, at in ring]
            # The slot's own block goes first and whole, while the first panels arrive.
            if ring[0][0] == slot and len(moving) == 1 and is_stored(moving[0][0]):
                panels.append((pieces.pop(0), 0))
        for piece in pieces:
            size = _even_size(len(piece), most)
            panels += [(piece[as_slice(s)], line * len(s)) for s in spans(len(piece), size)]
        return panels

    def _multiplied(
        self,
        slot: Slot,
        dtype: DType,
        region: Region,
        inner: range,
        fetch: bool,
        start: Value | None,
        after: Gate,
    ) -> Value:
        lowering, op, (rows, cols), inputs = self._lowering, self._op, region, Inputs()
        lowering.count_pieces(1)
        # First among the inputs, so that a depth-first run makes it before the next panel.
        first = None if start is None else inputs.number(start)
        symmetric = op.symmetric and rows == cols
        values = partial(lowering.values, slot=slot, inputs=inputs, tiles=True)
        b = values(op.args[1:], (inner, cols))
        a = b.T if symmetric else values(op.args[:1], (rows, inner))
        how = self._order, symmetric, op.precision, self._panel
        spec = work.Multiply(a, b, first, dtype, *how, distance=op.distance)
        label = "distances" if op.distance else "gram" if op.symmetric else "gemm"
        return lowering.step(label, spec, inputs, slot, fetch=fetch, after=after)


def _even_size(length: int, most: int) -> int:
    """Of panels that leave no sliver at the end, in whole tiles of BLAS where there is room."""
    unit = _TILE if most >= 8 * _TILE else 1
    count = len(spans(length, most // unit * unit))
    return -(-length // (count * unit)) * unit


def _pays_by_blocks(region: Region, inner: range, moving: list[Moving]) -> bool:
    """Whether to multiply each block of a large operand as it arrives, while the next travels.

    Adding the products up must cost no more than putting the operand together would.
    """
    if len(moving) != 1:
        return False
    ((operand, width, axis),) = moving
    size, added = width * len(inner), operand.layout.n_blocks * math.prod(region_shape(region))
    is_large = size * operand.dtype.itemsize > LARGE_BYTES
    return is_large and operand.layout.axis == axis and added <= 2 * size


def _positions(part: range, span: range) -> range:
    return range(first := span.index(part[0]), first + len(part))
