"""Collects block-local work into one program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from mgdense.expr.dtypes import DType
from mgdense.expr.nodes import Apply, Constant, Node, Op, Position, View
from mgdense.expr.program import (
    OPERAND,
    Elements,
    Fused,
    Instruction,
    Operand,
    Program,
    Ramp,
    Uniform,
)
from mgdense.expr.window import Axis, Window, linear
from mgdense.plan.steps import Inputs, Slot, Value

Supply = tuple[Value, tuple[Axis, ...]] | tuple[Node, Window] | None


class Supplier(Protocol):
    def op(self, node: Node) -> Op: ...

    def supply(self, node: Node, window: Window, slot: Slot) -> Supply:
        """A value to read, another node to use in its place, or `None` to fuse the node itself."""


def fuse(
    supplier: Supplier, nodes: Sequence[Node], window: Window, slot: Slot, inputs: Inputs
) -> Fused:
    """The program that gives each of `nodes` through `window`. Adds what it reads to `inputs`."""
    builder = _Builder(supplier, slot, inputs)
    if 0 in window.shape:
        outputs = [builder.operand(Uniform(node.dtype.type(0)), node.dtype) for node in nodes]
    else:
        outputs = [builder.value(node, window.before_broadcast(node.shape)) for node in nodes]
    program = Program(tuple(builder.instructions), tuple(outputs))
    return Fused(program, tuple(builder.operands), window.shape)


class _Builder:
    def __init__(self, supplier: Supplier, slot: Slot, inputs: Inputs) -> None:
        self.instructions: dict[Instruction, int] = {}
        self.operands: list[Operand] = []
        self._supplier = supplier
        self._slot = slot
        self._inputs = inputs
        self._values: dict[tuple[Node, Window], int] = {}
        self._reads: dict[Elements, int] = {}

    def operand(self, operand: Operand, dtype: DType) -> int:
        # Equal scalars stay apart, or the kernel would change with their values.
        self.operands.append(operand)
        return self._emit(Instruction(OPERAND, (len(self.operands) - 1,), dtype))

    def value(self, node: Node, window: Window) -> int:
        if (node, window) not in self._values:
            self._values[node, window] = self._build(node, window)
        return self._values[node, window]

    def _build(self, node: Node, window: Window) -> int:
        op = self._supplier.op(node)
        if isinstance(op, Constant):
            return self.operand(Uniform(op.value), node.dtype)
        if isinstance(op, Position):
            row_major = (*node.shape[1:], 1)[: node.ndim]
            ramp = Ramp(*linear(window.axes, row_major, len(window.shape)))
            return self.operand(ramp, node.dtype)
        match self._supplier.supply(node, window, self._slot):
            case (Node() as other, Window() as other_window):
                return self.value(other, other_window)
            case (Value() as value, axes):
                read = Elements(self._inputs.number(value), axes)
                if read not in self._reads:
                    self._reads[read] = self.operand(read, node.dtype)
                return self._reads[read]
        if isinstance(op, View):
            return self.value(op.args[0], window.through(op.axes))
        assert isinstance(op, Apply)
        args = [self.value(arg, window.before_broadcast(arg.shape)) for arg in op.args]
        return self._emit(Instruction(op.name, tuple(args), node.dtype))

    def _emit(self, instruction: Instruction) -> int:
        return self.instructions.setdefault(instruction, len(self.instructions))
