"""Binds kernels to one block's values, which gives the formula of one step."""

from __future__ import annotations

from collections.abc import Callable

from mgdense.expr.dtypes import DType
from mgdense.expr.formula import OPERAND, Elements, Formula, Fused, Instruction, Operand
from mgdense.expr.nodes import Node
from mgdense.expr.recursion import Recursion, nested, unwound
from mgdense.expr.window import Axis, Window
from mgdense.layout import Shape
from mgdense.plan.fuse import Kernel
from mgdense.plan.lower.builder import Inputs
from mgdense.plan.steps import Value

Supply = tuple[Value, tuple[Axis, ...]] | tuple[Node | Kernel, Window] | Operand
"""A value to read, something to bind in the node's place, or the operand itself."""


class Binder:
    def __init__(self, supply: Callable[[Node, Window], Supply], inputs: Inputs) -> None:
        self._supply, self._inputs = supply, inputs
        self._code: dict[Instruction, int] = {}
        self._operands: list[Operand] = []
        self._reads: dict[Elements, int] = {}
        self._bound: dict[tuple[Node, Window], int] = {}

    def fused(self, outputs: list[int], shape: Shape) -> Fused:
        return Fused(Formula(tuple(self._code), tuple(outputs)), tuple(self._operands), shape)

    # A supply may lower other steps, each with a binder of its own, so these two are `nested`.
    def kernel(self, kernel: Kernel, window: Window) -> list[int]:
        return nested(unwound, self._kernel(kernel, window))

    def node(self, node: Node, window: Window) -> int:
        number: int = nested(unwound, self._node(node, window))
        return number

    def _kernel(self, kernel: Kernel, window: Window) -> Recursion[list[int]]:
        numbers: list[int] = []
        for name, args, dtype in kernel.formula.instructions:
            if name == OPERAND:
                node, axes = kernel.reads[args[0]]
                numbers.append((yield self._node(node, window.through(axes))))
            else:
                numbers.append(
                    self._emit(Instruction(name, tuple(numbers[n] for n in args), dtype))
                )
        return [numbers[n] for n in kernel.formula.outputs]

    def _node(self, node: Node, window: Window) -> Recursion[int]:
        if (node, window) not in self._bound:
            self._bound[node, window] = yield from self._bind(node, window)
        return self._bound[node, window]

    def operand(self, operand: Operand, dtype: DType) -> int:
        self._operands.append(operand)
        return self._emit(Instruction(OPERAND, (len(self._operands) - 1,), dtype))

    def _bind(self, node: Node, window: Window) -> Recursion[int]:
        match supplied := self._supply(node, window):
            case (Node() as other, Window() as through):
                number: int = yield self._node(other, through)
                return number
            case (Kernel() as kernel, Window() as through):
                return (yield from self._kernel(kernel, through))[0]
            case (Value() as value, axes):
                if (read := Elements(self._inputs.number(value), axes)) not in self._reads:
                    self._reads[read] = self.operand(read, value.dtype)
                return self._reads[read]
        return self.operand(supplied, node.dtype)

    def _emit(self, instruction: Instruction) -> int:
        return self._code.setdefault(instruction, len(self._code))
