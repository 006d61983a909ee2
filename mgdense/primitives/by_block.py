"""Operations that apply a block primitive, or a Python function, to each block."""

from __future__ import annotations

from dataclasses import replace

from mgdense.expr import work
from mgdense.expr.calls import Call, Function
from mgdense.expr.dtypes import DType
from mgdense.expr.nodes import ON_CLIENT, Key, Node, snake_case
from mgdense.expr.work import BlockPrimitive
from mgdense.layout import region_shape
from mgdense.plan.lower.builder import Inputs, slot_for
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.primitive import Primitive
from mgdense.plan.steps import CLIENT, Value


class ByBlock(Primitive):
    """One result of a block primitive, for each block of a matrix and of the tables after it.

    Each block reads all of a replicated table, and its own block of any other.
    """

    primitive: BlockPrimitive
    dtypes: tuple[DType, ...]
    result: int

    scans_arguments = consumes_tiles = True

    @property
    def label(self) -> str:
        return snake_case(type(self.primitive).__name__)

    def lower(self, lowering: Lowering, node: Node, index: int) -> Value:
        """One step makes all the results, and each node picks its own."""
        (matrix, *tables), shape = self.args, region_shape(node.layout.region(index))
        slot = slot_for(index, node, *self.args)

        def run() -> Value:
            inputs, region = Inputs(), matrix.layout.region(index)
            values = lowering.bind([matrix], region, slot, inputs, tiles=True)
            read = tuple(lowering.bind([x], x.layout.region(index), slot, inputs) for x in tables)
            apply = work.RunPrimitive(self.primitive, values, read, region, shape, self.dtypes)
            return lowering.step(self.label, apply, inputs, slot)

        made = lowering.once((self.primitive, self.args, self.dtypes, shape, slot), run)
        if len(self.dtypes) == 1:
            return made
        return lowering.step("pick", work.Pick(self.result, shape, node.dtype), [made], slot)


class MapBlocks(Primitive):
    """A Python function of the same block of each argument."""

    function: Function
    cast: bool
    caller: str | None
    """The method that a user gave the function to. None for one of our own, which is pure."""

    @property
    def label(self) -> str:
        return self.caller or "check"

    def key(self) -> Key:
        """A user's function may not be pure, so no two calls of it are equal."""
        return (None, self) if self.caller else super().key()

    def stays_stored(self) -> bool:
        return isinstance(self.function, Call) and self.function.is_kept

    def lower(self, lowering: Lowering, node: Node, index: int) -> Value:
        facts = (region_shape(node.layout.region(index)), node.dtype, node.layout.order)
        if isinstance(function := self.function, Call):
            function = replace(function, index=index)
        call = work.UserFunction(function, self.caller, *facts, self.cast)
        if self.caller is None and node.placement is ON_CLIENT:
            return lowering.step(self.label, call, map(lowering.fetch, self.args), CLIENT)
        inputs = [lowering.store_block(arg, index) for arg in self.args]
        return lowering.step(self.label, call, inputs, index)
