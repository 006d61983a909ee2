"""A plan's steps and the values that flow between them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mgdense.expr.dtypes import DType
from mgdense.expr.program import Fused
from mgdense.expr.work import Work
from mgdense.layout import Order, Shape

Slot = int | None
"""Where a step runs. Block `i` belongs to slot `i`, and the runtime maps slots to workers."""

CLIENT: Slot = None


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

    data: Any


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
