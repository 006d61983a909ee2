"""The five element types, one record each, and how every other type widens to one of them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

DType = np.dtype[Any]
HostArray = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)


class ElementType(NamedTuple):
    storage: DType
    arithmetic: DType
    """What a matrix product works in."""
    accumulator: DType
    """What values are added up in."""
    real: DType
    """The type of a mean or a norm."""
    is_real: bool
    c_name: str
    holds: tuple[str, ...]
    """NumPy's types that widen to this one, by kind and bytes."""


TYPES = {
    record.storage: record
    for record in (
        ElementType(BOOL, INT64, INT64, FLOAT64, False, "bool", ("b1",)),
        ElementType(INT32, INT32, INT64, FLOAT64, False, "int", ("i1", "i2", "i4", "u1", "u2")),
        ElementType(INT64, INT64, INT64, FLOAT64, False, "i64", ("i8", "u4")),
        ElementType(FLOAT32, FLOAT32, FLOAT64, FLOAT32, True, "float", ("f2", "f4")),
        ElementType(FLOAT64, FLOAT64, FLOAT64, FLOAT64, True, "double", ("f8", "u8")),
    )
}
_WIDENED = {code: record.storage for record in TYPES.values() for code in record.holds}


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
    return widened(dtype) != np.dtype(dtype).newbyteorder("=")
