"""A plan's steps and the values that flow between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from mgdense.expr.dtypes import DType
from mgdense.expr.nodes import Constant, Local, Op, Stored
from mgdense.expr.program import Fused
from mgdense.expr.work import Load, Work
from mgdense.layout import Order, Shape

Slot = int | None
"""Where a step runs. Block `i` belongs to slot `i`, and the runtime maps slots to workers."""

CLIENT: Slot = None
Derived = TypeVar("Derived")


@dataclass(eq=False, slots=True)
class Value:
    """An array in a plan. Where the data decides its shape, `shape` is the upper bound."""

    shape: Shape
    dtype: DType
    order: Order | None
    slot: Slot
    in_numpy: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(eq=False, slots=True)
class Given(Value):
    """A NumPy array on the client, or the runtime's handle to a stored block."""

    leaf: int | None
    """The number of the node that has it. The plan then holds no data, and can be used again."""
    part: Any
    """Which block or index of that node, or with no node the data itself."""

    def data(self, ops: Sequence[Op]) -> Any:
        match op := None if self.leaf is None else ops[self.leaf]:
            case Constant():
                return np.asarray(op.value)
            case Local():
                return op.value[self.part]
            case Stored():
                return op.blocks[self.part]
        return self.part


@dataclass(eq=False, slots=True)
class Step(Value):
    label: str
    work: Work
    inputs: tuple[Value, ...]
    on_cpu: bool
    """Whether NumPy does the work even where the context uses GPUs."""
    after: tuple[Step, ...] = ()
    """Steps to wait for, whose values are not read."""

    @property
    def urgent(self) -> bool:
        """Whether it is quick, and feeds or frees a transfer that should overlap other work."""
        return self.label in ("cut", "receive", "token")


def step(
    label: str,
    work: Work,
    inputs: Iterable[Value],
    slot: Slot,
    shape: Shape,
    dtype: DType,
    order: Order | None = "C",
    *,
    to_host: bool = False,
    on_cpu: bool = False,
) -> Step:
    on_cpu = on_cpu or slot is CLIENT
    return Step(shape, dtype, order, slot, to_host or on_cpu, label, work, tuple(inputs), on_cpu)


def is_load(value: Value) -> bool:
    return isinstance(value, Step) and isinstance(value.work, Load)


class Inputs(dict[Value, int]):
    """One step's inputs, numbered in the order of first use."""

    def number(self, value: Value) -> int:
        return self.setdefault(value, len(self))

    def reading(self, value: Value) -> Fused:
        return Fused.reading(self.number(value), value.shape, value.dtype)


def in_order(outputs: Iterable[Value]) -> list[Step]:
    """The steps behind `outputs`, depth first, which frees each partial result soonest."""
    ordered: list[Step] = []
    seen: set[Value] = set()
    stack = [(value, False) for value in outputs][::-1]
    while stack:
        value, expanded = stack.pop()
        if not isinstance(value, Step):
            continue
        if expanded:
            ordered.append(value)
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            stack.extend((source, False) for source in reversed((*value.inputs, *value.after)))
    return ordered


class Plan:
    """The steps that make the blocks `keep` on the workers and the NumPy values `fetch`."""

    def __init__(
        self,
        keep: Sequence[Value],
        fetch: Sequence[Value],
        settles: dict[int, Value],
        copies: dict[tuple[int, int], Value],
        n_workers: int,
    ) -> None:
        self.n_workers = n_workers
        self.settles = settles
        """The small nodes that keep their value afterwards, by number."""
        self.copies = list(copies)
        """The node and the worker of each lasting copy. These end `keep`."""
        self.keep = [*keep, *copies.values()]
        self.fetch = [*fetch, *settles.values()]
        self.steps = in_order([*self.keep, *self.fetch])
        read = (*self.keep, *self.fetch, *(x for step in self.steps for x in step.inputs))
        self.givens = [value for value in dict.fromkeys(read) if isinstance(value, Given)]
        self._derived: dict[Any, Any] = {}

    def derived(self, function: Callable[[Plan], Derived]) -> Derived:
        """`function(self)`, worked out once."""
        if function not in self._derived:
            self._derived[function] = function(self)
        result: Derived = self._derived[function]
        return result
