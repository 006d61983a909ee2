"""Binds a fused formula to blocks: picks how each operand is reached, and packs the arguments."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from mgdense.backends.base import Block
from mgdense.backends.cuda.device.gpu import Gpu, words
from mgdense.backends.cuda.jit.codegen import PACK, Access, Kernel
from mgdense.backends.space import addressing
from mgdense.expr.dtypes import INT64, DType
from mgdense.expr.formula import OPERAND, Elements, Formula, Fused, Operand, Ramp, Uniform
from mgdense.expr.reducers import Reducer
from mgdense.layout import Order, Shape, oriented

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

    def packed(self) -> bytes:
        return struct.pack("<qqQ", self.outer, self.inner, (2**64 - 1) // max(self.inner, 1))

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

    def memory(self, block: Block, offset: int, strides: Shape) -> tuple[Access, bytes]:
        itemsize = block.dtype.itemsize
        address = block.data.ptr + offset * itemsize
        outer, inner = oriented(strides, self.order, 0)
        mode = self.mode(outer, inner)
        whole_packs = mode.startswith("UNIT_INNER") and not (self.inner % PACK or outer % PACK)
        contiguous = mode == "FLAT" or (whole_packs and self._picked != 1)
        aligned = self._packs and contiguous and address % min(16, PACK * itemsize) == 0
        return Access("Memory", block.dtype, mode, aligned), words(address, outer, inner)

    def crosses(self, strides: Shape) -> bool:
        """Whether an operand's fast axis is our slow one."""
        outer, inner = oriented(strides, self.order, 0)
        return 0 < abs(outer) < abs(inner)


class Plane(Space):
    """It is never taken for flat, so an operand's mode says which dimensions it follows."""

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
        """The kernel itself makes the values of what is `given`, and fills them in as crossed."""
        self.formula = fused.formula
        self._inputs = inputs  # an uploaded one must not be freed before the launch
        accesses, packed = [], [space.packed()]
        room = _MOST_CROSSED if staged else 0
        for number, operand in enumerate(fused.operands):
            if given and any(operand is x or (type(x) is Elements and operand == x) for x in given):
                accesses.append(Access("Uniform", _type_of(fused.formula, number), crossed=True))
                packed.append(words(0))
                continue
            if isinstance(operand, Elements) and isinstance(inputs[operand.input], np.ndarray):
                operand = Uniform(inputs[operand.input].flat[0])
            if isinstance(operand, Uniform):
                access = Access("Uniform", operand.value.dtype)
                data = operand.value.tobytes().ljust(8, b"\0")
            elif isinstance(operand, Ramp):
                outer, inner = oriented(operand.strides, space.order, 0)
                access = Access("Ramp", INT64, space.mode(outer, inner))
                data = words(operand.offset, outer, inner)
            else:
                assert isinstance(operand, Elements)
                block = inputs[operand.input]
                offset, strides = addressing(operand, block, len(fused.shape))
                access, data = space.memory(block, offset, strides)
                if room and space.crosses(strides):
                    access, room = access._replace(crossed=True), room - 1
            accesses.append(access)
            packed.append(data)
        self.accesses = tuple(accesses)
        self.parameters = b"".join(packed)

    def kernel(
        self, template: str, *definitions: str, reducers: tuple[Reducer, ...] = ()
    ) -> Kernel:
        return Kernel(template, self.formula, self.accesses, reducers, definitions)


def _type_of(formula: Formula, operand: int) -> DType:
    return next(x.dtype for x in formula.instructions if x[:2] == (OPERAND, (operand,)))
