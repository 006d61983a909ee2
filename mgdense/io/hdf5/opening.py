"""Opens an HDF5 dataset. One that is stored plainly is read without the library."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import BOOL
from mgdense.io.common import conventions as cf
from mgdense.io.common.columns import Schema, Selection
from mgdense.io.common.raw import RawSource
from mgdense.io.common.requests import ReadRequest
from mgdense.io.common.source import ConvertedSource, FileSource, library_errors, stored_names
from mgdense.io.hdf5 import matlab
from mgdense.io.hdf5.access import call_with_file, reporting_writer
from mgdense.io.hdf5.links import Links, links_of
from mgdense.io.hdf5.members import attribute, choose_dataset, netcdf_shape
from mgdense.io.hdf5.reader import Hdf5Source, open_table, table_schema
from mgdense.io.storage.versions import FileVersion
from mgdense.layout import Order

_NETCDF_FILLS = {
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
    **{"i2": -32767, "i4": -2147483647, "i8": -9223372036854775806},
    **{"u2": 65535, "u4": 4294967295, "u8": 18446744073709551614},
}
"""What netCDF writes for a missing cell of a variable with no `_FillValue`. Bytes have none."""
_OTHER_FORMATS = {
    b"CDF": "is netCDF-3, and only netCDF-4 is read; convert it with `nccopy -k nc4 OLD NEW`",
    b"\x0e\x03\x13\x01": "is HDF4, and only HDF5 is read; convert it with `h4toh5 OLD NEW`",
}


def open_source(version: FileVersion, request: ReadRequest) -> FileSource:
    dataset, decode = request.options.get("dataset"), request.options.get("decode", True)
    with (path := version.path).open("rb") as stream:
        start = stream.read(128)
    for magic, remedy in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise InvalidDataError(f"{path} {remedy}")
    from_matlab = start.startswith(b"MATLAB")
    if (from_matlab or path.suffix.lower() == ".mat") and not h5py.is_hdf5(path):
        return matlab.open_source(version, dataset)

    def source_in(file: Any) -> FileSource:
        name, found = choose_dataset(path, file, dataset)
        linked = links_of(path, name, file, found)
        flushed = FileVersion.of(path)
        if decode and (from_matlab or "MATLAB_class" in found.attrs):
            return _matlab_array(flushed, name, found, linked)
        if isinstance(found, h5py.Group) or found.shape is None:
            raise InvalidDataError(f"{path}: {name!r} holds no dense array; name another dataset")
        if found.dtype.names:
            source: FileSource = open_table(flushed, name, found, linked, request)
        else:
            source = replace(_array(flushed, name, found, linked, "C"), tuning=request.tuning)
        return cf.decoded(source, _conventions(path, found), request.dtype) if decode else source

    with library_errors(path, Hdf5Source.kind), reporting_writer(path):
        return call_with_file(path, source_in)


def read_schema(version: FileVersion, request: ReadRequest) -> Schema:
    source = open_source(version, replace(request, selection=Selection([])))
    if isinstance(source, matlab.MatlabSource):
        return source.schema()

    def schema_in(file: Any) -> Schema:
        _, found = choose_dataset(source.path, file, request.options.get("dataset"))
        stored = getattr(source, "stored", source)  # before any decoding
        schema = table_schema(source.path, found) if source.selected else stored.schema()
        unused = cf.unused_attributes(found.attrs, request.options.get("decode", True))
        return replace(schema, attributes=unused)

    return call_with_file(source.path, schema_in)


def _conventions(path: Path, found: Any) -> dict[str, Any]:
    names = (*cf.DECODED_BY, *cf.VALID_RANGE)
    known = {name: value for name in names if (value := attribute(found, name)) is not None}
    if "_FillValue" not in known and (fill := _NETCDF_FILLS.get(found.dtype.str[1:])):
        is_netcdf = "_NCProperties" in found.file.attrs or path.suffix.lower() in (".nc", ".nc4")
        is_filled = found.fillvalue.item() == fill  # the only sign that an old version leaves
        has_sign = is_filled and (found.dtype.kind == "f" or "DIMENSION_LIST" in found.attrs)
        if is_netcdf or has_sign:
            known[cf.DEFAULT_FILL] = fill
    return known


def _array(version: FileVersion, name: str, found: Any, linked: Links, order: Order) -> FileSource:
    shape = found.shape[::-1] if order == "F" else netcdf_shape(found)
    facts = (version, shape, found.dtype, order, stored_names(found.attrs.get("columns"), shape))
    if order == "C" and shape != found.shape:
        return Hdf5Source(*facts, name, found.chunks, linked, padding=found.fillvalue)
    # Behind a user block, a dataset that was never written has an offset all the same.
    offset = found.id.get_offset() if found.id.get_storage_size() and not found.external else None
    is_plain = not linked.versions and found.id.get_type() == h5py.h5t.py_create(found.dtype)
    if is_plain and offset is not None:
        return RawSource(*facts, offset)
    return Hdf5Source(*facts, name, found.chunks, linked)


def _matlab_array(version: FileVersion, name: str, found: Any, linked: Links) -> FileSource:
    matlab_class = cf.text(attribute(found, "MATLAB_class")) or "double"
    if isinstance(found, h5py.Group):
        matlab_class = "sparse"
    elif found.dtype.names or found.dtype.kind == "c":
        matlab_class = "complex"
    dtype = matlab.element_type(version.path, name, matlab_class)
    if np.any(attribute(found, "MATLAB_empty")):  # the dataset holds the shape
        shape = tuple(found[()].ravel().tolist())
        return Hdf5Source(version, shape, dtype, "F", None, name, None, linked)
    source = _array(version, name, found, linked, "F")
    return ConvertedSource.of(source, BOOL, may_round=True) if dtype == BOOL else source
