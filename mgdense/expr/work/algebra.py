"""Matrix products and triangular factors of blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mgdense.expr.distances import Distance
from mgdense.expr.dtypes import FLOAT64, DType
from mgdense.expr.formula import Fused, Precision
from mgdense.expr.work.base import Inputs, ResultType, Work
from mgdense.expr.work.blocks import Assemble
from mgdense.layout import Order, Shape


class Multiply(Work):
    """`a @ b` as `dtype`, plus input number `start`. If `symmetric`, `a` is `b` transposed."""

    a: Fused
    b: Fused
    start: int | None
    dtype: DType
    order: Order
    symmetric: bool
    precision: Precision
    scratch_bytes: int
    overwrites: bool = False
    """Whether the result may take the memory of `start`. The bits are the same."""
    epilogue: Fused | None = None
    """If there is one, its values are the result. It reads the product as one further input."""
    distance: Distance | None = None
    is_new = True

    def result(self, inputs: Inputs) -> ResultType:
        return (self.a.shape[0], self.b.shape[1]), self.dtype, self.order

    @property
    def formulas(self) -> Sequence[Fused]:
        return super().formulas[self.symmetric :]

    def with_formulas(self, change: Callable[[Fused], Fused]) -> Work:
        b = change(self.b)
        return replace(self, a=b.T if self.symmetric else change(self.a), b=b)

    @property
    def can_stay_on_gpu(self) -> bool:
        return self.distance is None

    @property
    def is_block_sized(self) -> bool:
        (rows, inner), cols = self.a.shape, self.b.shape[1]
        return self.start is None and 1 < min(rows, cols) < max(rows, cols) > inner

    def temporary_bytes(self, nbytes: int) -> int:
        """The product, in case the back end cannot fuse the epilogue."""
        return math.prod(self.epilogue.shape) * self.dtype.itemsize if self.epilogue else 0

    def in_place(self, unshared: Mapping[int, Any]) -> Work:
        return replace(self, overwrites=True) if self.start in unshared else self

    def unfused(self) -> tuple[Multiply, Assemble]:
        """The product and its epilogue, for a back end that has to store the product first."""
        assert self.epilogue is not None
        return replace(self, epilogue=None), Assemble.of(self.epilogue, self.order)


class Factor(Work):
    """The square R, in NumPy, of float64 matrices joined along `axis`. Only the CPU joins rows."""

    groups: tuple[Fused, ...]
    axis: int
    scratch_bytes: int

    @property
    def width(self) -> int:
        return sum(group.shape[1] for group in self.groups[: None if self.axis else 1])

    def result(self, inputs: Inputs) -> ResultType:
        return (self.width, self.width), FLOAT64, "C"

    @property
    def formulas(self) -> Sequence[Fused]:
        return self.groups


class Solve(Work):
    """The solution of the square system that the two inputs give. Only the CPU solves one."""

    shape: Shape
    dtype: DType
    order, is_new = "C", True
