"""Casts to any real type. The values become NumPy's, and are then held in the widened type."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from mgdense.expr.dtypes import FLOAT32, FLOAT64, INT64, TYPES, DType, is_narrow, widened
from mgdense.expr.nodes import Node
from mgdense.ops.elementwise import Operand, apply, cast, ufunc, where


def converted(node: Node, dtype: DTypeLike) -> Node:
    wanted, held = np.dtype(dtype), widened(dtype)
    if wanted == held or not is_narrow(wanted) or node.dtype.kind == "b":
        return cast(node, held)
    if wanted.kind == "f":
        # A float64 is rounded once: by way of float32, a near tie could go the wrong way.
        return apply("as_float16", held, node if node.dtype == FLOAT64 else cast(node, FLOAT32))
    return apply(f"as_{wanted.name}", held, low_bits(node, wanted))


def low_bits(node: Node, dtype: DType) -> Node:
    """Signed integers that end in the bits of `node` as the narrow integer type `dtype`."""
    if dtype.itemsize < 8:
        return cast(node, widened(dtype))
    if TYPES[node.dtype].is_real:
        node = where(ufunc("less", node, 2.0**63), node, ufunc("subtract", node, 2.0**64))
    return cast(node, INT64)


def carrier(dtype: DTypeLike) -> DType:
    """A type that can hold values on their way to `dtype` with no rounding of its own."""
    return FLOAT64 if np.dtype(dtype).name == "float16" else widened(dtype)


def narrowed(value: Operand, dtype: DTypeLike) -> Operand:
    """A fill value as a narrow `dtype` would hold it."""
    if not is_narrow(dtype):
        return value
    if isinstance(value, Node):
        return converted(value, dtype)
    return np.full(np.shape(value), value, dtype)[()]
