"""Compaction: a scan of each block's mask, and a copy of what that flags."""

from __future__ import annotations

from mgdense.expr import work
from mgdense.expr.dtypes import INT64
from mgdense.expr.nodes import Node
from mgdense.expr.operations import Exchange
from mgdense.layout import Layout, whole
from mgdense.plan.lower.builder import Inputs, slot_for
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.place import Placer
from mgdense.plan.primitive import Action, Primitive
from mgdense.plan.steps import Slot, Value
from mgdense.primitives.blocks import Materialize
from mgdense.primitives.sources import Position


class _Compaction(Primitive):
    """For a mask and an array: the flagged rows or columns, or with no axis the elements."""

    axis: int | None

    consumes_tiles = True

    def _compact(self, lowering: Lowering, index: int, slot: Slot, count: int | None) -> Value:
        mask, source, inputs = self.args[0], self.args[-1], Inputs()
        region = source.layout.region(index)
        if (axis := self.axis) is None:
            flags, values = (lowering.bind([x], region, slot, inputs, True) for x in (mask, source))
            return lowering.step("select", work.Select(flags, values, count), inputs, slot)
        picks = inputs.number(_flagged_positions(lowering, mask, region[axis], slot, count))
        values = lowering.bind([source], region, slot, inputs, tiles=True)
        copies = any(x.crop for x in inputs)  # a crop would keep its whole block alive
        gather = work.Gather(values, picks, axis, source.layout.order, True, copies)
        return lowering.step("compress", gather, inputs, slot)


class Filtered(_Compaction):
    """A lazy compaction. Its flags have been counted, so its layout is known."""

    def lower(self, lowering: Lowering, node: Node, index: int) -> Value:
        count = len(node.layout.region(index)[self.axis or 0])
        return self._compact(lowering, index, slot_for(index, node, self.args[1]), count)


class Compress(_Compaction, Action):
    """Gives each compacted block, followed by its length."""

    @staticmethod
    def of(mask: Node, source: Node, axis: int | None) -> Node:
        return Node(source.layout, source.dtype, Compress((mask, source), axis))

    def place(self, placer: Placer, node: Node) -> Node:
        return placer.add(node.with_args(tuple(self._place_arg(placer, x) for x in self.args)))

    def _place_arg(self, placer: Placer, arg: Node) -> Node:
        placed = placer.as_declared(arg)
        transposes = type(arg.op) is Exchange and arg.op.args[0].layout.order != arg.layout.order
        if self.axis is None and transposes and placed not in placer.tiled:
            # The tiled kernel transposes it once. The scan itself would read it with a stride.
            return placer.add(Materialize.like(placed))
        return placed

    def lower_all(self, lowering: Lowering) -> list[Value]:
        made, count = [], work.Count(self.axis or 0)
        for index in lowering.each_block(source := self.args[-1]):
            kept = self._compact(lowering, index, slot := slot_for(index, source), None)
            made += [kept, lowering.step("count", count, [kept], slot, fetch=True)]
        return made


class CountFlags(Compress):
    """For a mask alone, and no axis: how many flags are set in each block."""

    place = Primitive.place

    def lower_all(self, lowering: Lowering) -> list[Value]:
        return super().lower_all(lowering)[1::2]


def _flagged_positions(
    lowering: Lowering, mask: Node, span: range, slot: Slot, count: int | None
) -> Value:
    def scan() -> Value:
        inputs, positions = Inputs(), Node(Layout((len(span),)), INT64, Position(()))
        flags = lowering.bind([mask], (span,), slot, inputs)
        numbers = lowering.bind([positions], whole(flags.shape), slot, inputs)
        return lowering.step("scan", work.Select(flags, numbers, count), inputs, slot)

    return lowering.once(("picks", mask, span, lowering.worker(slot), count), scan)
