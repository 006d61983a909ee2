"""The five element types, and how every other type widens to one of them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

DType = np.dtype[Any]
HostArray = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

_WIDENED = {
    "b1": BOOL,
    **dict.fromkeys(("i1", "i2", "i4", "u1", "u2"), INT32),
    **dict.fromkeys(("i8", "u4"), INT64),
    **dict.fromkeys(("f2", "f4"), FLOAT32),
    **dict.fromkeys(("f8", "u8"), FLOAT64),
}


def widened(dtype: DTypeLike) -> DType:
    given = np.dtype(dtype)
    try:
        return _WIDENED[f"{given.kind}{given.itemsize}"]
    except KeyError:
        raise TypeError(
            f"dtype {given} is not supported: mgdense holds real numbers as float32, float64, "
            "int32, int64 or bool; convert the data to one of those"
        ) from None


def is_narrow(dtype: DTypeLike) -> bool:
    """Whether values of `dtype` are held in another type."""
    return widened(dtype).name != np.dtype(dtype).name


def accumulator(dtype: DType) -> DType:
    """The type in which values of `dtype` are added up."""
    return FLOAT64 if dtype.kind == "f" else INT64


def floating(dtype: DType) -> DType:
    """The type of a mean or a norm of `dtype` values."""
    return dtype if dtype.kind == "f" else FLOAT64
