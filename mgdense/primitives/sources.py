"""Values that come from outside an expression, or go out of it: indices, files and Dask arrays."""

from __future__ import annotations

from typing import Any

from mgdense.expr import work
from mgdense.expr.files import Sink, Source
from mgdense.expr.formula import Ramp
from mgdense.expr.nodes import Key, Node
from mgdense.expr.window import Window, linear
from mgdense.layout import region_shape
from mgdense.plan.lower.binding import Supply
from mgdense.plan.lower.builder import Inputs, slot_for
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.primitive import Action, Primitive
from mgdense.plan.steps import CLIENT, Given, Slot, Value


class Position(Primitive):
    """Each element's index in row-major order."""

    is_blockwise, is_generated = False, True

    def supply(self, lowering: Lowering, node: Node, window: Window, slot: Slot) -> Supply:
        row_major = (*node.shape[1:], 1)[: node.ndim]
        return Ramp(*linear(window.axes, row_major, len(window.shape)))


class Read(Primitive):
    """The values in a file. Each reader loads the region that it needs."""

    source: Source

    is_blockwise = False

    def supply(self, lowering: Lowering, node: Node, window: Window, slot: Slot) -> Supply:
        def load() -> Value:
            source, order = self.source.within(region), node.layout.order
            load = work.Load(source, region, node.dtype, order, lasting=slot is CLIENT)
            return lowering.step("read", load, [], slot, after=lowering.panel_waits)

        key = ("load", node, region := window.region(), lowering.worker(slot))
        return lowering.once_per_panel(key, load), window.within_region()


class Write(Action):
    """Writes its argument, or several side by side as a table."""

    sink: Sink

    def key(self) -> Key:
        return None, self

    def lower_all(self, lowering: Lowering) -> list[Value]:
        return [self._write(lowering, index) for index in lowering.each_block(self.args[-1])]

    def _write(self, lowering: Lowering, index: int) -> Value:
        inputs, slot = Inputs(), slot_for(index, *self.args)
        first, *rest = (lowering.bind([x], x.layout.region(index), slot, inputs) for x in self.args)
        store = work.Store(first, self.sink, self.args[0].layout.region(index), index, tuple(rest))
        return lowering.step("write", store, inputs, slot, fetch=True)


class Adopt(Primitive):
    """Copies of another library's arrays, given as the runtime's handles."""

    parts: tuple[Any, ...]

    def key(self) -> Key:
        return None, self

    def data(self, part: int) -> Any:
        return self.parts[part]

    def lower(self, lowering: Lowering, node: Node, index: int) -> Value:
        facts = (region_shape(node.layout.region(index)), node.dtype, node.layout.order)
        part = lowering.input(Given("data", lowering.graph.numbers[node], index), *facts, index)
        return lowering.step("from_dask", work.ImportChunk(*facts), [part], index)
