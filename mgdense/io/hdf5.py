"""HDF5, through h5py. A dataset that is stored plainly is read and written in place."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import HostArray
from mgdense.io.draft import Prepared, Request
from mgdense.io.raw import RawSink, RawSource
from mgdense.io.source import (
    FileSource,
    Stamp,
    chunk_pieces,
    library_errors,
    only_dataset,
    stored_names,
)
from mgdense.layout import Box, Order, Shape, as_slice, by_rows


@dataclass(frozen=True)
class Hdf5Source(FileSource):
    dataset: str
    chunks: Shape | None

    kind = "an HDF5 file"

    def pieces(self, box: Box, most: int) -> list[Box]:
        return chunk_pieces(box, self.chunks, most) if self.chunks else super().pieces(box, most)

    def fill(self, box: Box, out: HostArray) -> None:
        with _opened(self.stamp.path) as file:
            out[...] = file[self.dataset][tuple(map(as_slice, box))]


def _opened(path: Path) -> Any:
    return h5py.File(path, "r", locking=False)  # many cluster file systems have no locks


def _datasets(file: Any) -> list[str]:
    names: list[str] = []
    file.visit_links(names.append)
    return [name for name in names if isinstance(file.get(name), h5py.Dataset)]


def open_source(stamp: Stamp, dataset: str | None = None) -> FileSource:
    with library_errors(stamp.path, Hdf5Source.kind), _opened(stamp.path) as file:
        name = only_dataset(stamp.path, _datasets(file), dataset)
        found = file[name]
        facts: tuple[Stamp, Shape, Any, Order, Any] = (
            stamp,
            found.shape,
            found.dtype,
            "C",
            stored_names(found.attrs.get("columns"), found.shape),
        )
        for source in found.virtual_sources() if found.is_virtual else ():
            if source.file_name != "." and not (stamp.path.parent / source.file_name).exists():
                raise InvalidDataError(
                    f"{stamp.path}: {name!r} needs the missing file {source.file_name}"
                )
        offset = found.id.get_offset()
        plain = found.id.get_type() == h5py.h5t.py_create(found.dtype) and found.file == file
        if offset is not None and plain and not file.userblock_size:
            return RawSource(*facts, offset)
        return Hdf5Source(*facts, name, found.chunks)


def prepare(request: Request, dataset: str | None = None) -> Prepared:
    name, shape = dataset or "data", request.layout.shape
    if request.target.exists() and h5py.is_hdf5(request.target):
        with _opened(request.target) as file:
            if len(found := _datasets(file)) > 1 or (
                dataset and found not in ([], [name.strip("/")])
            ):
                raise InvalidDataError(
                    f"{request.target} holds the datasets {found}, and writing {name!r} replaces "
                    "the whole file; name another file, or remove this one"
                )
            name = found[0] if found else name
    with request.path.open("xb") as trial:  # HDF5 crashes on a file that cannot be written
        trial.seek(math.prod(shape) * request.dtype.itemsize)
        trial.write(bytes(1 << 16))
    # The 1.8 format lifts the limit of 64 KB on the column names.
    with h5py.File(request.path, "w", libver=("v108", "latest"), locking=False) as file:
        created = file.create_dataset(name, shape, request.dtype, fill_time="never")
        if request.columns:
            created.attrs["columns"] = request.columns
        if math.prod(shape):
            created[(-1,) * len(shape)] = 0  # gives the dataset its place in the file
        offset = created.id.get_offset() or 0
    return Prepared(RawSink(request.path, shape, "C", offset), by_rows(request.layout))
