"""Opens a Zarr array, alone or in a group, and reads it by chunks."""

from __future__ import annotations

import itertools
import json
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import HostArray
from mgdense.expr.files import SourceChanged
from mgdense.io.common.columns import Schema
from mgdense.io.common.conventions import DECODED_BY, coordinates_of, decoded, unused_attributes
from mgdense.io.common.requests import ReadRequest
from mgdense.io.common.source import (
    FileSource,
    array_schema,
    chunk_pieces,
    library_errors,
    only_dataset,
    stored_names,
)
from mgdense.io.storage.versions import FileVersion
from mgdense.layout import Region, as_slice

_METADATA = ("zarr.json", ".zarray", ".zattrs")
_DIMENSIONS = "_ARRAY_DIMENSIONS"


class FolderVersions:
    """An array's files when it was opened, in flat arrays that are quicker to send than objects."""

    def __init__(self, folder: Path) -> None:
        files = {
            os.fsencode((path := Path(inside, name)).relative_to(folder)): path
            for inside, _, names in os.walk(folder, followlinks=True)
            for name in names
        }
        keys = sorted(files)
        self._folder, self._keys = folder, np.array(keys, bytes)
        self._versions = np.array(
            [pickle.dumps(FileVersion.of(files[x], len(keys))) for x in keys], bytes
        )

    def only(self, keys: Sequence[str]) -> FolderVersions:
        positions = sorted(n for n in map(self._position, keys) if n is not None)
        part = copy(self)
        part._keys, part._versions = self._keys[positions], self._versions[positions]
        return part

    def of(self, keys: Sequence[str]) -> list[FileVersion]:
        """The versions of the keys that have a file. A chunk that had none must not gain one."""
        positions = [*map(self._position, keys)]
        for key, position in zip(keys, positions, strict=True):
            if (existed := position is not None) != (self._folder / key).exists():
                raise SourceChanged(
                    f"{self._folder} has changed since ctx.read() opened it: {key} was "
                    f"{'deleted' if existed else 'added'}"
                )
        return [pickle.loads(self._versions[n]) for n in positions if n is not None]

    def _position(self, key: str) -> int | None:
        position = int(self._keys.searchsorted(name := os.fsencode(key)))
        return position if position < len(self._keys) and self._keys[position] == name else None


@dataclass(frozen=True)
class ZarrSource(FileSource):
    """Its path is the array's own folder, also within a group."""

    array: Any = field(compare=False)
    files: FolderVersions

    kind = "a Zarr store"

    def within(self, region: Region) -> ZarrSource:
        return replace(self, files=self.files.only(self._keys(region)))

    def versions(self, region: Region) -> Sequence[FileVersion]:
        self.version.check()
        return self.files.of(self._keys(region))

    @contextmanager
    def reading(self, region: Region) -> Iterator[None]:
        try:
            with super().reading(region):
                yield
        finally:
            self.versions(region)  # fails if a chunk was added or deleted meanwhile

    def _keys(self, region: Region) -> list[str]:
        cells = itertools.product(*map(_chunks_at, region, self.array.shards or self.array.chunks))
        return [*_METADATA, *map(self.array.metadata.encode_chunk_key, cells)]

    def pieces(self, region: Region, most: int) -> list[Region]:
        return chunk_pieces(region, self.array.chunks, most)

    def fill(self, region: Region, out: HostArray) -> None:
        out[...] = self.array[tuple(map(as_slice, region))]


def _chunks_at(span: range, size: int) -> Sequence[int]:
    """The numbers of the chunks of `size` that `span` meets."""
    if not span or abs(span.step) >= size:
        return [index // size for index in span]
    low, high = sorted((span[0], span[-1]))
    return range(low // size, high // size + 1)


def open_source(version: FileVersion, request: ReadRequest) -> FileSource:
    with library_errors(version.path, ZarrSource.kind):
        folder = _array_folder(version.path, request.options.get("dataset"))
        files, found = FolderVersions(folder), zarr.open_array(folder, mode="r")
        names, dtype = stored_names(found.attrs.get("columns"), found.shape), np.dtype(found.dtype)
        source = ZarrSource(FileVersion.of(folder), found.shape, dtype, "C", names, found, files)
        attributes = {name: found.attrs[name] for name in DECODED_BY if name in found.attrs}
    # In version 2, xarray keeps _FillValue as the fill value, which elsewhere marks nothing.
    if found.metadata.zarr_format == 2 and _DIMENSIONS in found.attrs:
        attributes.setdefault("_FillValue", found.fill_value)
    decode = request.options.get("decode", True)
    return decoded(source, attributes, request.dtype) if decode else source


def read_schema(version: FileVersion, request: ReadRequest) -> Schema:
    """Unlike `open_source`, it does not sample every chunk."""
    with library_errors(path := version.path, ZarrSource.kind):
        found = zarr.open_array(_array_folder(path, request.options.get("dataset")), mode="r")
        names = stored_names(found.attrs.get("columns"), found.shape)
    unused = unused_attributes(found.attrs, request.options.get("decode", True))
    return replace(array_schema(path, found.shape, found.dtype, names), attributes=unused)


def _array_folder(path: Path, dataset: str | None) -> Path:
    _check_regular(path / (dataset or "").strip("/"))
    # Consolidated metadata is a copy, which may be stale.
    if isinstance(found := zarr.open(path, mode="r", use_consolidated=False), zarr.Group):
        return path / _chosen(path, found, dataset)
    if dataset is not None:
        raise InvalidDataError(f"{path} is one array; leave out dataset={dataset!r}")
    return path


def _check_regular(folder: Path) -> None:
    """Refuses uneven chunks in any array below `folder`, which only some Zarr versions read."""
    if not (file := folder / "zarr.json").is_file():
        return
    metadata = json.loads(file.read_bytes())
    if metadata.get("node_type") == "group":
        for member in folder.iterdir():
            _check_regular(member)
    elif (grid := metadata["chunk_grid"]["name"]) != "regular":
        raise InvalidDataError(
            f"{folder} has {grid} chunks, and only chunks of one shape are read; copy it into an "
            "array with such chunks, or pass its values to ctx.asarray"
        )


def _chosen(path: Path, group: Any, wanted: str | None) -> str:
    if wanted is not None and isinstance(group.get(wanted.strip("/")), zarr.Array):
        return wanted.strip("/")
    members = sorted(group.members(max_depth=None), key=lambda pair: pair[0])
    arrays = {name: member for name, member in members if isinstance(member, zarr.Array)}
    auxiliary = coordinates_of("", group.attrs)
    for name, array in arrays.items():
        auxiliary |= coordinates_of(name, array.attrs)
        axes = array.attrs.get(_DIMENSIONS) or getattr(array.metadata, "dimension_names", None)
        if list(axes or ()) == [array.basename]:
            auxiliary.add(name)
    data = [name for name in arrays if name not in auxiliary]
    return only_dataset(path, data if data and wanted is None else [*arrays], wanted)
