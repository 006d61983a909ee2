"""Finds the dataset to read in an HDF5 file, passing those that netCDF and MATLAB add."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import h5py

from mgdense.errors import InvalidDataError, Remedy
from mgdense.io.common.conventions import COORDINATE_ATTRIBUTES, coordinates_of, text
from mgdense.io.common.source import only_dataset
from mgdense.io.hdf5.access import check_can_follow_links, flushed_members
from mgdense.layout import Shape


def attribute(found: Any, name: str) -> Any:
    value = found.attrs.get(name)
    return None if isinstance(value, h5py.Empty) else value


def choose_dataset(path: Path, file: Any, wanted: str | None) -> tuple[str, Any]:
    members = flushed_members(file)
    if any(isinstance(file.get(name, getlink=True), h5py.ExternalLink) for name in members):
        check_can_follow_links(path, file)
    members = {name: found for name, found in members.items() if found is not None}
    if wanted and isinstance(behind := file.get(wanted), h5py.Dataset):
        members.setdefault(wanted.strip("/"), behind)  # the listing does not enter a linked group
    if wanted is not None and _is_array(members.get(wanted.strip("/"))):
        names = [wanted.strip("/")]
    else:
        names = [name for name, found in members.items() if _is_array(found)]
    if wanted is None:
        auxiliary = _auxiliary({"": file, **members})
        names = [name for name in names if name not in auxiliary] or names
    _check_not_pandas(path, members, names, wanted)
    name = only_dataset(path, names, wanted)
    return name, members[name]


def netcdf_shape(found: Any) -> Shape:
    """An unlimited dimension is as long as the longest variable on it."""
    shape = list(found.shape)
    for axis, most in enumerate(found.maxshape):
        for scale in found.dims[axis].values() if most is None else ():
            if "_Netcdf4Dimid" in scale.attrs:
                users = scale.attrs["REFERENCE_LIST"]
                shape[axis] = max(len(scale), *(found.file[x].shape[along] for x, along in users))
    return tuple(shape)


def _is_array(found: Any) -> bool:
    if isinstance(found, h5py.Dataset):
        return not text(attribute(found, "NAME")).startswith("This is a netCDF dimension but not")
    return found is not None and "MATLAB_sparse" in found.attrs


def _auxiliary(members: dict[str, Any]) -> set[str]:
    """The members that only serve or describe others."""
    auxiliary: set[str] = set()
    for name, found in members.items():
        auxiliary |= coordinates_of(
            name, {key: attribute(found, key) for key in COORDINATE_ATTRIBUTES}
        )
        if (
            text(attribute(found, "CLASS")) == "DIMENSION_SCALE"
            or text(attribute(found, "MATLAB_class")) == "char"
            or name.startswith(("#refs#/", "#subsystem#/"))
            or "MATLAB_sparse" in members[name.rpartition("/")[0]].attrs
        ):
            auxiliary.add(name)
    return auxiliary


def _check_not_pandas(
    path: Path, members: dict[str, Any], names: list[str], wanted: str | None
) -> None:
    """Refuses an HDFStore, whose columns are sorted by type and whose true order is pickled."""
    keys = {name: _pandas_key(members, name) for name in ([wanted.strip("/")] if wanted else names)}
    for name, key in keys.items():
        if key is None or (wanted and name in names and not members[name].dtype.names):
            continue  # a block that is asked for by name is a plain array
        other = [Remedy("name another dataset with {dataset}")] if None in keys.values() else []
        raise InvalidDataError(
            f"{path}: {key!r} is a table in the private layout of pandas's HDFStore",
            f"use ctx.asarray(pandas.read_hdf(path, {key!r})), or save it with to_parquet",
            *other,
        )


def _pandas_key(members: dict[str, Any], name: str) -> str | None:
    while name and not (name in members and "pandas_type" in members[name].attrs):
        name = name.rpartition("/")[0]
    return name or None
