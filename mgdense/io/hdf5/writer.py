"""Creates a plain HDF5 dataset, whose bytes the workers then write in place."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from mgdense.errors import InvalidDataError
from mgdense.io.common.raw import RawSink
from mgdense.io.common.requests import Prepared, WriteRequest
from mgdense.io.hdf5.access import call_with_file, flushed_members
from mgdense.layout import by_rows


def prepare(request: WriteRequest) -> Prepared:
    shape, dataset, target = request.layout.shape, request.dataset, request.target
    with request.path.open("xb") as trial:  # HDF5 crashes on a file that cannot be written
        trial.seek(math.prod(shape) * request.dtype.itemsize)
        trial.write(bytes(1 << 16))
    # The 1.8 format lifts the limit of 64 KB on the column names.
    with h5py.File(request.path, "w", libver=("v108", "latest"), locking=False) as file:
        name = dataset or "data"
        if target.exists() and h5py.is_hdf5(target):
            name = call_with_file(target, partial(_copy_other_members, target, dataset, file))
        created = file.create_dataset(name, shape, request.dtype, fill_time="never")
        if request.columns:
            created.attrs["columns"] = request.columns
        if math.prod(shape):
            created[(-1,) * len(shape)] = 0  # gives the dataset its place in the file
        offset = created.id.get_offset() or 0
    return Prepared(RawSink(request.path, shape, "C", offset), by_rows(request.layout))


def _copy_other_members(target: Path, dataset: str | None, new: Any, old: Any) -> str:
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
        dtype = old.attrs.get_id(name).dtype
        # A reference is an address in the old file, and pandas's mark describes the old dataset.
        if not h5py.check_ref_dtype(dtype) and name != "pandas_type":
            new.attrs.create(name, old.attrs[name], dtype=dtype.base)
