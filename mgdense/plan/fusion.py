"""Collects block-local work into one program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from mgdense.expr.dtypes import FLOAT64, DType
from mgdense.expr.nodes import Apply, Constant, Node, Op, Position, View
from mgdense.expr.program import (
    ACROSS,
    OPERAND,
    Elements,
    Fused,
    Instruction,
    Operand,
    Program,
    Ramp,
    Uniform,
)
from mgdense.expr.window import FIRST, Axis, Window, linear
from mgdense.layout import Box, Layout, Shape
from mgdense.plan.passes import Dims, Passes
from mgdense.plan.steps import Inputs, Slot, Value

Supply = tuple[Value, tuple[Axis, ...]] | tuple[Node, Window] | None


class Supplier(Protocol):
    def op(self, node: Node) -> Op: ...

    def constant(self, node: Node) -> Value: ...

    def supply(self, node: Node, window: Window, slot: Slot) -> Supply:
        """A value to read, another node to use in its place, or `None` to fuse the node itself."""


def fuse(
    supplier: Supplier, nodes: Sequence[Node], window: Window, slot: Slot, inputs: Inputs
) -> Fused:
    """The program that gives each of `nodes` through `window`. Adds what it reads to `inputs`."""
    windows = [(node, window.before_broadcast(node.shape)) for node in nodes]
    return _Builder(supplier, slot, inputs).fused(windows, window.shape)


def fuse_rows(
    supplier: Supplier,
    passes: Passes,
    frame: Layout,
    arguments: Sequence[tuple[Node, Dims]],
    box: Box,
    slot: int,
    inputs: Inputs,
) -> Fused:
    """The same over whole rows of a tall matrix, with reductions of its rows fused in as well."""
    builder = _RowBuilder(supplier, slot, inputs, passes, frame, box)
    return builder.fused(builder.placed(arguments), builder.block.shape)


class _Builder:
    def __init__(self, supplier: Supplier, slot: Slot, inputs: Inputs) -> None:
        self.instructions: dict[Instruction, int] = {}
        self.operands: list[Operand] = []
        self._supplier = supplier
        self._slot = slot
        self._inputs = inputs
        self._values: dict[tuple[Node, Window], int] = {}
        self._reads: dict[Elements, int] = {}

    def fused(self, outputs: Sequence[tuple[Node, Window]], shape: Shape) -> Fused:
        if 0 in shape:
            numbers = [self.operand(Uniform(node.dtype.type(0)), node.dtype) for node, _ in outputs]
        else:
            numbers = [self.value(node, window) for node, window in outputs]
        return Fused(Program(tuple(self.instructions), tuple(numbers)), tuple(self.operands), shape)

    def operand(self, operand: Operand, dtype: DType) -> int:
        self.operands.append(operand)
        return self._emit(Instruction(OPERAND, (len(self.operands) - 1,), dtype))

    def value(self, node: Node, window: Window) -> int:
        if (node, window) not in self._values:
            self._values[node, window] = self._build(node, window)
        return self._values[node, window]

    def _build(self, node: Node, window: Window) -> int:
        op = self._supplier.op(node)
        if isinstance(op, Constant):
            return self._read(self._supplier.constant(node), ())
        if isinstance(op, Position):
            row_major = (*node.shape[1:], 1)[: node.ndim]
            ramp = Ramp(*linear(window.axes, row_major, len(window.shape)))
            return self.operand(ramp, node.dtype)
        match self._supplier.supply(node, window, self._slot):
            case (Node() as other, Window() as other_window):
                return self.value(other, other_window)
            case (Value() as value, axes):
                return self._read(value, axes)
        return self._inlined(node, op, window)

    def _read(self, value: Value, axes: tuple[Axis, ...]) -> int:
        read = Elements(self._inputs.number(value), axes)
        if read not in self._reads:
            self._reads[read] = self.operand(read, value.dtype)
        return self._reads[read]

    def _inlined(self, node: Node, op: Op, window: Window) -> int:
        if isinstance(op, View):
            return self.value(op.args[0], window.through(op.axes))
        assert isinstance(op, Apply)
        args = [self.value(arg, window.before_broadcast(arg.shape)) for arg in op.args]
        return self._emit(Instruction(op.name, tuple(args), node.dtype))

    def _emit(self, instruction: Instruction) -> int:
        return self.instructions.setdefault(instruction, len(self.instructions))


class _RowBuilder(_Builder):
    def __init__(
        self, supplier: Supplier, slot: int, inputs: Inputs, passes: Passes, frame: Layout, box: Box
    ) -> None:
        super().__init__(supplier, slot, inputs)
        self.block = Window.onto(box)
        self._passes, self._frame = passes, frame

    def placed(self, arguments: Sequence[tuple[Node, Dims]]) -> list[tuple[Node, Window]]:
        shape, axes = self.block
        return [
            (x, Window(shape, tuple(FIRST if d is None else axes[d] for d in dims)))
            for x, dims in arguments
        ]

    def _build(self, node: Node, window: Window) -> int:
        on_our_rows = self.block.axes[0] in window.axes
        if not on_our_rows or self._frame not in self._passes.reads.get(node, ()):
            return super()._build(node, window)
        if (member := self._passes.across.get(node)) is None:
            # Whatever its own layout, work on a row's result is done where the row is.
            return self._inlined(node, self._supplier.op(node), window)
        args = [self.value(*argument) for argument in self.placed(member.arguments)]
        args.append(self.operand(Uniform(np.float64(member.parameter)), FLOAT64))
        return self._emit(Instruction(ACROSS + member.reducer.kind, tuple(args), node.dtype))
