"""Plans the blocks of a matrix product, streaming panels where an operand is elsewhere."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from mgdense.expr import work
from mgdense.expr.dtypes import DType, accumulator
from mgdense.expr.nodes import Node, Product, Stored, behind_views
from mgdense.expr.program import Fused
from mgdense.layout import Box, as_slice, box_shape, spans, strips, whole
from mgdense.plan.planner import Planner
from mgdense.plan.steps import CLIENT, Inputs, Slot, Step, Value, step
from mgdense.plan.trees import merge_tree
from mgdense.plan.variants import away


def product_block(planner: Planner, node: Node, op: Product, index: int) -> Value:
    product: _Product = planner.once(("product", node), lambda: _Product(planner, node, op))
    if op.symmetric and node.layout.n_blocks > 1:
        return product.from_triangle(index)
    return product.box(node.layout.box(index), index)


class _Product:
    def __init__(self, planner: Planner, node: Node, op: Product) -> None:
        self._planner, self._node, self._op = planner, node, op
        self._order = node.layout.order
        offsets = accumulate(op.inner_parts, initial=0)
        self._shares = [
            (slot, range(start, start + size))
            for slot, (start, size) in enumerate(zip(offsets, op.inner_parts, strict=False))
            if size
        ]

    def box(self, box: Box, slot: int) -> Value:
        node, (a, b) = self._node, self._op.args
        if len(self._shares) < 2:
            place: Slot = self._shares[0][0] if self._shares else slot
            if a.small and b.small and node.small:
                place = CLIENT
            if place is not None and len(pieces := self._strips(box)) > 1:
                return self._in_strips(box, pieces, place)
            return self._streamed(box, range(a.shape[1]), place, node.dtype, node.small)
        if node.layout.axis is None:
            return self._summed_in_a_tree(box)
        # A strip's 64-bit total, and the next one, take no more than a panel each.
        axis = node.layout.axis
        most = self._planner.panel_bytes // (8 * len(box[1 - axis]))
        totals = [(strip, self._summed_in_a_ring(strip, slot)) for strip in strips(box, axis, most)]
        return self._assembled(box, [(strip, total, False) for strip, total in totals], slot)

    def _strips(self, box: Box) -> list[Box]:
        """Cuts the result where an operand that must be copied is longer than it is deep."""
        a = self._op.args[0]
        for axis, operand in enumerate(self._op.args):
            if operand.patchwork and len(box[axis]) >= a.shape[1] > 0 and not self._op.symmetric:
                line = a.shape[1] * a.dtype.itemsize
                return strips(box, axis, self._planner.panel_bytes // line)
        return [box]

    def _in_strips(self, box: Box, pieces: list[Box], slot: int) -> Value:
        planner, inner, parts = self._planner, range(self._op.args[0].shape[1]), []
        for strip in pieces:
            with planner.panel(gate := planner.pacer.admit(slot, planner.panel_bytes)):
                made = self._streamed(strip, inner, slot, self._node.dtype, False, gate)
            planner.pacer.used_by(made, slot, planner.panel_bytes)
            parts.append((strip, made, False))
        return self._assembled(box, parts, slot)

    def from_triangle(self, index: int) -> Value:
        """A block of a symmetric product. Each tile is made once, and serves its mirror image."""
        planner, layout = self._planner, self._node.layout
        axis = layout.axis
        parts: list[tuple[Box, Value, bool]] = []
        assert axis is not None
        # Tiles that are summed over workers stay within a panel, so that no diagonal one is cut.
        side = math.isqrt(planner.panel_bytes // 8) if self._shares[1:] else layout.shape[0]
        bands = [
            (slot, layout.box(slot)[axis][as_slice(span)])
            for slot, size in enumerate(layout.parts)
            for span in spans(size, side)
        ]
        for own in (band for band in bands if band[0] == index):
            for other in bands:
                mirrored = other[1].start < own[1].start
                (maker, first), (_, second) = (other, own) if mirrored else (own, other)
                made = (second, first) if axis else (first, second)
                tile = planner.once(("tile", self._node, made), partial(self.box, made, maker))
                if planner.worker(tile.slot) != planner.worker(index):
                    # Under a key of its own, or Dask may drop the copy that the maker still needs.
                    facts = (tile.slot, tile.shape, tile.dtype, self._order)
                    tile = planner.anchored(
                        step("cut", work.Keep(), [tile], *facts), index, self._order
                    )
                parts.append((made[::-1] if mirrored else made, tile, mirrored))
        return self._assembled(layout.box(index), parts, index)

    def _assembled(self, box: Box, parts: list[tuple[Box, Value, bool]], slot: int) -> Value:
        """The box from its parts, each with a value and whether that is to be transposed."""
        if parts and parts[0][0] == box:
            return parts[0][1]
        inputs, shape, dtype = Inputs(), box_shape(box), self._node.dtype
        pieces = tuple(
            (
                inputs.reading(value).T if mirrored else inputs.reading(value),
                tuple(map(_from_start, part, box)),
            )
            for part, value, mirrored in parts
        )
        assemble = work.Assemble(shape, dtype, self._order, pieces)
        return step("assemble", assemble, inputs, slot, shape, dtype, self._order)

    def _summed_in_a_tree(self, box: Box) -> Value:
        small, wide = self._node.small, accumulator(self._node.dtype)
        partials = [self._streamed(box, inner, slot, wide, small) for slot, inner in self._shares]
        return merge_tree(partials, self._merged, CLIENT if small else 0)

    def _summed_in_a_ring(self, strip: Box, owner: int) -> Value:
        """Each slot starts with its own share, so that no worker is asked by all at once."""
        planner, dtype = self._planner, self._node.dtype
        shares = sorted(self._shares, key=lambda share: share[0] < owner)
        nbytes, total = 8 * len(strip[0]) * len(strip[1]), None
        for slot, inner in shares:
            after = planner.pacer.admit(owner, nbytes)
            term = self._streamed(strip, inner, slot, dtype, False, after)
            term = planner.anchored(term, owner, self._order)
            terms = [term] if total is None else [total, term]
            total = self._merged(terms, owner, last=slot == shares[-1][0])
            planner.pacer.used_by(total, owner, nbytes)
        assert total is not None
        return total

    def _merged(self, terms: Sequence[Value], slot: Slot, last: bool) -> Value:
        node, shape = self._node, terms[0].shape
        dtype = node.dtype if last else accumulator(node.dtype)
        total = work.Assemble(
            shape, dtype, self._order, ((Fused.total(terms, dtype), whole(shape)),)
        )
        return step("merge", total, terms, slot, shape, dtype, self._order, on_cpu=node.small)

    def _streamed(
        self,
        box: Box,
        inner: range,
        slot: Slot,
        dtype: DType,
        to_host: bool,
        after: tuple[Step, ...] = (),
    ) -> Value:
        """The product over `inner`, made at `slot` and added up panel by panel."""
        planner, (a, b), (rows, cols) = self._planner, self._op.args, box
        moving = [
            (operand, len(span), axis)
            for operand, span, part, axis in (
                (a, rows, (rows, inner), 1),
                (b, cols, (inner, cols), 0),
            )
            if slot is not None and _must_be_made(operand, part, axis, slot)
        ]
        if slot is None or sum(operand.nbytes for operand, _, _ in moving) <= planner.panel_bytes:
            return self._multiplied(box, inner, slot, dtype, to_host, None, after)
        line = a.dtype.itemsize * sum(width for _, width, _ in moving)
        panels, total = self._panels(inner, slot, line, moving), None
        # Each sum holds its block twice, so a worker finishes one before it starts the next.
        turn = () if after else planner.pacer.drained(slot)
        for panel, nbytes in panels:
            gate = (*after, *planner.pacer.admit(slot, nbytes))
            with planner.panel(gate):
                last, waits = panel is panels[-1][0], (*gate, *turn) if total is None else ()
                total = self._multiplied(box, panel, slot, dtype, to_host and last, total, waits)
            planner.pacer.used_by(total, slot, nbytes)
        assert total is not None
        return total

    def _panels(
        self, inner: range, slot: int, line: int, moving: list[tuple[Node, int, int]]
    ) -> list[tuple[range, int]]:
        """Cuts `inner` so that a panel comes from one block, with the bytes that it brings."""
        most, pieces = self._planner.panel_bytes // line, [inner]
        panels: list[tuple[range, int]] = []
        along = [operand.layout for operand, _, axis in moving if operand.layout.axis == axis]
        if along and len(inner) > most:
            homes = along[0].blocks_meeting((inner, inner))
            ring = sorted(homes, key=lambda home: home[0] < slot)
            pieces = [inner[as_slice(at)] for _, at in ring]
            # The slot's own block goes first and whole, while the first panels arrive.
            if (
                ring[0][0] == slot
                and len(moving) == 1
                and isinstance(behind_views(moving[0][0], self._planner.op), Stored)
            ):
                panels.append((pieces.pop(0), 0))
        for piece in pieces:
            size = -(-len(piece) // len(spans(len(piece), most)))  # even, with no sliver at the end
            panels += [(piece[as_slice(s)], line * len(s)) for s in spans(len(piece), size)]
        return panels

    def _multiplied(
        self,
        box: Box,
        inner: range,
        slot: Slot,
        dtype: DType,
        to_host: bool,
        start: Value | None,
        after: tuple[Step, ...],
    ) -> Step:
        planner, op, (rows, cols), inputs = self._planner, self._op, box, Inputs()
        # First among the inputs, so that a depth-first run makes it before the next panel.
        start_number = None if start is None else inputs.number(start)
        symmetric = op.symmetric and rows == cols
        right = planner.fuse(op.args[1:], (inner, cols), slot, inputs)
        left = right.T if symmetric else planner.fuse(op.args[:1], (rows, inner), slot, inputs)
        product = work.Multiply(
            left,
            right,
            start_number,
            dtype,
            self._order,
            symmetric,
            op.precision,
            planner.panel_bytes,
            to_host,
        )
        label = "gram" if op.symmetric else "gemm"
        made = step(
            label, product, inputs, slot, box_shape(box), dtype, self._order, to_host=to_host
        )
        made.after = after
        return made


def _must_be_made(operand: Node, part: Box, inner_axis: int, slot: int) -> bool:
    """Whether reading `part` takes a copy that panels along the inner dimension can bound."""
    if operand.patchwork and len(part[inner_axis]) > len(part[1 - inner_axis]):
        return True
    return operand.layout.axis is not None and away(operand.layout, part, slot) > 0


def _from_start(part: range, span: range) -> range:
    return range(part.start - span.start, part.stop - span.start)
