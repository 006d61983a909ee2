"""Arrays whose values depend only on their positions, and so are made where they are read."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from mgdense.expr import rounding
from mgdense.expr.dtypes import BOOL, TYPES, DType, held, widened
from mgdense.expr.nodes import Node
from mgdense.expr.operations import Apply
from mgdense.expr.window import Axis, Window
from mgdense.layout import Layout
from mgdense.ops import views
from mgdense.ops.arguments import checked_integer
from mgdense.ops.creation import host_array, positions
from mgdense.ops.elementwise import cast, ufunc


def number(value: Any) -> Any:
    """An array of no dimensions as its value, and any integer as Python's, which cannot wrap."""
    if getattr(value, "ndim", None) == 0:
        value = np.asarray(value)[()]
    return int(value) if isinstance(value, np.integer) else value


def arange_length(start: Any, stop: Any, step: Any) -> int:
    given = f"got start={start!r}, stop={stop!r}, step={step!r}"
    if not all(isinstance(x, Real) for x in (start, stop, step)):
        raise TypeError(f"arange takes real numbers, {given}")
    if not step or not all(map(math.isfinite, (start, stop, step))):
        raise ValueError(f"arange needs finite numbers and a step that is not 0, {given}")
    if all(isinstance(x, Integral) for x in (start, stop, step)):
        return max(0, int(-((start - stop) // step)))
    return max(0, math.ceil((stop - start) / step))


def arange(start: Any, step: Any, dtype: DType, layout: Layout) -> Node:
    """As in NumPy, the step is the difference of the first two values in their own type."""
    if dtype == BOOL:
        raise TypeError("arange gives numbers, got dtype=bool; compare them, as in x > 0")
    wide, length = widened(dtype), layout.shape[0]
    if not TYPES[wide].is_real:
        start, step = int(start), int(start + step) - int(start) if length > 1 else 0
    for end in (start, start + step * (length - 1)) if length else ():
        rounding.converted(host_array(end, may_round=True), dtype, "the range", asked=True)
    if TYPES[wide].is_real:
        first = wide.type(start)
        delta = wide.type(start + step if length > 1 else start) - first
        values = ufunc("add", ufunc("multiply", cast(positions(layout), wide), delta), first)
    else:
        values = ufunc("add", ufunc("multiply", positions(layout), step), start)
    return cast(values, held(dtype))


def eye(k: Any, dtype: DType, layout: Layout) -> Node:
    return cast(diagonal_flags("equal", checked_integer(k, "k"), layout), dtype)


def diagonal_flags(comparison: str, k: int, layout: Layout) -> Node:
    """Compares each entry's row plus `k` with its column."""
    longest = max(layout.shape)
    k = max(-longest, min(k, longest))
    counting = positions(Layout((2 * longest,), 0, (2 * longest,)))
    sides = tuple(
        views.view(counting, Window(layout.shape, (Axis(max(start, 0), 1, dim),)))
        for dim, start in enumerate((k, -k))
    )
    return Node(layout, BOOL, Apply(sides, comparison))
