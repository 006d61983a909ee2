"""Packs a kernel's one argument, whose declaration is the struct `Params` in its `.cu` file.

A launcher gives the fields by name, in order, and a nested struct as a dict. Each field's name,
type and offset are asserted when the kernel is compiled, so a mismatch is a compile error.

| Python value | C field |
|---|---|
| `int` or `bool`; `float` | `i64`; `double` |
| A NumPy scalar, or a NumPy array of one element | Its own type |
| A GPU array or a `Pointer`; `None` | A pointer; a null pointer |
"""

from __future__ import annotations

import struct
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mgdense.backends.base import Block
from mgdense.expr.dtypes import TYPES, UINT64, HostArray

Fields = dict[str, Any]

_PLAIN = {int: ("q", "i64"), bool: ("q", "i64"), float: ("d", "double")}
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
        self._array, self.was_read = array, False

    def __len__(self) -> int:
        return len(self._array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        self.was_read = True
        return np.array(self._array, dtype)


ON_HOST = (np.ndarray, np.generic, Scalar)


class Layout(NamedTuple):
    packer: struct.Struct
    offsets: list[int]
    """Of each value, in bytes."""
    assertions: str
    """C++ that compiles only if `Params` has this layout."""


def packed(fields: Fields) -> tuple[Layout, bytes, dict[int, Pointer | Scalar]]:
    """The struct's layout and bytes, and its pointers and `Scalar`s by their values' numbers."""
    kinds: list[tuple[str, Any]] = []
    values: list[Any] = []
    variables: dict[int, Pointer | Scalar] = {}
    _flatten(fields, kinds, values, variables)
    layout = _layout(tuple(kinds))
    return layout, layout.packer.pack(*values), variables


def _flatten(
    fields: Fields, kinds: list[Any], values: list[Any], variables: dict[int, Any]
) -> None:
    for name, value in fields.items():
        kind: Any = type(value)
        if kind in _PLAIN:
            pass
        elif kind is dict:
            kinds.append((name, dict))
            _flatten(value, kinds, values, variables)
            continue
        elif value is None:
            kind, value = Pointer, 0
        elif kind is Scalar:
            variables[len(values)] = value
            kind, value = value.dtype.type, value._array.tobytes()
        elif isinstance(value, (np.generic, np.ndarray)):
            kind, value = value.dtype.type, value.tobytes()
        else:
            variables[len(values)] = pointer = value if kind is Pointer else Pointer(value)
            kind, value = Pointer, pointer.address
        kinds.append((name, kind))
        values.append(value)
    kinds.append(("", None))


@cache
def _layout(kinds: tuple[tuple[str, Any], ...]) -> Layout:
    """`kinds` has each field's name and type. `dict` opens a nested struct, and `None` ends it."""
    codes, offsets, lines = "<", [], []
    opened: list[tuple[str, int]] = [("", 0)]
    for name, kind in kinds:
        size = struct.calcsize(codes)
        if kind is None:  # a struct takes whole words, and an empty one takes one word
            codes += f"{_WORD if opened.pop()[1] == size else -size % _WORD}x"
        elif kind is dict:
            opened.append((f"{opened[-1][0]}{name}.", size))
        else:
            code, c_type = _code_and_c_type(kind)
            codes += code
            offsets.append(size)
            lines.append(f"CHECK_FIELD({opened[-1][0]}{name}, {c_type}, {size});")
    lines.append(f"static_assert(sizeof(Params) == {struct.calcsize(codes)});")
    return Layout(struct.Struct(codes), offsets, "\n".join(['#include "parameters.cuh"', *lines]))


def _code_and_c_type(kind: type) -> tuple[str, str]:
    if kind is Pointer:
        return "Q", "void*"
    if kind in _PLAIN:
        return _PLAIN[kind]
    dtype = np.dtype(kind)
    return f"{dtype.itemsize}s", "u64" if dtype == UINT64 else TYPES[dtype].c_name
