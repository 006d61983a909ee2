"""Launches stable selection: at most three kernels and two waits, whatever the block's size."""

from __future__ import annotations

from collections.abc import Sequence

from mgdense.backends.base import Block
from mgdense.backends.cuda.binding import Bound, Space, on_device
from mgdense.backends.cuda.device.gpu import Gpu, words
from mgdense.backends.cuda.jit.codegen import THREADS, Kernel, ceil_div
from mgdense.expr import work
from mgdense.expr.dtypes import INT32, INT64

_CHUNK = 1024
_WARPS = THREADS // 32
_BLOCKS_PER_MULTIPROCESSOR = 24

_LEAST_SIFTED = 1 << 26  # below this, the wait for the sample costs more than a second pass
_SAMPLES = 4096
_MARGIN = 1 / 50
_SIFTERS_PER_MULTIPROCESSOR = 4


def select(gpu: Gpu, spec: work.Select, inputs: Sequence[Block]) -> Block:
    if 0 in spec.values.shape:
        return gpu.empty((0,), spec.values.dtype)
    selection = _Selection(gpu, spec, on_device(gpu, inputs))
    both_read = any(read.axes for read in spec.flags.reads & spec.values.reads)
    if both_read and selection.space.size >= _LEAST_SIFTED:
        return selection.in_one_pass()
    return selection.in_two_passes()


class _Selection:
    def __init__(self, gpu: Gpu, spec: work.Select, blocks: Sequence[Block]) -> None:
        self._gpu, self._spec, self._blocks = gpu, spec, blocks
        self.space = Space(spec.values.shape, "C", packs=False)
        self._chunks = ceil_div(self.space.size, _CHUNK)
        self._bits = gpu.empty((ceil_div(self._chunks, _WARPS) * _WARPS * _CHUNK // 32,), INT32)

    def in_two_passes(self) -> Block:
        """Flag, scan, and move into a result of the exact size."""
        gpu = self._gpu
        span = ceil_div(self._chunks, gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR * _WARPS)
        grid = ceil_div(self._chunks, span * _WARPS)
        counts = gpu.empty((grid * _WARPS + 1,), INT64)
        self._flag(grid, spans := self._spans(span, span, counts))
        gpu.launch(Kernel("scan"), (1,), words(counts.data.ptr, grid * _WARPS))
        return self._scattered(grid, spans, int(gpu.download(counts[-1:])[0]))

    def in_one_pass(self) -> Block:
        """Writes into a result that a sample has sized, and moves again only if that was off."""
        gpu, dtype, grid = self._gpu, self._spec.values.dtype, ceil_div(self._chunks, _WARPS)
        stride = self._chunks // _SAMPLES | 1  # odd, so as not to keep step with the rows
        room = min(self.space.size, int(self._sampled_count(stride) * (1 + _MARGIN)))
        n_tiles = ceil_div(self.space.size, _WARPS * _CHUNK // (2 if dtype.itemsize == 8 else 1))
        offsets, counts = gpu.empty((grid * _WARPS,), INT64), gpu.empty((1 + n_tiles,), INT64)
        counts.data.memset_async(0, counts.nbytes, gpu.stream)
        try:
            out = gpu.empty((room,), dtype)
        except MemoryError:  # the true count may still fit
            out = gpu.empty((0,), dtype)
        spans = self._spans(1, 1, offsets)
        both = Bound(self._spec.flags.beside(self._spec.values), self._blocks, self.space)
        rest = words(stride, counts.data.ptr, counts.data.ptr + 8, out.data.ptr, out.size)
        sifters = min(n_tiles, gpu.multiprocessors * _SIFTERS_PER_MULTIPROCESSOR)
        gpu.launch(both.kernel("sift"), (sifters,), both.parameters + spans + rest)
        total = int(gpu.download(counts[-1:])[0]) >> 2  # see tile_counts.cuh
        if total <= out.size <= total * (1 + 2 * _MARGIN):
            return gpu.view(out, 0, (total,), "C")
        del out
        return self._scattered(grid, spans, total)

    def _sampled_count(self, stride: int) -> float:
        """Flags one chunk in every `stride`, and scales up their count."""
        samples = ceil_div(self._chunks, stride)
        grid = ceil_div(samples, _WARPS)
        counts = self._gpu.empty((grid * _WARPS,), INT64)
        self._flag(grid, self._spans(1, stride, counts))
        return int(self._gpu.download(counts).sum()) * self._chunks / samples

    def _spans(self, length: int, stride: int, counts: Block) -> bytes:
        return words(length * _CHUNK, stride * _CHUNK, self._bits.data.ptr, counts.data.ptr)

    def _flag(self, grid: int, spans: bytes) -> None:
        flags = Bound(self._spec.flags, self._blocks, self.space)
        self._gpu.launch(flags.kernel("flag"), (grid,), flags.parameters + spans)

    def _scattered(self, grid: int, spans: bytes, total: int) -> Block:
        out = self._gpu.empty((total,), self._spec.values.dtype)
        if total:
            values = Bound(self._spec.values, self._blocks, self.space)
            parameters = values.parameters + spans + words(out.data.ptr)
            self._gpu.launch(values.kernel("scatter"), (grid,), parameters)
        return out
