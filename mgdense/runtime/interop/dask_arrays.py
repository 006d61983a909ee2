"""Blocks to and from `dask.array`, with no trip through the client."""

from __future__ import annotations

import math
import uuid
from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np

from mgdense.expr.dtypes import DType
from mgdense.layout import Layout, Region, as_slice
from mgdense.runtime.dask_internals import clients, graphs


def as_dask_array(client: Any, blocks: list[Any], layout: Layout, dtype: DType, meta: Any) -> Any:
    name, axes = f"from-mgdense-{uuid.uuid4().hex}", range(len(layout.shape))
    if client is not None:  # futures of its own, which closing the context does not release
        blocks = [clients.new_future(block.key, client) for block in blocks]
    chunks = tuple(layout.parts if axis == layout.axis else (layout.shape[axis],) for axis in axes)
    graph = {
        (name, *(index * (axis == layout.axis) for axis in axes)): block
        for index, block in enumerate(blocks)
    }
    return da.Array(
        graph, name, chunks, meta=np.empty((0,) * len(axes), dtype) if meta is None else meta
    )


def sized(array: Any, client: Any) -> Any:
    """A Dask array or DataFrame as an array whose chunks have known sizes."""
    array = array.to_dask_array() if hasattr(array, "to_dask_array") else array
    if not isinstance(array, da.Array):
        raise TypeError(f"a {type(array).__name__} is no array; make a dask.array of it first")
    if any(math.isnan(size) for size in array.shape):
        with dask.config.set({"scheduler": client} if client else {}):
            # Its tasks may be random, so the chunks that are measured must be those that are used.
            return array.persist().compute_chunk_sizes()
    return array


def parts_of(array: Any, regions: Sequence[Region], client: Any) -> list[Any]:
    """Each region as a future of the client, or with no client as a NumPy or CuPy array."""
    parts = [array[tuple(map(as_slice, region))] for region in regions]
    with graphs.in_our_span():
        return list(da.compute(*parts) if client is None else client.compute(parts))
