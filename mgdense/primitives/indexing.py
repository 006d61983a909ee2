"""Operations that read rows or columns at listed positions, and find those to assign to."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mgdense.expr import work
from mgdense.expr.dtypes import INT64, HostArray
from mgdense.expr.nodes import ON_CLIENT, SPLIT, Key, Node
from mgdense.expr.operations import MOST_COMPARED_BYTES, Apply, Local, Stored
from mgdense.expr.window import Window
from mgdense.layout import Layout, Region, as_slice, region_shape, replaced, resized, whole
from mgdense.plan.lower.binding import Supply
from mgdense.plan.lower.builder import Inputs, slot_for
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.primitive import Primitive
from mgdense.plan.steps import CLIENT, Given, Slot, Value
from mgdense.primitives import routing


class _Gather(Primitive):
    """Listed rows or columns of the first argument. A reader gathers only those that it reads."""

    axis: int

    def copies_when_read(self, layout: Layout) -> bool:
        return True

    def lower(self, lowering: Lowering, node: Node, index: int) -> Value:
        slot = slot_for(index, node, *self.args)
        return self._gather(lowering, node, node.layout.region(index), slot)

    def supply(self, lowering: Lowering, node: Node, window: Window, slot: Slot) -> Supply:
        if not self.copies_when_read(node.layout):
            return super().supply(lowering, node, window, slot)
        return self._gather(lowering, node, window.region(), slot), window.within_region()

    def _gather(self, lowering: Lowering, node: Node, region: Region, slot: Slot) -> Value:
        def gather() -> Value:
            inputs, axis = Inputs(), self.axis
            source = replaced(region, axis, span := self._span(region[axis]))
            values = lowering.bind(self.args[:1], source, slot, inputs, tiles=True)
            picks = inputs.number(self._picks(lowering, node, region[axis], span.start, slot))
            take = work.Gather(values, picks, axis, node.layout.order, ascending=False)
            return lowering.step("take", take, inputs, slot, after=lowering.panel_waits)

        return lowering.once_per_panel(("take", node, region, slot), gather)

    def _span(self, entries: range) -> range:
        """The positions that these entries of the list may name. A lazy source makes no others."""
        raise NotImplementedError

    def _picks(
        self, lowering: Lowering, node: Node, entries: range, start: int, slot: Slot
    ) -> Value:
        """These entries of the list, counted from the start of their span."""
        raise NotImplementedError


class Take(_Gather):
    """A gather by a list on the client. Along the partitioned axis, the list must not decrease."""

    picks: HostArray
    is_in_place: bool
    """Whether it reads the source where that lies. Its plan then serves other lists too."""

    consumes_tiles = True

    @staticmethod
    def of(source: Node, picks: HostArray, axis: int) -> Node:
        layout = replace(source.layout, shape=resized(source.shape, axis, len(picks)))
        if layout.axis == axis:  # each pick stays in its block
            ends = np.searchsorted(picks, source.layout.offsets[1:-1])
            layout = replace(layout, parts=tuple(np.diff([0, *ends, len(picks)]).tolist()))
        return Node(layout, source.dtype, Take((source,), axis, picks, _lies_in_place(source)))

    def key(self) -> Key:
        picks = self.picks.tobytes() if self.picks.nbytes <= MOST_COMPARED_BYTES else None
        if self.is_in_place:
            return self.axis, picks or self
        return (None, self) if picks is None else ((self.axis, picks), None)

    def data(self, part: tuple[range, int]) -> HostArray:
        entries, start = part
        return self.picks[as_slice(entries)] - start

    def regions_read(self, region: Region) -> list[tuple[Node, Region]]:
        if not self.picks.size:
            return super().regions_read(region)
        (source,), span = self.args, self._span(range(self.picks.size))
        return [(source, replaced(whole(source.shape), self.axis, span))]

    def _span(self, entries: range) -> range:
        picks = self.picks[as_slice(entries)]
        low, high = int(picks.min()), int(picks.max())
        if not self.is_in_place:
            return range(low, high + 1)
        block_span = self.args[0].layout.block_span
        return range(block_span(self.axis, low).start, block_span(self.axis, high).stop)

    def _picks(
        self, lowering: Lowering, node: Node, entries: range, start: int, slot: Slot
    ) -> Value:
        given = Given("data", lowering.graph.numbers[node], (entries, start))
        return lowering.input(given, (len(entries),), INT64, "C", CLIENT)


def _lies_in_place(source: Node) -> bool:
    """Whether it is stored, or is elementwise work that moves no block and reads no file."""
    stack, seen = [source], set[Node]()
    while stack:
        if (node := stack.pop()) not in seen and node.placement is not ON_CLIENT:
            if type(node.op) not in (Apply, Stored) or node.layout is not source.layout:
                return False
            seen.add(node)
            stack += node.op.args
    return source.placement is SPLIT or type(source.op) is Local


class Lookup(_Gather):
    """A gather by its second argument, an int64 array whose entries are in range."""

    def copies_when_read(self, layout: Layout) -> bool:
        """If rows come from other blocks than their own, whole blocks are routed instead."""
        source = self.args[0].layout
        return source.axis != self.axis or source.n_blocks == layout.n_blocks == 1

    def lower(self, lowering: Lowering, node: Node, index: int) -> Value:
        if not all(region := node.layout.region(index)):
            empty = work.Assemble(region_shape(region), node.dtype, node.layout.order, ())
            return lowering.step("take", empty, [], slot_for(index, node))
        if self.copies_when_read(node.layout):
            return super().lower(lowering, node, index)
        return routing.gather_block(lowering, node, self.axis, index)

    def _span(self, entries: range) -> range:
        return range(self.args[0].shape[self.axis])

    def _picks(
        self, lowering: Lowering, node: Node, entries: range, start: int, slot: Slot
    ) -> Value:
        return lowering.materialize(self.args[1], (entries,), slot)


class LastMention(Primitive):
    """For each position, the last entry of its argument, an index, that lists it. Else -1."""

    def supply(self, lowering: Lowering, node: Node, window: Window, slot: Slot) -> Supply:
        (wanted,), (axis,) = window.region(), window.axes
        low, high = sorted((wanted[0], wanted[-1]))
        made = routing.last_mentions(lowering, node, range(low, high + 1), slot or 0)
        return made, (axis._replace(start=axis.start - low),)
