"""Which format a path has: by `format=`, or else by its suffix."""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import NamedTuple

from mgdense.errors import InvalidDataError


class Format(NamedTuple):
    module: str
    options: tuple[str, ...] = ()
    folder: bool = False


TEXT = Format(
    "text", ("delimiter", "decimal", "thousands", "header", "skip_rows", "encoding", "empty_rows")
)
PARQUET = Format("parquet", folder=True)
ZARR = Format("zarr", ("dataset", "decode"), folder=True)
HDF5 = Format("hdf5", ("dataset", "decode"))
_WRITTEN = {
    "npy": Format("npy"),
    "zarr": ZARR,
    **dict.fromkeys(("parquet", "parq", "pq"), PARQUET),
    **dict.fromkeys(("csv", "tsv", "txt"), TEXT),
    **dict.fromkeys(("h5", "hdf5"), HDF5),
}
_SUFFIXES = {
    **_WRITTEN,
    "npz": Format("npz", ("dataset",)),
    **dict.fromkeys(("nc", "nc4", "mat", "hdf", "he5"), HDF5),
}
_NAMES = {**_SUFFIXES, "text": TEXT, "netcdf": HDF5, "matlab": HDF5}
_PACKED = (".gz", ".bz2", ".zst", ".lz4", ".br")


def absolute(path: str | os.PathLike[str]) -> Path:
    """Workers have working directories of their own."""
    return Path(path).expanduser().absolute()


def by_suffix(path: Path) -> Format | None:
    if path.suffix.lower() in _PACKED:
        return TEXT if by_suffix(path.with_suffix("")) is TEXT else None
    return _SUFFIXES.get(path.suffix.lower()[1:])


def format_of(path: Path, name: str | None) -> Format:
    if name is not None:
        found = _NAMES[name]
    elif (found := by_suffix(path)) is None:
        if any(by_suffix(folder) is ZARR for folder in path.parents):
            return ZARR
        if path.is_dir() and any(path.rglob("*.parquet")):
            return PARQUET
        raise InvalidDataError(
            f"{path}: the suffix {path.suffix!r} is no known format; name one with format= "
            "(--format)"
        )
    if path.is_dir() and not found.folder:
        raise IsADirectoryError(errno.EISDIR, "Is a directory; name a file", str(path))
    return found


def writable_format(path: Path) -> Format:
    if (found := _WRITTEN.get(path.suffix.lower()[1:])) is None:
        if path.is_dir() and any(path.rglob("*.parquet")):
            return PARQUET
        raise InvalidDataError(
            f"{path}: the suffix {path.suffix!r} is no known format to write; "
            f"use one of {' '.join(f'.{name}' for name in _WRITTEN)}"
        )
    if path.is_dir() and not found.folder:
        raise IsADirectoryError(errno.EISDIR, "Is a directory; name a file", str(path))
    return found
