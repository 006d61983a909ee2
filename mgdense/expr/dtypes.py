"""The element types, one record each, and how every other type widens to one of them."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

DType = np.dtype[Any]
HostArray = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
"""Held as int64, which must be checked to fit."""
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
"""Its `kind` is "V", not "f"."""
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
HALVES = frozenset((FLOAT16, BFLOAT16))
"""These only store and move values, which become float32 before any work on them."""


class ElementType(NamedTuple):
    arithmetic: DType
    """What a matrix product works in."""
    accumulator: DType
    """What values are added up in."""
    real: DType
    """The type of a mean or a norm."""
    is_real: bool
    c_name: str
    holds: tuple[str, ...]
    """NumPy's types that widen to this one, by kind and bytes, or else by name."""


TYPES = {
    BOOL: ElementType(INT64, INT64, FLOAT64, False, "bool", ("b1",)),
    INT32: ElementType(INT32, INT64, FLOAT64, False, "int", ("i1", "i2", "i4", "u1", "u2")),
    INT64: ElementType(INT64, INT64, FLOAT64, False, "i64", ("i8", "u4", "u8")),
    FLOAT16: ElementType(FLOAT32, FLOAT64, FLOAT32, True, "Half", ()),
    BFLOAT16: ElementType(FLOAT32, FLOAT64, FLOAT32, True, "BFloat16", ()),
    FLOAT32: ElementType(FLOAT32, FLOAT64, FLOAT32, True, "float", ("f2", "bfloat16", "f4")),
    FLOAT64: ElementType(FLOAT64, FLOAT64, FLOAT64, True, "double", ("f8",)),
}
_WIDENED = {code: dtype for dtype, record in TYPES.items() for code in record.holds}


def widened(dtype: DTypeLike) -> DType:
    """The type that values of `dtype` are worked on in, and kept in unless another is asked for."""
    given = np.dtype(dtype)
    try:
        return _WIDENED[given.name if given.kind == "V" else f"{given.kind}{given.itemsize}"]
    except KeyError:
        raise TypeError(
            f"dtype {given} is not supported: mgdense holds real numbers as float32, float64, "
            "float16, bfloat16, int32, int64 or bool; convert the data to one of those"
        ) from None


def held(dtype: DTypeLike) -> DType:
    """The type of an array that was asked to have `dtype`."""
    wide, given = widened(dtype), np.dtype(dtype)
    return np.dtype(given.type) if wide == FLOAT32 else wide


def is_narrow(dtype: DTypeLike) -> bool:
    """Whether values of `dtype` are held in another type."""
    return held(dtype) != np.dtype(dtype).newbyteorder("=")


def as_type(values: HostArray, dtype: DType) -> HostArray:
    """As `np.asarray`. A half type is rounded to once, and overflows with no warning."""
    if dtype not in HALVES:
        return np.asarray(values, dtype)
    with np.errstate(all="ignore"):
        if dtype == FLOAT16 or np.can_cast(values.dtype, FLOAT32):
            return np.asarray(values, dtype)
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        with np.nditer([values, None], flags, None, [FLOAT64, dtype], casting="unsafe") as runs:
            for wide, out in runs:
                out[...] = _rounded_to_odd(wide)
            return runs.operands[1]


def _rounded_to_odd(wide: HostArray) -> HostArray:
    """A float32 that rounds to bfloat16 as `wide` would. ml_dtypes alone would round twice."""
    single = wide.astype(FLOAT32)
    inexact, bits = single != wide, single.view(np.uint32)
    bits -= np.abs(single) > np.abs(wide)
    bits |= inexact
    return single
