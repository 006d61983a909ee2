"""Launches the two stages of a reduction.

The grid depends on the block's shape and the GPU model alone, which is what fixes the bits.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from mgdense.backends.base import Block
from mgdense.backends.cuda.binding import Bound, Space, ceil_div, on_device
from mgdense.backends.cuda.codegen import Kernel
from mgdense.backends.cuda.resources import THREADS, Gpu, words
from mgdense.backends.space import reduces_outer
from mgdense.expr import work
from mgdense.expr.dtypes import INT64
from mgdense.expr.reducers import Reducer

# Fills whole waves whether 1, 2, 3, 4, 6 or 8 thread blocks fit on a multiprocessor.
_BLOCKS_PER_MULTIPROCESSOR = 24
# A partial state stands for at least this many elements, which keeps scratch under 1%.
_ELEMENTS_PER_PARTIAL = 4096


def reduce_block(gpu: Gpu, job: work.ReduceBlock, inputs: Sequence[Block]) -> Any:
    space = Space(job.values.shape, job.order, packs=job.axis is None)
    bound = Bound(job.values, on_device(gpu, inputs), space)
    wanted = gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    definitions: tuple[str, ...] = ()
    extra = b""
    if job.axis is None:
        template, kept = "reduce_all", 1
        parts = max(1, min(wanted, space.size // _ELEMENTS_PER_PARTIAL))
        grid: tuple[int, ...] = (parts,)
    elif reduces_outer(job.axis, job.order):
        template, kept = "reduce_outer", space.inner
        most_parts = max(1, space.outer // _ELEMENTS_PER_PARTIAL)
        crowded = ceil_div(kept, THREADS) * most_parts >= 4 * gpu.multiprocessors
        tiles = max(1, ceil_div(kept, THREADS if crowded or space.outer < 64 else 32))
        width = max(1, ceil_div(kept, tiles))
        parts = min(most_parts, max(1, wanted // tiles))
        grid = (min(tiles, 4 * wanted), parts)
        extra = words(width, min(THREADS // width, max(1, space.outer)))
    else:
        template, kept = "reduce_inner", space.outer
        lanes = _lanes(space.inner)
        tiles = max(1, ceil_div(kept, THREADS // lanes))
        parts = max(1, min(space.inner // _ELEMENTS_PER_PARTIAL, wanted // tiles))
        grid = (min(tiles, 4 * wanted), parts)
        definitions = (f"constexpr int LANES = {lanes};",)

    result, destination = _destination(gpu, job.reducers, kept, job.finish)
    if kept:
        kernel = bound.kernel(template, *definitions, reducers=job.reducers)
        if parts == 1:
            gpu.launch(kernel, grid, bound.parameters + destination + extra)
        else:
            partials, scratch = _destination(gpu, job.reducers, kept, None, (parts,))
            gpu.launch(kernel, grid, bound.parameters + scratch + extra)
            _merge(gpu, job.reducers, partials, destination)
    return gpu.download(result) if job.to_host else result


def merge_states(gpu: Gpu, job: work.MergeStates, inputs: Sequence[Block]) -> Any:
    kept, size = inputs[0].shape[1], inputs[0].nbytes
    partials = gpu.empty((len(inputs), *inputs[0].shape), INT64)
    for part, states in enumerate(inputs):
        gpu.copy(partials.data.ptr + part * size, states.data.ptr, size)
    result, destination = _destination(gpu, job.reducers, kept, job.finish)
    if kept:
        _merge(gpu, job.reducers, partials, destination)
    return result


def _lanes(length: int) -> int:
    """Threads for each row: few enough that each has some 8 to 16 loads to overlap."""
    if length >= _ELEMENTS_PER_PARTIAL:
        return THREADS
    return min(32, 1 << (max(1, ceil_div(length, 16)) - 1).bit_length())


def _merge(gpu: Gpu, reducers: tuple[Reducer, ...], partials: Block, destination: bytes) -> None:
    parts, _, kept = partials.shape
    width = min(kept, THREADS, max(4, kept // (2 * gpu.multiprocessors)))
    shape = words(width, min(THREADS // width, parts))
    parameters = words(partials.data.ptr, parts) + destination + shape
    gpu.launch(Kernel("merge_states", reducers=reducers), (ceil_div(kept, width),), parameters)


def _destination(
    gpu: Gpu,
    reducers: tuple[Reducer, ...],
    kept: int,
    finish: work.Finish | None,
    parts: tuple[int, ...] = (),
) -> tuple[Any, bytes]:
    """New states or finished arrays, and the `Destination` of `states.cuh` that fills them."""
    if finish is None:
        states = gpu.empty((*parts, sum(reducer.words for reducer in reducers), kept), INT64)
        return states, words(states.data.ptr, kept) + bytes(16 * len(reducers))
    arrays = tuple(gpu.empty(finish.shape, reducer.result) for reducer in reducers)
    pairs = zip(arrays, finish.parameters, strict=True)
    results = b"".join(struct.pack("<qd", array.data.ptr, value) for array, value in pairs)
    return arrays if len(arrays) > 1 else arrays[0], words(0, kept) + results
