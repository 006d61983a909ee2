"""Packs a kernel's one argument, whose declaration is the struct `Params` in its `.cu` file.

A launcher gives the fields by name, in order, and a nested struct as a dict. The kernel is compiled
at its first launch, with an assertion of each field's type and offset, so a mismatch is an error.

| Python value | C field |
|---|---|
| `int` or `bool`; `float` | `i64`; `double` |
| A NumPy scalar, or a NumPy array of one element | Its own type |
| A GPU array or a `Pointer`; `None` | A pointer; a null pointer |
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from functools import reduce
from operator import getitem
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from mgdense.backends.base import Block
from mgdense.expr.dtypes import TYPES, UINT64, HostArray

Fields = dict[str, Any]

_PLAIN = {int: ("q", "i64"), bool: ("q", "i64"), float: ("d", "double")}
_INTEGER_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}
_WORD = 8


class Pointer(NamedTuple):
    """An address, as an offset in bytes from an array's first element. It keeps the array alive."""

    array: Block
    offset: int = 0

    @property
    def address(self) -> int:
        return int(self.array.data.ptr + self.offset)

    def moved(self, nbytes: int) -> Pointer:
        return Pointer(self.array, self.offset + nbytes)


class Scalar:
    """Stands for a NumPy input of one element, and notes whether host code reads its value."""

    size = 1

    def __init__(self, array: HostArray) -> None:
        self.shape, self.strides, self.dtype = array.shape, array.strides, array.dtype
        self._array, self.tobytes, self.was_read = array, array.tobytes, False

    def __len__(self) -> int:
        return len(self._array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        self.was_read = True
        return np.array(self._array, dtype)


ON_HOST = (np.ndarray, np.generic, Scalar)


class Layout:
    """A kernel's `Params`, as the fields of one launch show it."""

    def __init__(self, fields: Fields) -> None:
        self._codes, self._checks, self._values = "<", list[str](), list[str]()
        self._paths: list[tuple[int, tuple[str, ...]]] = []
        self._add_struct(fields, ())
        size = f"static_assert(sizeof(Params) == {struct.calcsize(self._codes)});"
        self.assertions = "\n".join(['#include "parameters.cuh"', *self._checks, size])
        """C++ that compiles only if `Params` has this layout."""
        # Generated like a dataclass's methods, since a loop over the fields is as slow as a launch.
        names = {"pack": struct.Struct(self._codes).pack, "bits": _bits}
        source = f"lambda fields: pack({', '.join(self._values)})"
        self.pack: Callable[[Fields], bytes] = eval(source, names)

    def _add_struct(self, fields: Fields, outer: tuple[str, ...]) -> None:
        for name, value in fields.items():
            path, offset = (*outer, name), struct.calcsize(self._codes)
            if type(value) is dict:
                self._add_struct(value, path)
                continue
            expression = "fields" + "".join(f"[{key!r}]" for key in path)
            code, c_type = _code_and_c_type(value)
            self._codes += code
            self._checks.append(f"CHECK_FIELD({'.'.join(path)}, {c_type}, {offset});")
            self._values.append(expression if type(value) in _PLAIN else f"bits({expression})")
            if type(value) not in _PLAIN:
                self._paths.append((offset // _WORD, path))
        # A struct takes whole words, and an empty one takes one word.
        self._codes += f"{-struct.calcsize(self._codes) % _WORD if fields else _WORD}x"

    def variables(self, fields: Fields) -> Iterator[tuple[int, Any]]:
        """The GPU arrays, `Pointer`s and `Scalar`s among the fields, with their words' numbers."""
        for word, path in self._paths:
            value: Any = reduce(getitem, path, fields)
            if not isinstance(value, (NoneType, int, np.generic, np.ndarray)):
                yield word, value


def _code_and_c_type(value: Any) -> tuple[str, str]:
    if isinstance(value, ON_HOST):
        dtype = value.dtype
        return _INTEGER_CODES[dtype.itemsize], "u64" if dtype == UINT64 else TYPES[dtype].c_name
    return _PLAIN.get(type(value), ("q", "void*"))


def _bits(value: Any) -> Any:
    """An address, or the bits of a NumPy value, as an integer."""
    if type(value) is Pointer:
        return value.array.data.ptr + value.offset
    if isinstance(value, ON_HOST):
        return int.from_bytes(value.tobytes(), "little", signed=True)
    if value is None:
        return 0
    return value if type(value) is int else value.data.ptr
