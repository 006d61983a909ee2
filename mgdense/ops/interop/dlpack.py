"""DLPack for host arrays, bfloat16 included. NumPy lacks that type, so it crosses as uint16."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from mgdense.expr.dtypes import BFLOAT16, HostArray

_UINT, _BFLOAT = 1, 4
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

# Prototypes of our own, since other libraries set the types on the shared ones.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """A `DLTensor`, as far as its type."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


def _relabel(capsule: Any, old: int, new: int) -> bool:
    if (name := _name_of(capsule)) not in _TENSOR_OFFSETS:
        return False
    tensor = _Tensor.from_address(_address_in(capsule, name) + _TENSOR_OFFSETS[name])
    if matches := (tensor.code, tensor.bits) == (old, 16):
        tensor.code = new
    return matches


class _Producer:
    """Passes another library's array to NumPy, with bfloat16 relabelled as uint16."""

    def __init__(self, array: Any) -> None:
        self._array, self.is_bfloat16 = array, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        self.is_bfloat16 = _relabel(capsule, _BFLOAT, _UINT)
        return capsule


def to_numpy(array: Any, **options: Any) -> HostArray:
    """As `np.from_dlpack`."""
    producer: Any = _Producer(array)
    values = np.from_dlpack(producer, **options)
    return values.view(BFLOAT16) if producer.is_bfloat16 else values


def capsule(values: HostArray, options: dict[str, Any]) -> Any:
    if values.dtype != BFLOAT16:
        return values.__dlpack__(**options)
    _relabel(made := values.view(np.uint16).__dlpack__(**options), _UINT, _BFLOAT)
    return made
