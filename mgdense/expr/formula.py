"""Fused elementwise work, as straight-line code over operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from mgdense.expr.distances import Distance
from mgdense.expr.dtypes import TYPES, DType
from mgdense.expr.elementwise import CAST, EXACT_FOR_REALS
from mgdense.expr.reducers import Reduction
from mgdense.expr.window import Axis, Window, linear
from mgdense.layout import Region, Shape, whole

OPERAND = "operand"
Precision = Literal["auto", "highest", "tf32"]


class Instruction(NamedTuple):
    """`name` applied to earlier instructions' values, or `OPERAND` with the operand's number.

    A `Reduction` reduces each row, and its last argument is its parameter.
    """

    name: str | Reduction
    args: tuple[int, ...]
    dtype: DType


class Formula(NamedTuple):
    """Holds no values, shapes or strides, so one compiled kernel serves every call."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    @property
    def is_exact(self) -> bool:
        """Whether NumPy and a GPU give the same bits."""
        code = self.instructions
        for name, args, dtype in code:
            if name == OPERAND or name in EXACT_FOR_REALS or (name == CAST and dtype.kind != "i"):
                continue
            if any(TYPES[kind].is_real for kind in (dtype, *(code[n].dtype for n in args))):
                return False
        return True


class Elements(NamedTuple):
    """Elements of one of the step's inputs."""

    input: int
    axes: tuple[Axis, ...]


class Uniform(NamedTuple):
    value: np.generic


class Ramp(NamedTuple):
    """The integers `offset + i · strides`."""

    offset: int
    strides: Shape


class Multiplied(NamedTuple):
    """Elements of `a @ b`, which the step makes a tile at a time and never holds whole."""

    a: Fused
    b: Fused
    axes: tuple[Axis, ...]
    precision: Precision
    tile_bytes: int
    distance: Distance | None = None


Operand = Elements | Uniform | Ramp | Multiplied


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


class Fused(NamedTuple):
    """A formula, to run at each index of `shape`."""

    formula: Formula
    operands: tuple[Operand, ...]
    shape: Shape

    @staticmethod
    def reading(input: int, shape: Shape, dtype: DType) -> Fused:
        formula = Formula((Instruction(OPERAND, (0,), dtype),), (0,))
        return Fused(formula, (Elements(input, Window.onto(whole(shape)).axes),), shape)

    @staticmethod
    def total(terms: Sequence[Shaped], dtype: DType) -> Fused:
        """The inputs `terms` added up in order, in 64 bits, and converted to `dtype`."""
        wide, shape = TYPES[dtype].accumulator, terms[0].shape
        code: list[Instruction] = []
        for number, term in enumerate(terms):
            so_far = len(code) - 1
            code += [
                Instruction(OPERAND, (number,), term.dtype),
                Instruction(CAST, (len(code),), wide),
            ]
            if number:
                code.append(Instruction("add", (so_far, len(code) - 1), wide))
        code.append(Instruction(CAST, (len(code) - 1,), dtype))
        axes = Window.onto(whole(shape)).axes
        reads = tuple(Elements(number, axes) for number in range(len(terms)))
        return Fused(Formula(tuple(code), (len(code) - 1,)), reads, shape)

    @property
    def dtype(self) -> DType:
        """The first output's type."""
        return self.formula.instructions[self.formula.outputs[0]].dtype

    @property
    def plain(self) -> Elements | None:
        """The operand, if the formula only reads it."""
        operand = self.operands[0]
        only_reads = len(self.formula.instructions) == 1 and isinstance(operand, Elements)
        return operand if only_reads else None  # type: ignore[return-value]

    def beside(self, other: Fused) -> Fused:
        """One formula with the outputs of both, which reads a shared operand once."""
        operands = list(self.operands)
        shared: dict[Operand, int] = {
            x: n for n, x in enumerate(operands) if isinstance(x, Elements)
        }
        code, numbers = list(self.formula.instructions), list[int]()
        for name, args, dtype in other.formula.instructions:
            if name == OPERAND:
                if (read := other.operands[args[0]]) not in shared:
                    operands.append(read)
                args = (shared.get(read, len(operands) - 1),)
            else:
                args = tuple(numbers[arg] for arg in args)
            numbers.append(len(code))
            code.append(Instruction(name, args, dtype))
        outputs = (*self.formula.outputs, *(numbers[n] for n in other.formula.outputs))
        return Fused(Formula(tuple(code), outputs), tuple(operands), self.shape)

    @property
    def reads(self) -> set[Elements]:
        return {operand for operand in self.operands if isinstance(operand, Elements)}

    @property
    def products(self) -> list[Multiplied]:
        return [operand for operand in self.operands if type(operand) is Multiplied]

    def part(self, region: Region) -> Fused:
        """The same formula on a region of its shape."""
        return self.through(Window.onto(region))

    @property
    def T(self) -> Fused:
        return self.through(Window(self.shape[::-1], (Axis(0, 1, 1), Axis(0, 1, 0))))

    def then(self, name: str, dtype: DType) -> Fused:
        """A formula whose one output is the function `name` of this one's outputs."""
        code, outputs = self.formula
        formula = Formula((*code, Instruction(name, outputs, dtype)), (len(code),))
        return self._replace(formula=formula)

    def with_reads(self, change: Callable[[Elements], Elements]) -> Fused:
        operands = (change(x) if type(x) is Elements else x for x in self.operands)
        return self._replace(operands=tuple(operands))

    def through(self, window: Window) -> Fused:
        operands: list[Operand] = []
        for operand in self.operands:
            if isinstance(operand, Elements):
                operand = Elements(operand.input, window.through(operand.axes).axes)
            elif isinstance(operand, Multiplied):
                operand = operand._replace(axes=window.through(operand.axes).axes)
            elif isinstance(operand, Ramp):
                offset, strides = linear(window.axes, operand.strides, len(window.shape))
                operand = Ramp(operand.offset + offset, strides)
            operands.append(operand)
        return Fused(self.formula, tuple(operands), window.shape)
