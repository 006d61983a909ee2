"""HDF5, which netCDF-4 and MATLAB 7.3 are too. A plain dataset is read and written in place."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import BOOL, DType
from mgdense.io.common.columns import Selection
from mgdense.io.common.conventions import DECODED_BY, DEFAULT_FILL, VALID_RANGE, decoded, text
from mgdense.io.common.converting import ConvertedSource
from mgdense.io.common.raw import RawSink, RawSource
from mgdense.io.common.source import FileSource, library_errors, stored_names
from mgdense.io.hdf5 import matlab
from mgdense.io.hdf5.access import flushed_members, is_being_written, using
from mgdense.io.hdf5.links import Links, links_of
from mgdense.io.hdf5.members import attribute, chosen, netcdf_shape
from mgdense.io.hdf5.reader import Hdf5Source, PaddedSource, open_table
from mgdense.io.storage.staging import Prepared, Request
from mgdense.io.storage.versions import Stamp
from mgdense.layout import Order, by_rows

_EVERYTHING = Selection(None, None)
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


def open_source(
    stamp: Stamp,
    dataset: str | None = None,
    decode: bool = True,
    selection: Selection = _EVERYTHING,
    dtype: DType | None = None,
) -> FileSource:
    """`selection` applies only to a table of fields, whose source says so with `selected`."""
    with (path := stamp.path).open("rb") as stream:
        start = stream.read(128)
    for magic, remedy in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise InvalidDataError(f"{path} {remedy}")
    from_matlab = start.startswith(b"MATLAB")
    if (from_matlab or path.suffix.lower() == ".mat") and not h5py.is_hdf5(path):
        return matlab.open_source(stamp, dataset)

    def source_in(file: Any) -> FileSource:
        name, found = chosen(path, file, dataset)
        linked = links_of(path, name, file, found)
        flushed = Stamp.of(path)
        if decode and (from_matlab or "MATLAB_class" in found.attrs):
            return _matlab_array(flushed, name, found, linked)
        if isinstance(found, h5py.Group) or found.shape is None:
            raise InvalidDataError(f"{path}: {name!r} holds no dense array; name another dataset")
        source = (
            open_table(flushed, name, found, linked, selection, dtype)
            if found.dtype.names
            else _array(flushed, name, found, linked, "C")
        )
        return decoded(source, _conventions(path, found), dtype) if decode else source

    with library_errors(path, Hdf5Source.kind), _writer_blamed(path):
        return using(path, source_in)


@contextmanager
def _writer_blamed(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, RuntimeError) as error:
        if is_being_written(path):
            raise InvalidDataError(
                f"{path} is open for writing in another program, which has not flushed it; flush "
                "or close it there"
            ) from error
        raise


def _conventions(path: Path, found: Any) -> dict[str, Any]:
    names = (*DECODED_BY, *VALID_RANGE)
    known = {name: value for name in names if (value := attribute(found, name)) is not None}
    if "_FillValue" not in known and (fill := _default_fill(path, found)) is not None:
        known[DEFAULT_FILL] = fill
    return known


def _default_fill(path: Path, found: Any) -> float | None:
    if (fill := _NETCDF_FILLS.get(found.dtype.str[1:])) is None:
        return None
    is_netcdf = "_NCProperties" in found.file.attrs or path.suffix.lower() in (".nc", ".nc4")
    is_filled = found.fillvalue.item() == fill  # the only sign that an old version leaves
    has_sign = is_filled and (found.dtype.kind == "f" or "DIMENSION_LIST" in found.attrs)
    return fill if is_netcdf or has_sign else None


def _array(stamp: Stamp, name: str, found: Any, linked: Links, order: Order) -> FileSource:
    shape = found.shape[::-1] if order == "F" else netcdf_shape(found)
    facts = (stamp, shape, found.dtype, order, stored_names(found.attrs.get("columns"), shape))
    if order == "C" and shape != found.shape:
        return PaddedSource(*facts, name, found.chunks, linked, found.fillvalue)
    # Behind a user block, a dataset that was never written has an offset all the same.
    offset = found.id.get_offset() if found.id.get_storage_size() and not found.external else None
    if (
        offset is not None
        and not linked.stamps
        and found.id.get_type() == h5py.h5t.py_create(found.dtype)
    ):
        return RawSource(*facts, offset)
    return Hdf5Source(*facts, name, found.chunks, linked)


def _matlab_array(stamp: Stamp, name: str, found: Any, linked: Links) -> FileSource:
    matlab_class = text(attribute(found, "MATLAB_class")) or "double"
    if isinstance(found, h5py.Group):
        matlab_class = "sparse"
    elif found.dtype.names or found.dtype.kind == "c":
        matlab_class = "complex"
    dtype = matlab.element_type(stamp.path, name, matlab_class)
    if np.any(attribute(found, "MATLAB_empty")):  # the dataset holds the shape
        shape = tuple(found[()].ravel().tolist())
        return Hdf5Source(stamp, shape, dtype, "F", None, name, None, linked)
    source = _array(stamp, name, found, linked, "F")
    return ConvertedSource.of(source, BOOL, may_round=True) if dtype == BOOL else source


def prepare(request: Request, dataset: str | None = None) -> Prepared:
    shape = request.layout.shape
    with request.path.open("xb") as trial:  # HDF5 crashes on a file that cannot be written
        trial.seek(math.prod(shape) * request.dtype.itemsize)
        trial.write(bytes(1 << 16))
    # The 1.8 format lifts the limit of 64 KB on the column names.
    with h5py.File(request.path, "w", libver=("v108", "latest"), locking=False) as file:
        name = dataset or "data"
        if request.target.exists() and h5py.is_hdf5(request.target):
            name = using(request.target, partial(_carry_over, request.target, dataset, file))
        created = file.create_dataset(name, shape, request.dtype, fill_time="never")
        if request.columns:
            created.attrs["columns"] = request.columns
        if math.prod(shape):
            created[(-1,) * len(shape)] = 0  # gives the dataset its place in the file
        offset = created.id.get_offset() or 0
    return Prepared(RawSink(request.path, shape, "C", offset), by_rows(request.layout))


def _carry_over(target: Path, dataset: str | None, new: Any, old: Any) -> str:
    """Copies all but the dataset that is to be replaced, and gives its name."""
    members, name = flushed_members(old), dataset or "data"
    found = [key for key, member in members.items() if isinstance(member, h5py.Dataset)]
    if len(found) > 1 or (dataset and found not in ([], [name.strip("/")])):
        raise InvalidDataError(
            f"{target} holds the datasets {found}, and writing {name!r} replaces the whole file; "
            "name another file, or remove this one"
        )
    name = found[0] if found else name
    for key, member in {"/": old, **members}.items():
        if key == name.strip("/"):
            continue
        if key != "/" and not isinstance(link := old.get(key, getlink=True), h5py.HardLink):
            new[key] = link
        elif isinstance(member, h5py.Datatype):
            old.copy(member, new, key)
        else:
            _copy_attributes(member, new.require_group(key))
    return name


def _copy_attributes(old: Any, new: Any) -> None:
    for name in old.attrs:
        # A reference is an address in the old file, and pandas's mark describes the old dataset.
        if (
            not h5py.check_ref_dtype(dtype := old.attrs.get_id(name).dtype)
            and name != "pandas_type"
        ):
            new.attrs.create(name, old.attrs[name], dtype=dtype.base)
