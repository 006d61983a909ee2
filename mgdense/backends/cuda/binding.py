"""Binds a formula to blocks: chooses how each operand is addressed, and gives its fields."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from mgdense.backends.base import Block
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.jit.codegen import PACK, Access, Kernel
from mgdense.backends.cuda.jit.parameters import ON_HOST, Fields, Pointer
from mgdense.backends.space import addressing
from mgdense.expr.dtypes import INT64, DType
from mgdense.expr.formula import OPERAND, Elements, Formula, Fused, Operand, Ramp, Uniform
from mgdense.expr.reducers import Reducer
from mgdense.expr.window import Window
from mgdense.layout import Order, Region, Shape, oriented

_MOST_CROSSED = 4  # their tiles must fit in shared memory


def on_device(gpu: Gpu, inputs: Sequence[Block]) -> list[Block]:
    """Uploads the NumPy inputs, other than single values: those become kernel arguments."""
    return [
        gpu.upload(block, "C") if isinstance(block, np.ndarray) and block.size != 1 else block
        for block in inputs
    ]


class Space:
    """The (outer, inner) space that a kernel walks.

    `packs` says that threads take four elements at a time. `picked` is the dimension, 0 for outer
    and 1 for inner, whose index is looked up in a list.
    """

    def __init__(self, shape: Shape, order: Order, packs: bool, picked: int | None = None) -> None:
        self.outer, self.inner = oriented(shape, order, 1)
        self.size = self.outer * self.inner
        self.order: Order = order
        self._packs = packs
        self._picked = picked

    @property
    def fields(self) -> Fields:
        reciprocal = np.uint64((2**64 - 1) // (self.inner or 1))
        return {"outer": self.outer, "inner": self.inner, "reciprocal": reciprocal}

    def mode(self, outer: int, inner: int) -> str:
        if self._picked is None:
            unit_inner = inner == 1 or self.inner == 1
            if unit_inner and (outer == self.inner or self.outer == 1):
                return "FLAT"
        if not inner:
            return "OUTER_ONLY"
        if inner == 1 and (outer or self._packs):
            return "UNIT_INNER"
        return "STRIDED" if outer else "INNER_ONLY"

    def memory(self, block: Block, offset: int, strides: Shape) -> tuple[Access, Fields]:
        itemsize = block.dtype.itemsize
        data = Pointer(block, offset * itemsize)
        outer, inner = oriented(strides, self.order, 0)
        mode = self.mode(outer, inner)
        whole_packs = mode.startswith("UNIT_INNER") and not (self.inner % PACK or outer % PACK)
        contiguous = mode == "FLAT" or (whole_packs and self._picked != 1)
        aligned = self._packs and contiguous and data.address % min(16, PACK * itemsize) == 0
        fields = {"data": data, "strides": {"outer": outer, "inner": inner}}
        return Access("Memory", block.dtype, mode, aligned), fields

    def output(self, out: Block, region: Region) -> tuple[Access, Fields]:
        """How a kernel reaches a region of its result."""
        whole = Elements(0, Window.onto(region).axes)
        return self.memory(out, *addressing(whole, out, len(region)))

    def crosses(self, strides: Shape) -> bool:
        """Whether an operand's fast axis is our slow one."""
        outer, inner = oriented(strides, self.order, 0)
        return 0 < abs(outer) < abs(inner)


class Plane(Space):
    """A space that is never flattened, so an operand's mode says which dimensions it follows."""

    def __init__(self, shape: Shape, order: Order, packs: bool) -> None:
        super().__init__(shape, order, packs, picked=0)

    def mode(self, outer: int, inner: int) -> str:
        if inner and not outer:
            return "UNIT_INNER_ONLY" if inner == 1 else "INNER_ONLY"
        return super().mode(outer, inner)


class Bound:
    """A formula's operands for one launch. `inputs` have been through `on_device`."""

    def __init__(
        self,
        fused: Fused,
        inputs: Sequence[Block],
        space: Space,
        *,
        staged: bool = False,
        given: Sequence[Operand] = (),
    ) -> None:
        """The kernel computes the `given` operands itself, and passes them in as crossed ones."""
        accesses, operands = [], {}
        room = _MOST_CROSSED if staged else 0
        for number, operand in enumerate(fused.operands):
            fields: Fields
            if given and any(operand is x or (type(x) is Elements and operand == x) for x in given):
                dtype = _type_of(fused.formula, number)
                access, fields = Access("Uniform", dtype, crossed=True), {"value": dtype.type(0)}
            elif isinstance(operand, Uniform):
                access, fields = Access("Uniform", operand.value.dtype), {"value": operand.value}
            elif isinstance(operand, Ramp):
                outer, inner = oriented(operand.strides, space.order, 0)
                access = Access("Ramp", INT64, space.mode(outer, inner))
                fields = {"first": operand.offset, "strides": {"outer": outer, "inner": inner}}
            elif isinstance(block := inputs[(read := cast(Elements, operand)).input], ON_HOST):
                access, fields = Access("Uniform", block.dtype), {"value": block}
            elif not block.shape:
                access, fields = Access("Indirect", block.dtype), {"data": block}
            else:
                offset, strides = addressing(read, block, len(fused.shape))
                access, fields = space.memory(block, offset, strides)
                if room and space.crosses(strides):
                    access, room = access._replace(crossed=True), room - 1
            accesses.append(access)
            operands[f"in{number}"] = fields
        self.formula, self.accesses = fused.formula, tuple(accesses)
        self.fields: Fields = {"space": space.fields, "formula": operands}
        """The two fields with which most kernels' parameters start."""

    def named(self, space: str, formula: str) -> Fields:
        """The fields under other names, for a kernel that runs several formulas."""
        return {space: self.fields["space"], formula: self.fields["formula"]}

    def kernel(
        self, template: str, *definitions: str, reducers: tuple[Reducer, ...] = ()
    ) -> Kernel:
        return Kernel(template, self.formula, self.accesses, reducers, definitions)


def _type_of(formula: Formula, operand: int) -> DType:
    return next(x.dtype for x in formula.instructions if x[:2] == (OPERAND, (operand,)))
