"""Zarr, through zarr-python."""

from __future__ import annotations

import asyncio
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.storage import LocalStore

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import DType, HostArray
from mgdense.io.common.conventions import DECODED_BY, coordinates_of, decoded
from mgdense.io.common.source import (
    FileSource,
    chunk_pieces,
    library_errors,
    only_dataset,
    row_strips,
    stored_names,
)
from mgdense.io.storage.staging import Prepared, Request, check_only_holds
from mgdense.io.storage.versions import Stamp
from mgdense.io.zarr.versions import FolderStamps
from mgdense.layout import Order, Region, as_slice, by_rows

_OWN_FILES = re.compile(r"zarr\.json|\.zarray|\.zattrs|c?[0-9./]*")
_METADATA = ("zarr.json", ".zarray", ".zattrs")
_DIMENSIONS = "_ARRAY_DIMENSIONS"
_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class ZarrSource(FileSource):
    """Its stamp is of the array's own folder."""

    array: Any = field(compare=False)
    files: FolderStamps

    kind = "a Zarr store"

    def within(self, region: Region) -> ZarrSource:
        return replace(self, files=self.files.only(self._keys(region)))

    def check(self, region: Region) -> None:
        self.stamp.check()
        self.files.check(self._keys(region))

    @contextmanager
    def reading(self, region: Region) -> Iterator[None]:
        self.stamp.check()
        with self.files.unchanged(self._keys(region)), library_errors(self.stamp.path, self.kind):
            yield

    def _keys(self, region: Region) -> list[str]:
        places = itertools.product(*map(_cells, region, self.array.shards or self.array.chunks))
        return [*_METADATA, *map(self.array.metadata.encode_chunk_key, places)]

    def pieces(self, region: Region, most: int) -> list[Region]:
        return chunk_pieces(region, self.array.chunks, most)

    def fill(self, region: Region, out: HostArray) -> None:
        out[...] = self.array[tuple(map(as_slice, region))]


def _cells(span: range, size: int) -> Sequence[int]:
    """The numbers of the chunks of `size` that `span` meets."""
    if not span or abs(span.step) >= size:
        return [index // size for index in span]
    low, high = sorted((span[0], span[-1]))
    return range(low // size, high // size + 1)


def open_source(
    stamp: Stamp, dataset: str | None = None, decode: bool = True, dtype: DType | None = None
) -> FileSource:
    with library_errors(folder := stamp.path, ZarrSource.kind):
        _check_regular(folder / (dataset or "").strip("/"))
        # Consolidated metadata is a copy, which may be stale.
        found: Any = zarr.open(folder, mode="r", use_consolidated=False)
        if isinstance(found, zarr.Group):
            folder /= _chosen(folder, found, dataset)
        elif dataset is not None:
            raise InvalidDataError(f"{folder} is one array; leave out dataset={dataset!r}")
        files, found = FolderStamps(folder), zarr.open_array(folder, mode="r")
        source = ZarrSource(
            Stamp.of(folder),
            found.shape,
            np.dtype(found.dtype),
            "C",
            stored_names(found.attrs.get("columns"), found.shape),
            found,
            files,
        )
        attributes = {name: found.attrs[name] for name in DECODED_BY if name in found.attrs}
    # In version 2, xarray keeps _FillValue as the fill value, which elsewhere marks nothing.
    if found.metadata.zarr_format == 2 and _DIMENSIONS in found.attrs:
        attributes.setdefault("_FillValue", found.fill_value)
    return decoded(source, attributes, dtype) if decode else source


def _check_regular(folder: Path) -> None:
    """Of an array, or of each in a group. Only some versions of Zarr know other grids."""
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
    asides = coordinates_of("", group.attrs)
    for name, array in arrays.items():
        asides |= coordinates_of(name, array.attrs)
        axes = array.attrs.get(_DIMENSIONS) or getattr(array.metadata, "dimension_names", None)
        if list(axes or ()) == [array.basename]:
            asides.add(name)
    data = [name for name in arrays if name not in asides]
    return only_dataset(path, data if data and wanted is None else [*arrays], wanted)


class _DraftStore(LocalStore):  # type: ignore[misc]
    """Never makes its root, as Zarr's own does, which would bring an abandoned draft back."""

    async def _open(self, **unused: Any) -> None:
        await Store._open(self)

    async def set(self, key: str, value: Any) -> None:
        await asyncio.to_thread(self._write_chunk, Path(key), value.as_buffer_like())

    def _write_chunk(self, key: Path, data: bytes) -> None:
        for folder in reversed(key.parents[:-1]):
            (self.root / folder).mkdir(exist_ok=True)
        (self.root / key).touch()
        with (self.root / key).open("r+b") as file:  # a task that runs twice must not truncate it
            file.write(data)


@dataclass(frozen=True)
class ZarrSink:
    path: Path
    chunk_rows: int
    order: Order = "C"

    def pieces(self, region: Region, most: int) -> list[Region]:
        return row_strips(region, most, self.chunk_rows)

    def write(self, block: int, pieces: Iterable[tuple[Region, HostArray]]) -> None:
        array = zarr.open_array(_DraftStore(self.path), mode="r+")
        # A chunk of negative zeros equals the fill value, and must be written all the same.
        array = array.with_config({"write_empty_chunks": True})
        for region, values in pieces:
            array[tuple(map(as_slice, region))] = values


def prepare(request: Request) -> Prepared:
    target, layout = request.target, by_rows(request.layout)
    check_only_holds(target, lambda inside: _OWN_FILES.fullmatch(inside.as_posix()))
    shape, width = layout.shape, max(math.prod(layout.shape[1:]), 1)
    share = -(-math.prod(shape[:1]) // layout.n_blocks)
    height = max(1, min(share, _CHUNK_BYTES // (width * request.dtype.itemsize)))
    if layout.axis is not None:  # no two workers may share a chunk
        edges = [min(-(-edge // height) * height, shape[0]) for edge in layout.offsets]
        layout = replace(layout, parts=tuple(np.diff(edges).tolist()))
    zarr.create_array(
        request.path,
        shape=shape,
        dtype=request.dtype,
        chunks=(height, width)[: len(shape)],
        attributes={"columns": list(request.columns)} if request.columns else None,
    )
    return Prepared(ZarrSink(request.path, height), layout)
