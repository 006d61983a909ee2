"""Lets Dask send and spill CuPy arrays of bfloat16.

It describes their type by the CUDA array interface, in which bfloat16 is two bytes of no type.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cache, partial
from typing import Any

from distributed.protocol.cuda import cuda_serialize
from distributed.protocol.serialize import dask_serialize

from mgdense.expr.dtypes import BFLOAT16


@cache
def name_bfloat16(array_type: type) -> None:
    """Only a sender needs this: the receiver hands the name to CuPy, which knows it."""
    with suppress(ImportError):  # without Numba, Dask sends no CuPy array at all
        for family in (cuda_serialize, dask_serialize):
            family.register(array_type, partial(_serialize, family.dispatch(array_type)))


def _serialize(serialize: Any, array: Any) -> tuple[dict[str, Any], list[Any]]:
    header, frames = serialize(array)
    if array.dtype == BFLOAT16:
        header["typestr"] = BFLOAT16.name
    return header, frames
