"""Creates a Zarr array, in chunks that no two workers share."""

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

from mgdense.expr.dtypes import HostArray
from mgdense.io.common.requests import Prepared, WriteRequest
from mgdense.io.common.source import row_strips
from mgdense.io.storage.staging import check_only_holds
from mgdense.layout import Order, Region, as_slice, by_rows

_OWN_FILES = re.compile(r"zarr\.json|\.zarray|\.zattrs|c?[0-9./]*")
_CHUNK_BYTES = 8 << 20


class _StagingStore(LocalStore):  # type: ignore[misc]
    """Unlike Zarr's own store, it never creates its root, which a failed write has removed."""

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
        array = zarr.open_array(_StagingStore(self.path), mode="r+")
        # A chunk of negative zeros equals the fill value, and must be written all the same.
        array = array.with_config({"write_empty_chunks": True})
        for region, values in pieces:
            array[tuple(map(as_slice, region))] = values


def prepare(request: WriteRequest) -> Prepared:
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
