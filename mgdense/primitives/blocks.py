"""Operations that keep each block's values: they store, reshape, move or describe the blocks."""

from __future__ import annotations

from mgdense.expr import work
from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.layout import region_shape
from mgdense.plan.lower.builder import slot_for
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.place import Placer
from mgdense.plan.primitive import Action, Primitive
from mgdense.plan.steps import CLIENT, Role, Value


class Materialize(Primitive):
    """Its argument, evaluated a single time however many steps read it."""

    def place(self, placer: Placer, node: Node) -> Node:
        source = placer.as_declared(self.args[0])
        if node.placement is ON_CLIENT and source.placement is not ON_CLIENT:
            source = placer.move(source, ON_CLIENT)
        return placer.add(node.with_args((source,)))

    def lower(self, lowering: Lowering, node: Node, index: int) -> Value:
        region, slot = node.layout.region(index), slot_for(index, node)
        return lowering.materialize(self.args[0], region, slot, node.layout.order)


class ToMemorySpace(Primitive):
    """Its argument's blocks, kept in the memory space that the user asked for."""

    where: work.MemorySpace

    def lower(self, lowering: Lowering, node: Node, index: int) -> Value:
        block = lowering.store_block(self.args[0], index)
        return lowering.step(
            f"keep_on_{self.where}", work.SetMemorySpace(self.where), [block], index
        )


class Reshaped(Primitive):
    """Each block of its argument, read in row-major order."""

    def lower(self, lowering: Lowering, node: Node, index: int) -> Value:
        (source,), slot = self.args, slot_for(index, node)
        block = lowering.materialize(source, source.layout.region(index), slot, "C")
        if slot is not CLIENT:
            block = lowering.on_worker(block, index, "C")
        reshape = work.Reshape(region_shape(node.layout.region(index)))
        return lowering.step("reshape", reshape, [block], slot)


class Describe(Action):
    """The type, shape and strides that each block of its argument really has."""

    def lower_all(self, lowering: Lowering) -> list[Value]:
        (source,) = self.args
        made = [lowering.fetch(source)] if source.placement is ON_CLIENT else lowering.store(source)
        return [lowering.describe(block, "describe") for block in made]


class Relocate(Action):
    """Moves the stored blocks of these slots to the workers that have the slots at present."""

    slots: tuple[int, ...]

    def lower_all(self, lowering: Lowering) -> list[Value]:
        blocks = (lowering.block(self.args[0], slot) for slot in self.slots)
        return [lowering.step("move", work.Alias(), [x], x.slot, role=Role.MOVE) for x in blocks]
