"""Casts to any real type. The values become NumPy's, and are then held in a type of ours."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import INT64, TYPES, UINT64, DType, held, is_narrow, widened
from mgdense.expr.nodes import Node
from mgdense.ops.elementwise import apply, cast, check_blocks, ufunc, where


def convert(node: Node, dtype: DTypeLike) -> Node:
    wanted, kept = np.dtype(dtype), held(dtype)
    if wanted == kept or not is_narrow(wanted) or node.dtype.kind == "b":
        return cast(node, kept)
    bits = low_bits(node, wanted)
    if wanted.name == UINT64.name:
        return check_blocks(bits, _below_sign_bit)
    return apply(f"as_{wanted.name}", kept, bits)


def _below_sign_bit(bits: Any) -> Any:
    if (lowest := int(bits.min())) < 0:
        raise InvalidDataError(
            f"converting to uint64 gives {lowest + 2**64}, which does not fit int64, the type that "
            "holds it; convert to int64, or accept rounding with astype('float64')"
        )
    return bits


def low_bits(node: Node, dtype: DType) -> Node:
    """Signed integers whose low bits are those of `node` cast to the narrow integer `dtype`."""
    if dtype.itemsize < 8:
        return cast(node, widened(dtype))
    if TYPES[node.dtype].is_real:
        node = where(ufunc("less", node, 2.0**63), node, ufunc("subtract", node, 2.0**64))
    return cast(node, INT64)
