"""Zarr, through zarr-python."""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.storage import LocalStore

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import HostArray
from mgdense.io.draft import Prepared, Request, check_only_holds
from mgdense.io.source import (
    FileSource,
    Stamp,
    chunk_pieces,
    library_errors,
    only_dataset,
    row_strips,
    stored_names,
)
from mgdense.layout import Box, Order, Shape, as_slice, by_rows

_OWN_FILES = re.compile(r"zarr\.json|\.zarray|\.zattrs|c?[0-9./]*")
_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class ZarrSource(FileSource):
    dataset: str
    chunks: Shape

    kind = "a Zarr store"

    def pieces(self, box: Box, most: int) -> list[Box]:
        return chunk_pieces(box, self.chunks, most)

    def fill(self, box: Box, out: HostArray) -> None:
        array = zarr.open_array(self.stamp.path, path=self.dataset, mode="r")
        out[...] = array[tuple(map(as_slice, box))]


def open_source(stamp: Stamp, dataset: str | None = None) -> ZarrSource:
    with library_errors(stamp.path, ZarrSource.kind):
        found: Any = zarr.open(stamp.path, mode="r")
        name = ""
        if isinstance(found, zarr.Group):
            members = found.members(max_depth=None)
            arrays = sorted(key for key, member in members if isinstance(member, zarr.Array))
            found = found[name := only_dataset(stamp.path, arrays, dataset)]
        elif dataset is not None:
            raise InvalidDataError(f"{stamp.path} is one array; leave out dataset={dataset!r}")
        names = stored_names(found.attrs.get("columns"), found.shape)
        return ZarrSource(stamp, found.shape, np.dtype(found.dtype), "C", names, name, found.chunks)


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

    def pieces(self, box: Box, most: int) -> list[Box]:
        return row_strips(box, most, self.chunk_rows)

    def write(self, block: int, pieces: Iterable[tuple[Box, HostArray]]) -> None:
        array = zarr.open_array(_DraftStore(self.path), mode="r+")
        # A chunk of negative zeros equals the fill value, and must be written all the same.
        array = array.with_config({"write_empty_chunks": True})
        for box, values in pieces:
            array[tuple(map(as_slice, box))] = values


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
