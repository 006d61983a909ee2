"""Binds kernels to one block's values, which gives the formula of one step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mgdense.expr.dtypes import DType
from mgdense.expr.formula import OPERAND, Elements, Formula, Fused, Instruction, Operand, Uniform
from mgdense.expr.nodes import Node
from mgdense.expr.recursion import Recursion, call_each, nested, trampoline
from mgdense.expr.window import Axis, Window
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

    def bind(self, of: Sequence[Node] | Kernel, window: Window) -> Fused:
        # A supply may lower other steps, each with a binder of its own, so this is `nested`.
        outputs = nested(trampoline, self._outputs(of, window))
        formula = Formula(tuple(self._code), tuple(outputs))
        return Fused(formula, tuple(self._operands), window.shape)

    def _outputs(self, of: Sequence[Node] | Kernel, window: Window) -> Recursion[Sequence[int]]:
        if not all(window.shape):  # nothing is read, so only the types matter
            dtypes = of.dtypes if isinstance(of, Kernel) else [node.dtype for node in of]
            return [self._operand(Uniform(dtype.type(0)), dtype) for dtype in dtypes]
        if isinstance(of, Kernel):
            return (yield from self._kernel(of, window))
        return (yield from call_each(self._node(x, window.before_broadcast(x.shape)) for x in of))

    def _kernel(self, kernel: Kernel, window: Window) -> Recursion[list[int]]:
        numbers: list[int] = []
        for name, args, dtype in kernel.formula.instructions:
            if name == OPERAND:
                node, axes = kernel.reads[args[0]]
                numbers.append((yield self._node(node, window.through(axes))))
            else:
                operands = tuple(numbers[n] for n in args)
                numbers.append(self._emit(Instruction(name, operands, dtype)))
        return [numbers[n] for n in kernel.formula.outputs]

    def _node(self, node: Node, window: Window) -> Recursion[int]:
        if (node, window) not in self._bound:
            self._bound[node, window] = yield from self._bind(node, window)
        return self._bound[node, window]

    def _operand(self, operand: Operand, dtype: DType) -> int:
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
                    self._reads[read] = self._operand(read, value.dtype)
                return self._reads[read]
        return self._operand(supplied, node.dtype)

    def _emit(self, instruction: Instruction) -> int:
        return self._code.setdefault(instruction, len(self._code))
