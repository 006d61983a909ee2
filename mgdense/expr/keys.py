"""Integers that order as values do in `np.sort`. `math.cuh` takes the same steps.

Both zeros share a key, and every NaN has the one after infinity's. A key ends in as many zero bits
as its value does.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.expr.dtypes import DType, HostArray

ORDER_KEY, KEYED_VALUE, POSITIVE_NAN = "order_key", "keyed_value", "positive_nan"


def key_type(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def order_key(values: HostArray) -> Any:
    if values.dtype.kind != "f":
        return values
    integer = key_type(values.dtype)
    magnitude = np.abs(values).view(integer)
    keys = np.where(values < 0, -magnitude, magnitude)
    keys[np.isnan(values)] = np.array(np.nan, values.dtype).view(integer)
    return keys


def keyed_value(keys: HostArray) -> Any:
    magnitude = np.abs(keys).view(f"f{keys.itemsize}")
    return np.where(keys < 0, -magnitude, magnitude)
