"""Finds values that are not finite, in one pass."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mgdense.errors import InvalidDataError
from mgdense.evaluation.evaluator import compute
from mgdense.expr.dtypes import INT64
from mgdense.expr.nodes import Node
from mgdense.ops.creation import positions
from mgdense.ops.elementwise import ufunc, where
from mgdense.ops.reductions import reduce
from mgdense.runtime.base import Runtime


@dataclass(frozen=True)
class ValidityReport:
    """How many values are NaN, +inf and -inf, and the first one's index in row-major order."""

    nan: int
    posinf: int
    neginf: int
    first: tuple[int, ...] | None

    @property
    def ok(self) -> bool:
        """Whether every value is finite. It is also the report's truth value."""
        return self.first is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return "all values are finite"
        return f"{self.nan} NaN, {self.posinf} +inf, {self.neginf} -inf; the first at {self.first}"

    def raise_if_invalid(self) -> None:
        """Raises `InvalidDataError`, with the counts and the first index, unless `ok`."""
        if not self.ok:
            raise InvalidDataError(f"the array holds {self}; mg.drop_nonfinite drops such rows")


def validate(runtime: Runtime, node: Node) -> ValidityReport:
    kinds = [ufunc("isnan", node), ufunc("equal", node, np.inf), ufunc("equal", node, -np.inf)]
    bad_at = where(ufunc("isfinite", node), node.size, positions(node.layout))
    counts = [reduce("sum", kind, None, INT64) for kind in kinds]
    found = compute(runtime, [*counts, reduce("min", bad_at, None, INT64)])
    nan, posinf, neginf, first = map(int, found)
    index = tuple(map(int, np.unravel_index(first, node.shape))) if first < node.size else None
    return ValidityReport(nan, posinf, neginf, index)
