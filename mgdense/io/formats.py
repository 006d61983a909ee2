"""The formats, by name and by suffix. A format's modules are imported when it is first used."""

from __future__ import annotations

import errno
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mgdense.errors import InvalidDataError, Remedy
from mgdense.io.storage.paths import PathLike, codec_of, is_archive, without_codec


class Format(NamedTuple):
    """A file format. Its `name` and `is_table` are public."""

    name: str
    reader: str
    """The module with `open_source` and `read_schema`."""
    writer: str = ""
    """The module with `prepare`."""
    options: tuple[str, ...] = ()
    is_table: bool = False
    """Whether it holds columns of several types, keys and nulls."""


_TEXT_OPTIONS = "delimiter decimal thousands header skip_rows encoding empty_rows totals"
TEXT = Format("text", "text.opening", "text.writer", (*_TEXT_OPTIONS.split(),), is_table=True)
PARQUET = Format("parquet", "parquet.opening", "parquet.writer", is_table=True)
NPY = Format("npy", "npy.npy", "npy.npy")
NPZ = Format("npz", "npy.npz", options=("dataset",))
ZARR = Format("zarr", "zarr.opening", "zarr.writer", ("dataset", "decode"))
HDF5 = Format("hdf5", "hdf5.opening", "hdf5.writer", ("dataset", "decode"))

_WRITTEN = {
    "npy": NPY,
    "zarr": ZARR,
    **dict.fromkeys(("parquet", "parq", "pq"), PARQUET),
    **dict.fromkeys(("csv", "tsv", "txt"), TEXT),
    **dict.fromkeys(("h5", "hdf5"), HDF5),
}
_SUFFIXES = {**_WRITTEN, "npz": NPZ, **dict.fromkeys(("nc", "nc4", "mat", "hdf", "he5"), HDF5)}
_NAMES = {**_SUFFIXES, "text": TEXT, "netcdf": HDF5, "matlab": HDF5}
_NAME_IT = Remedy("give {format}, one of csv, parquet, npy, npz, hdf5, netcdf, mat or zarr")


def load(module: str) -> ModuleType:
    return import_module(f"mgdense.io.{module}")


def given_options(path: Path, allowed: tuple[str, ...], options: dict[str, Any]) -> dict[str, Any]:
    given = {name: x for name, x in options.items() if x is not None and name != "format"}
    if odd := given.keys() - {*allowed}:
        raise InvalidDataError(f"{odd.pop()}= does not apply to {path}; leave it out")
    return given


def by_name(name: str) -> Format:
    if not isinstance(name, str) or (found := _NAMES.get(name.lower().lstrip("."))) is None:
        raise InvalidDataError(f"there is no format {name!r}", _NAME_IT)
    return found


def by_suffix(path: Path) -> Format | None:
    """Only text may be compressed."""
    found = _SUFFIXES.get(without_codec(path).suffix.lower()[1:])
    return found if found is TEXT or not codec_of(path) else None


def unknown_suffix(path: Path) -> InvalidDataError:
    fault = f"{path}: the suffix {path.suffix!r} is no known format"
    return InvalidDataError(fault, *["unpack it"] * is_archive(path), _NAME_IT)


def output_format(path: PathLike) -> Format:
    """The format that `write` would use for `path`, or its error if there is none.

    `name` is "npy", "zarr", "hdf5", "parquet" or "text". `is_table` says whether the format holds
    columns of several types, keys and nulls. Nothing is written.

    >>> found = mg.output_format("scores.csv")
    >>> found.name, found.is_table
    ('text', True)
    """
    path = Path(path).expanduser()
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
