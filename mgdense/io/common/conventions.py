"""Scales and masks an HDF5 or Zarr array by its attributes, as netCDF's CF conventions say."""

from __future__ import annotations

import base64
import math
import posixpath
import struct
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from mgdense.errors import InvalidDataError, Remedy
from mgdense.expr import rounding
from mgdense.expr.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, HostArray
from mgdense.io.common.source import ConvertedSource, DerivedSource, FileSource, values_in
from mgdense.layout import Region

Attributes = Mapping[str, Any]

_SCALING = ("scale_factor", "add_offset")
_FILLS = ("_FillValue", "missing_value")
COORDINATE_ATTRIBUTES = ("coordinates", "bounds", "climatology", "grid_mapping")
DECODED_BY = (*_SCALING, *_FILLS, "_Unsigned", "dtype", "units")
VALID_RANGE = ("valid_range", "valid_min", "valid_max")
_READ_STORED = Remedy("read the stored values with {decode}", decode=False)
DEFAULT_FILL = "netCDF's default fill value"
"""A key among the attributes, for a mark of missing cells that the array does not declare."""


@dataclass(frozen=True)
class DecodedSource(DerivedSource):
    actual: DType
    """The stored type, with the sign that `_Unsigned` gives it."""
    marks: tuple[Any, ...]
    valid: tuple[Any, Any]
    """The least and the greatest value that is not missing, each None if there is no bound."""
    scale: float
    offset: float

    def fill(self, region: Region, out: HostArray) -> None:
        if in_place := out.dtype == self.dtype == self.actual == self.stored.dtype:
            self.stored.read_into(region, out)
        stored = out if in_place else values_in(self.stored, region).view(self.actual)
        if (missing := self._missing(stored)) is not None:
            if self.dtype.kind != "f":
                raise InvalidDataError(
                    f"{self.path} holds {stored[missing][0]}, which marks a missing cell, and "
                    f"{self.actual} has no NaN",
                    Remedy("read such cells as NaN with {dtype}", dtype="float64"),
                    _READ_STORED,
                )
            stored[missing] = 0  # a mark may be too long for a real, or overflow when it is scaled
        if self.dtype.kind == "f" and not self.may_round:
            rounding.check_exact(stored, self.path)
        values = stored.astype(self.dtype, copy=False)
        if missing is not None:
            np.copyto(values, np.nan, where=missing)
        if self.scale != 1:
            values *= self.scale
        if self.offset:
            values += self.offset
        if not in_place:
            out[...] = values

    def _missing(self, stored: HostArray) -> HostArray | None:
        tests = [(np.equal, mark) for mark in self.marks]
        tests += zip((np.less, np.greater), self.valid, strict=True)  # type: ignore[arg-type]
        flags = [test(stored, value) for test, value in tests if value is not None]
        found = [cells for cells in flags if cells.any()]
        return reduce(np.logical_or, found) if found else None


def decoded(source: FileSource, attributes: Attributes, wanted: DType | None) -> FileSource:
    """Applies the attributes to `source`, in the type that xarray gives unless that would round.

    So integers stay integers unless they are scaled or declare a mark, or a real type is `wanted`.
    """
    stored = actual = source.dtype.newbyteorder("=")
    if stored.kind == "b":
        return source
    if text(attributes.get("dtype")) == "bool":
        return ConvertedSource.of(source, BOOL, may_round=True)
    sign = {"true": "u", "false": "i"}.get(text(attributes.get("_Unsigned")).lower())
    if sign and stored.kind in "iu":
        actual = np.dtype(f"{sign}{stored.itemsize}")

    def cells(*names: str) -> list[Any]:
        given = (x for name in names for x in _numbers(attributes.get(name, ())))
        return [_as_stored(value, stored, actual) for value in given]

    scaling = {name: _factor(source, name, attributes) for name in _SCALING if name in attributes}
    declared = {*cells(*_FILLS)} - {None}
    marks = {*declared, *cells(DEFAULT_FILL), _not_a_time(attributes, actual)} - {None}
    valid = (None, None) if scaling and _has_scaled_range(attributes, stored) else _valid(cells)
    if actual == stored and not marks and not scaling and all(x is None for x in valid):
        return source
    dtype, may_round = actual, rounding.accepts_rounding(wanted)
    if scaling or may_round or stored.kind == "f" or (declared and wanted is None):
        single = not scaling or (
            "scale_factor" in scaling and all(x.dtype == FLOAT32 for x in scaling.values())
        )
        dtype = FLOAT32 if single and np.can_cast(actual, FLOAT32) else FLOAT64
    scale, offset = float(scaling.get("scale_factor", 1)), float(scaling.get("add_offset", 0))
    return DecodedSource.of(
        source, dtype, actual, tuple(marks), valid, scale, offset, may_round=may_round
    )


