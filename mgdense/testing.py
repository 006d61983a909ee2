"""Assertions for users' own tests."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from mgdense.arrays.array import Array
from mgdense.arrays.handle import unwrapped
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import BFLOAT16, HALVES
from mgdense.layout import oriented, region_shape
from mgdense.primitives.blocks import Describe

__all__ = ["assert_allclose"]


def assert_allclose(
    actual: Any,
    desired: Any,
    rtol: float | None = None,
    atol: float = 0,
    equal_nan: bool = True,
    err_msg: str = "",
) -> None:
    """Raises `AssertionError` unless the shapes are equal and the values close.

    Each `Array` given is also checked against itself: every block must have the shape, dtype and
    order that the array declares. `rtol` is a half-precision Array's epsilon, or 1e-5 if either
    side is float32, and otherwise 1e-7. `desired` may be one number.

    It brings both to the client.

    >>> mg.testing.assert_allclose(ctx.ones(3) * 2, np.full(3, 2.0))
    """
    __tracebackhide__ = True
    found, wanted = (_checked_values(side, err_msg) for side in (actual, desired))
    if wanted.ndim and found.shape != wanted.shape:
        raise AssertionError(f"shape {found.shape} is not the desired {wanted.shape}. {err_msg}")
    if rtol is None:
        rtol = 1e-5 if np.float32 in (found.dtype, wanted.dtype) else 1e-7
        for side in (actual, desired):
            if isinstance(side, Array) and side.dtype in HALVES:
                rtol = max(rtol, float(ml_dtypes.finfo(side.dtype).eps))
    found, wanted = (x.astype(np.float32) if x.dtype in HALVES else x for x in (found, wanted))
    np.testing.assert_allclose(found, wanted, rtol, atol, equal_nan, err_msg)


def _checked_values(array: Any, note: str) -> Any:
    if not isinstance(array, Array):
        return np.asarray(array)
    array = array.persist()
    runtime, node = unwrapped(array)
    for number, answer in enumerate(evaluator.blocks(runtime, Describe.like(node))):
        code, *numbers = answer.tolist()  # the type, and then each axis's length and stride
        dtype = BFLOAT16 if chr(code) == BFLOAT16.char else np.dtype(chr(code))
        shape, strides = tuple(numbers[::2]), tuple(numbers[1::2])
        outer, inner = oriented(strides, array.order, 0)
        has_order = len(shape) == 2 and min(shape) > 1
        if shape != (declared := region_shape(node.layout.region(number))):
            raise AssertionError(f"block {number} has shape {shape}, not {declared}. {note}")
        if dtype != array.dtype:
            raise AssertionError(f"block {number} has dtype {dtype}, not {array.dtype}. {note}")
        if has_order and 0 < abs(outer) < abs(inner):
            raise AssertionError(
                f"block {number} has strides {strides}, not order {array.order!r}. {note}"
            )
    return np.asarray(array)
