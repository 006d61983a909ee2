"""The formats, by name and by suffix."""

from __future__ import annotations

import errno
from pathlib import Path
from typing import NamedTuple

from mgdense.errors import InvalidDataError


class Format(NamedTuple):
    module: str
    options: tuple[str, ...] = ()


TEXT = Format(
    "text",
    (
        "delimiter",
        "decimal",
        "thousands",
        "header",
        "skip_rows",
        "encoding",
        "empty_rows",
        "totals",
    ),
)
NPY = Format("npy.npy")
NPZ = Format("npy.npz", ("dataset",))
PARQUET = Format("parquet")
ZARR = Format("zarr.opening", ("dataset", "decode"))
HDF5 = Format("hdf5.opening", ("dataset", "decode"))
_WRITTEN = {
    "npy": NPY,
    "zarr": ZARR,
    **dict.fromkeys(("parquet", "parq", "pq"), PARQUET),
    **dict.fromkeys(("csv", "tsv", "txt"), TEXT),
    **dict.fromkeys(("h5", "hdf5"), HDF5),
}
_SUFFIXES = {
    **_WRITTEN,
    "npz": NPZ,
    **dict.fromkeys(("nc", "nc4", "mat", "hdf", "he5"), HDF5),
}
_NAMES = {**_SUFFIXES, "text": TEXT, "netcdf": HDF5, "matlab": HDF5}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".br": "brotli"}
_HOW_TO_NAME = "format= (--format), one of csv, parquet, npy, npz, hdf5, netcdf, mat or zarr"


def by_name(name: str) -> Format:
    if not isinstance(name, str) or (found := _NAMES.get(name.lower().lstrip("."))) is None:
        raise InvalidDataError(f"there is no format {name!r}; give {_HOW_TO_NAME}")
    return found


def codec_of(path: Path) -> str | None:
    return _CODECS.get(path.suffix.lower())


def unpacked(path: Path) -> Path:
    """The path without any suffix of compression."""
    return path.with_suffix("") if codec_of(path) else path


def by_suffix(path: Path) -> Format | None:
    found = _SUFFIXES.get(unpacked(path).suffix.lower()[1:])
    return found if found is TEXT or unpacked(path) == path else None


def is_archive(path: Path) -> bool:
    return unpacked(path) != path or path.suffix.lower() in (".zip", ".xz", ".tar", ".tgz")


def unknown_suffix(path: Path) -> InvalidDataError:
    return InvalidDataError(
        f"{path}: the suffix {path.suffix!r} is no known format; "
        f"{'unpack it, or ' * is_archive(path)}give {_HOW_TO_NAME}"
    )


def to_write(path: Path) -> Format:
    if (found := _WRITTEN.get(path.suffix.lower()[1:])) is None:
        if path.is_dir() and any(path.rglob("*.parquet")):
            return PARQUET
        raise InvalidDataError(
            f"{path}: the suffix {path.suffix!r} is no known format to write; "
            f"use one of {' '.join(f'.{name}' for name in _WRITTEN)}"
        )
    if path.is_dir() and found not in (PARQUET, ZARR):
        raise IsADirectoryError(errno.EISDIR, "Is a directory; name a file", str(path))
    return found
