"""What the attributes of netCDF's CF conventions say about an array, in HDF5 or Zarr."""

from __future__ import annotations

import base64
import math
import posixpath
import struct
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import BOOL, FLOAT32, FLOAT64, DType, HostArray
from mgdense.io.source import FileSource
from mgdense.layout import Box, Order

Attributes = Mapping[str, Any]

_PACKING = ("scale_factor", "add_offset")
_MARKS = ("_FillValue", "missing_value")
NAMING_OTHERS = ("coordinates", "bounds", "climatology", "grid_mapping")
DECODED_BY = (*_PACKING, *_MARKS, "_Unsigned", "dtype")


@dataclass(frozen=True)
class DecodedSource(FileSource):
    stored: FileSource
    meant: DType
    """The stored type, with the sign that `_Unsigned` gives it."""
    marks: tuple[Any, ...] = ()
    scale: float = 1
    offset: float = 0

    @property
    def piece_order(self) -> Order:
        return self.stored.piece_order

    @property
    def seekable(self) -> bool:
        return self.stored.seekable

    @property
    def selected(self) -> bool:
        return self.stored.selected

    def within(self, box: Box) -> DecodedSource:
        return replace(self, stored=self.stored.within(box))

    def check(self, box: Box) -> None:
        self.stored.check(box)

    def reading(self, box: Box) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.stored.reading(box)

    def pieces(self, box: Box, most: int) -> list[Box]:
        return self.stored.pieces(box, most)

    def fill(self, box: Box, out: HostArray) -> None:
        stored = np.empty(out.shape, self.stored.dtype.newbyteorder("="), self.piece_order)
        self.stored.read_into(box, stored)
        stored = stored.view(self.meant)
        missing = [stored == mark for mark in self.marks]
        values = stored.astype(self.dtype, copy=False)
        for cells in missing:  # first, since a mark may overflow when it is scaled
            np.copyto(values, np.nan, where=cells)
        if self.scale != 1:
            values *= self.scale
        if self.offset:
            values += self.offset
        out[...] = values


def decoded(source: FileSource, attributes: Attributes) -> FileSource:
    """`source` as its attributes mean it, in the type that xarray gives unless that would round."""
    stored = meant = source.dtype.newbyteorder("=")
    if stored.kind == "b":
        return source
    if text(attributes.get("dtype")) == "bool":
        return converted(source, BOOL)
    sign = {"true": "u", "false": "i"}.get(text(attributes.get("_Unsigned")).lower())
    if sign and stored.kind in "iu":
        meant = np.dtype(f"{sign}{stored.itemsize}")
    given = [x for name in _MARKS for x in _numbers(attributes.get(name, ()))]
    marks = {held for mark in given if (held := _as_held(mark, stored, meant)) is not None}
    packing = {name: _factor(source, name, attributes) for name in _PACKING if name in attributes}
    if not marks and not packing:
        return source if meant == stored else DecodedSource(*_facts(source, meant), source, meant)
    single = not packing or (
        "scale_factor" in packing and all(x.dtype == FLOAT32 for x in packing.values())
    )
    return DecodedSource(
        *_facts(source, FLOAT32 if single and np.can_cast(meant, FLOAT32) else FLOAT64),
        source,
        meant,
        tuple(marks),
        float(packing.get("scale_factor", 1)),
        float(packing.get("add_offset", 0)),
    )


def converted(source: FileSource, dtype: DType) -> DecodedSource:
    return DecodedSource(*_facts(source, dtype), source, source.dtype.newbyteorder("="))


def _facts(source: FileSource, dtype: DType) -> tuple[Any, Any, DType, Order, Any]:
    return source.stamp, source.shape, dtype, source.order, source.columns


def text(attribute: Any) -> str:
    values = np.ravel(np.array("" if attribute is None else attribute, object))
    return " ".join(x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in values)


def _numbers(attribute: Any) -> list[Any]:
    found = []
    for value in attribute if isinstance(attribute, list) else np.ravel(attribute):
        if isinstance(value, str | bytes):
            found += _spelled(text(value))
        elif np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf":
            found.append(np.asarray(value)[()])
    return found


def _spelled(word: str) -> list[Any]:
    """The number in a text. xarray writes a float's bytes in base64, since JSON has no NaN."""
    with suppress(ValueError):
        return [np.float64(word)]
    with suppress(ValueError, struct.error):
        return [np.float64(*struct.unpack("<d", base64.b64decode(word, validate=True)))]
    return []


def _factor(source: FileSource, name: str, attributes: Attributes) -> Any:
    if len(found := _numbers(attributes[name])) != 1 or not np.isfinite(found[0]):
        raise InvalidDataError(
            f"{source.stamp.path}: {name} is {attributes[name]!r}, not one finite number; read "
            "the stored values with decode=False (--no-decode)"
        )
    return found[0]


def _as_held(mark: Any, stored: DType, meant: DType) -> Any:
    """The cell that a mark stands for, whichever type it was written in; None if there is none."""
    if math.isnan(mark):
        return None
    if stored.kind == "f":
        with np.errstate(over="ignore"):
            held = stored.type(mark)
        return held if np.isinf(held) == np.isinf(mark) else None
    for dtype in (meant, stored):
        if mark.is_integer() and np.iinfo(dtype).min <= int(mark) <= np.iinfo(dtype).max:
            return dtype.type(int(mark)).view(meant)
    return None


def coordinates_of(name: str, attributes: Attributes) -> set[str]:
    """The paths of the arrays that say where the cells of the array `name` lie."""
    words = " ".join(text(attributes.get(key)) for key in NAMING_OTHERS).replace(":", " ")
    folder = posixpath.dirname(name)
    return {posixpath.normpath(posixpath.join(folder, x)).strip("/") for x in words.split()}