def unused_attributes(names: Iterable[str], decode: bool) -> tuple[str, ...]:
    applied = (*_SCALING, *_FILLS, "_Unsigned") if decode else ()
    return tuple(sorted({*names} - {"columns", *applied}))


def _valid(cells: Callable[[str], list[Any]]) -> tuple[Any, Any]:
    """As in netCDF4, a bound that the stored type cannot hold is ignored."""
    both, *each = map(cells, VALID_RANGE)
    if len(both) != 2 or any(x is None for x in both):
        both = [found[0] if len(found) == 1 else None for found in each]
    return both[0], both[1]


def _has_scaled_range(attributes: Attributes, stored: DType) -> bool:
    """Whether the valid range of scaled integers is in reals, and so not one of stored values."""
    bounds = (x for name in VALID_RANGE for x in _numbers(attributes.get(name, ())))
    return stored.kind != "f" and any(x.dtype.kind == "f" for x in bounds)


def _not_a_time(attributes: Attributes, actual: DType) -> Any:
    """NumPy's NaT, which xarray writes with no `_FillValue`."""
    is_time = " since " in text(attributes.get("units")) or "time" in text(attributes.get("dtype"))
    return INT64.type(np.iinfo(INT64).min) if is_time and actual == INT64 else None


def text(attribute: Any) -> str:
    values = np.ravel(np.array("" if attribute is None else attribute, object))
    return " ".join(x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in values)


def _numbers(attribute: Any) -> list[Any]:
    found = []
    for value in attribute if isinstance(attribute, list) else np.ravel(attribute):
        if isinstance(value, str | bytes):
            found += _parsed(text(value))
        elif np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf":
            found.append(np.asarray(value)[()])
    return found


def _parsed(word: str) -> list[Any]:
    """The number in a text. xarray writes a float's bytes in base64, since JSON has no NaN."""
    with suppress(ValueError):
        return [np.float64(word)]
    with suppress(ValueError, struct.error):
        return [np.float64(*struct.unpack("<d", base64.b64decode(word, validate=True)))]
    return []


def _factor(source: FileSource, name: str, attributes: Attributes) -> Any:
    if len(found := _numbers(attributes[name])) != 1 or not np.isfinite(found[0]):
        raise InvalidDataError(
            f"{source.path}: {name} is {attributes[name]!r}, not one finite number", _READ_STORED
        )
    return found[0]


def _as_stored(mark: Any, stored: DType, actual: DType) -> Any:
    """A fill value or bound of any type as a stored value, or None if no cell can equal it."""
    if math.isnan(mark):
        return None
    if stored.kind == "f":
        with np.errstate(over="ignore"):
            held = stored.type(mark)
        return held if np.isinf(held) == np.isinf(mark) else None
    for dtype in (actual, stored):
        if mark.is_integer() and np.iinfo(dtype).min <= int(mark) <= np.iinfo(dtype).max:
            return dtype.type(int(mark)).view(actual)
    return None


def coordinates_of(name: str, attributes: Attributes) -> set[str]:
    """The paths of the arrays that say where the cells of the array `name` lie."""
    words = " ".join(text(attributes.get(key)) for key in COORDINATE_ATTRIBUTES).replace(":", " ")
    folder = posixpath.dirname(name)
    return {posixpath.normpath(posixpath.join(folder, x)).strip("/") for x in words.split()}
