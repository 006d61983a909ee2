"""Lowers the blocks of a matrix product, streaming panels where an operand is elsewhere."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from functools import partial

from mgdense.expr import work
from mgdense.expr.distances import Distance
from mgdense.expr.dtypes import TYPES, DType
from mgdense.expr.formula import Fused, Multiplied, Precision
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.window import Window
from mgdense.layout import Region, as_slice, region_shape, replaced, spans, strips
from mgdense.plan.lower.builder import Inputs, Waits
from mgdense.plan.lower.panels import is_moved, is_stored, panel_spans
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.lower.trees import merge_tree
from mgdense.plan.primitive import Primitive
from mgdense.plan.steps import CLIENT, Slot, Value
from mgdense.primitives.products.variants import Variant

_TILE = 64

Moving = tuple[Node, int, int]
"""An operand that has to be brought, the length of its outer side, and its inner axis."""


class Matmul(Primitive):
    """The product of two matrices, or with a `distance` those between their rows and columns."""

    symmetric: bool
    precision: Precision
    distance: Distance | None = None
    variant: Variant | None = None
    """Set by the planner."""

    def inline(
        self, lowering: Lowering, node: Node, window: Window, slot: Slot, inputs: Inputs
    ) -> Multiplied:
        (rows, cols), inner = window.region(), range(self.args[0].shape[1])
        a = lowering.bind(self.args[:1], (rows, inner), slot, inputs)
        b = lowering.bind(self.args[1:], (inner, cols), slot, inputs)
        axes, tile_bytes = window.within_region(), lowering.limits.tile_bytes
        return Multiplied(a, b, axes, self.precision, tile_bytes, self.distance)


class ProductSteps:
    def __init__(self, lowering: Lowering, node: Node, op: Matmul) -> None:
        self._lowering, self._node, self._op = lowering, node, op
        self._panel = lowering.panel_bytes
        self._order, self._on_host = node.layout.order, node.placement is ON_CLIENT
        self._shares = op.variant.shares() if op.variant else []

    def region(self, region: Region, slot: int) -> Value:
        lowering, node, (a, b) = self._lowering, self._node, self._op.args
        if len(self._shares) < 2:
            place: Slot = self._shares[0][0] if self._shares else slot
            if self._on_host and a.placement is b.placement is ON_CLIENT:
                place = CLIENT
            inner = range(a.shape[1])
            if place is None or len(pieces := self._strips(region, place)) == 1:
                return self._stream(region, inner, place, node.dtype, self._on_host)

            def strip(part: Region) -> Value:
                return self._stream(part, inner, place, node.dtype, False, lowering.panel_waits)

            made = [(x, lowering.in_panel(place, self._panel, partial(strip, x))) for x in pieces]
            return self._assemble(region, made, place)
        if node.layout.axis is None:
            return self._sum_in_tree(region)
        # A strip's 64-bit total, and the next one, take no more than a panel each.
        axis = node.layout.axis
        most = lowering.panel_bytes // (8 * len(region[1 - axis]))
        totals = [(strip, self._sum_in_ring(strip, slot)) for strip in strips(region, axis, most)]
        return self._assemble(region, totals, slot)

    def _strips(self, region: Region, slot: int) -> list[Region]:
        """Cuts the result where an operand that must be copied is longer than it is deep."""
        if self._op.distance:
            return self._distance_strips(region, slot)
        a, copied = self._op.args[0], self._lowering.fusion.copied
        for axis, operand in enumerate(self._op.args):
            if operand in copied and len(region[axis]) >= a.shape[1] > 0 and not self._op.symmetric:
                return strips(region, axis, self._panel // (a.shape[1] * a.dtype.itemsize))
        return [region]

    def _distance_strips(self, region: Region, slot: int) -> list[Region]:
        """Cuts a region of distances so that each operand that is copied takes at most a panel."""
        pieces, a = [region], self._op.args[0]
        for axis, operand in enumerate(self._op.args):
            part = replaced(region, 1 - axis, range(a.shape[1]))
            if is_moved(operand, part, slot) or operand in self._lowering.fusion.copied:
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
                    tile = lowering.copy_to(tile, index, self._order)
                parts.append((made[::-1] if flips else made, tile))
                mirrored.update([made[::-1]] * flips)
        return self._assemble(layout.region(index), parts, index, mirrored)

    def _assemble(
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
            positions = tuple(map(_positions, part, region))
            pieces.append((read.T if part in mirrored else read, positions))
        assemble = work.Assemble(region_shape(region), dtype, self._order, tuple(pieces))
        return self._lowering.step("assemble", assemble, inputs, slot, on_host=on_host)

    def _sum_in_tree(self, region: Region) -> Value:
        node, on_host = self._node, self._on_host
        wide = TYPES[node.dtype].accumulator
        shares = self._lowering.each(self._shares)
        partials = [self._stream(region, inner, slot, wide, on_host) for slot, inner in shares]
        # A large total that the planner sent to the client keeps the tree that it has on workers.
        return merge_tree(partials, self._merge, CLIENT if on_host else 0, node.fits_client)

    def _sum_in_ring(self, strip: Region, owner: int) -> Value:
        """Each slot starts with its own share, so that no worker is asked by all at once."""
        lowering, dtype = self._lowering, self._node.dtype
        shares = sorted(self._shares, key=lambda share: share[0] < owner)
        nbytes, total = 8 * len(strip[0]) * len(strip[1]), None
        lowering.count_pieces(len(shares))
        for slot, inner in shares:
            after = lowering.tokens(lowering.pacer.admit(owner, nbytes))
            term = self._stream(strip, inner, slot, dtype, False, after)
            terms = [total, lowering.on_worker(term, owner, self._order)]
            total = self._merge([*filter(None, terms)], owner, last=slot == shares[-1][0])
            lowering.pacer.used_by(total, owner, nbytes)
        assert total is not None
        return total

    def _merge(self, terms: Sequence[Value], slot: Slot, last: bool) -> Value:
        dtype = self._node.dtype if last else TYPES[self._node.dtype].accumulator
        assemble = work.Assemble.of(Fused.total(terms, dtype), self._order)
        return self._lowering.step("merge", assemble, terms, slot, on_host=self._on_host)

    def _stream(
        self, region: Region, inner: range, slot: Slot, dtype: DType, fetch: bool, after: Waits = ()
    ) -> Value:
        """The product over `inner`, made at `slot` and added up panel by panel."""
        lowering, moving = self._lowering, []
        multiply = partial(self._multiply, slot, dtype)
        if self._op.distance:
            return multiply(region, inner, fetch, None, after)

        def add_panels(part: Region, panels: list[tuple[range, int]], slot: int) -> Value:
            # Each sum holds its block twice, so a worker finishes one before it starts the next.
            turn, total = () if after else lowering.tokens(lowering.pacer.last_user(slot)), None

            def add(panel: range, start: Value | None) -> Value:
                waits = () if start else (*lowering.panel_waits, *turn)
                return multiply(part, panel, fetch and panel is panels[-1][0], start, waits)

            for panel, nbytes in panels:
                total = lowering.in_panel(slot, nbytes, partial(add, panel, total), after)
            assert total is not None
            return total

        for outer, operand in enumerate(self._op.args if slot is not None else ()):
            assert slot is not None
            part = replaced(region, 1 - outer, inner)
            if max(map(len, grid := panel_spans(lowering, [operand], part, slot))) > 1:
                panels = [(span, self._panel) for span in grid[1 - outer]]
                pieces = [replaced(region, outer, span) for span in grid[outer]]
                return self._assemble(
                    region, [(x, add_panels(x, panels, slot)) for x in pieces], slot
                )
            # Reading it takes a copy, which panels along the inner dimension can bound.
            deep = operand in lowering.fusion.copied and len(inner) > len(region[outer])
            if deep or is_moved(operand, part, slot):
                moving.append((operand, len(region[outer]), 1 - outer))
        fits = sum(operand.nbytes for operand, _, _ in moving) <= self._panel
        by_blocks = _is_faster_by_blocks(region, inner, moving)
        if slot is None or (fits and not by_blocks):
            return multiply(region, inner, fetch, None, after)
        return add_panels(region, self._panels(inner, slot, moving, by_blocks), slot)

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

    def _multiply(
        self,
        slot: Slot,
        dtype: DType,
        region: Region,
        inner: range,
        fetch: bool,
        start: Value | None,
        after: Waits,
    ) -> Value:
        lowering, op, (rows, cols), inputs = self._lowering, self._op, region, Inputs()
        lowering.count_pieces(1)
        # First among the inputs, so that a depth-first run makes it before the next panel.
        first = None if start is None else inputs.number(start)
        symmetric = op.symmetric and rows == cols
        values = partial(lowering.bind, slot=slot, inputs=inputs, tiles=True)
        b = values(op.args[1:], (inner, cols))
        a = b.T if symmetric else values(op.args[:1], (rows, inner))
        how = self._order, symmetric, op.precision, self._panel
        multiply = work.Multiply(a, b, first, dtype, *how, distance=op.distance)
        label = "distances" if op.distance else "gram" if op.symmetric else "gemm"
        return lowering.step(label, multiply, inputs, slot, fetch=fetch, after=after)


def _even_size(length: int, most: int) -> int:
    """Of panels that leave no sliver at the end, in whole tiles of BLAS where there is room."""
    unit = _TILE if most >= 8 * _TILE else 1
    count = len(spans(length, most // unit * unit))
    return -(-length // (count * unit)) * unit


def _is_faster_by_blocks(region: Region, inner: range, moving: list[Moving]) -> bool:
    """Whether to multiply each block of a large operand as it arrives, while the next travels.

    Adding the products up must cost no more than putting the operand together would.
    """
    if len(moving) != 1:
        return False
    ((operand, width, axis),) = moving
    size, added = width * len(inner), operand.layout.n_blocks * math.prod(region_shape(region))
    is_large = size * operand.dtype.itemsize > operand.tuning.large_bytes
    return is_large and operand.layout.axis == axis and added <= 2 * size


def _positions(part: range, span: range) -> range:
    return range(first := span.index(part[0]), first + len(part))
