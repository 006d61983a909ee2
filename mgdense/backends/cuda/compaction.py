"""Launches flag, scan and scatter: three kernels and one wait, whatever the block's size."""

from __future__ import annotations

from collections.abc import Sequence

from mgdense.backends.base import Block
from mgdense.backends.cuda.binding import Bound, Space, ceil_div, on_device
from mgdense.backends.cuda.codegen import Kernel
from mgdense.backends.cuda.resources import THREADS, Gpu, words
from mgdense.expr import work
from mgdense.expr.dtypes import INT32, INT64

_CHUNK = 1024
_WARPS = THREADS // 32
_BLOCKS_PER_MULTIPROCESSOR = 24


def select(gpu: Gpu, job: work.Select, inputs: Sequence[Block]) -> Block:
    space = Space(job.values.shape, "C", packs=False)
    if not space.size:
        return gpu.empty((0,), job.values.dtype)
    blocks = on_device(gpu, inputs)
    chunks = ceil_div(space.size, _CHUNK)
    span = ceil_div(chunks, gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR * _WARPS)
    grid = ceil_div(chunks, span * _WARPS)
    bits = gpu.empty((chunks * _CHUNK // 32,), INT32)
    counts = gpu.empty((grid * _WARPS + 1,), INT64)
    spans = words(span * _CHUNK, bits.data.ptr, counts.data.ptr)

    flags = Bound(job.flags, blocks, space)
    gpu.launch(flags.kernel("flag"), (grid,), flags.parameters + spans)
    gpu.launch(Kernel("scan"), (1,), words(counts.data.ptr, grid * _WARPS))
    (total,) = gpu.download(counts[-1:])
    out = gpu.empty((int(total),), job.values.dtype)
    if total:
        values = Bound(job.values, blocks, space)
        gpu.launch(
            values.kernel("scatter"), (grid,), values.parameters + spans + words(out.data.ptr)
        )
    return out
