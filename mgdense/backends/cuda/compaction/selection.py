"""Launches stable selection: at most three kernels and two waits, whatever the block's size."""

from __future__ import annotations

from collections.abc import Sequence

from mgdense.backends.base import Block
from mgdense.backends.cuda.binding import Bound, Space, on_device
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.jit.codegen import THREADS, Kernel, ceil_div
from mgdense.backends.cuda.jit.parameters import Fields, Pointer
from mgdense.expr.dtypes import INT32, INT64
from mgdense.expr.work import Select

_CHUNK = 1024
_WARPS = THREADS // 32
_BLOCKS_PER_MULTIPROCESSOR = 24

_MARGIN = 1 / 50
_RESIDENT_BLOCKS_PER_MULTIPROCESSOR = 4


def select(gpu: Gpu, work: Select, inputs: Sequence[Block]) -> Block:
    if 0 in work.values.shape:
        return gpu.empty((0,), work.values.dtype)
    selection = _Selection(gpu, work, on_device(gpu, inputs))
    both_read = any(read.axes for read in work.flags.reads & work.values.reads)
    if both_read and selection.space.size >= gpu.tuning.one_pass_elements:
        return selection.in_one_pass()
    return selection.in_two_passes()


class _Selection:
    def __init__(self, gpu: Gpu, work: Select, blocks: Sequence[Block]) -> None:
        self._gpu, self._work, self._blocks = gpu, work, blocks
        self.space = Space(work.values.shape, "C", packs=False)
        self._chunks = ceil_div(self.space.size, _CHUNK)
        self._bits = gpu.empty((ceil_div(self._chunks, _WARPS) * _WARPS * _CHUNK // 32,), INT32)

    def in_two_passes(self) -> Block:
        """Flag, scan, and move into a result of the exact size."""
        gpu = self._gpu
        span = ceil_div(self._chunks, gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR * _WARPS)
        grid = ceil_div(self._chunks, span * _WARPS)
        counts = gpu.empty((grid * _WARPS + 1,), INT64)
        self._flag(grid, spans := self._spans(span, span, counts))
        gpu.launch(Kernel("scan"), 1, counts=counts, length=grid * _WARPS)
        return self._scatter(grid, spans, int(gpu.download(counts[-1:])[0]))

    def in_one_pass(self) -> Block:
        """Writes into a result that a sample has sized, and moves again only if that was off."""
        gpu, dtype, grid = self._gpu, self._work.values.dtype, ceil_div(self._chunks, _WARPS)
        # Odd, so as not to keep step with the rows.
        stride = self._chunks // gpu.tuning.one_pass_samples | 1
        room = min(self.space.size, int(self._sampled_count(stride) * (1 + _MARGIN)))
        n_tiles = ceil_div(self.space.size, _WARPS * _CHUNK // (2 if dtype.itemsize == 8 else 1))
        offsets, counts = gpu.empty((grid * _WARPS,), INT64), gpu.empty((1 + n_tiles,), INT64)
        gpu.zero(counts)
        try:
            out = gpu.empty((room,), dtype)
        except MemoryError:  # the true count may still fit
            out = gpu.empty((0,), dtype)
        spans = self._spans(1, 1, offsets)
        both = Bound(self._work.flags.beside(self._work.values), self._blocks, self.space)
        tile_counts = {"tickets": counts, "words": Pointer(counts, 8)}
        resident = min(n_tiles, gpu.multiprocessors * _RESIDENT_BLOCKS_PER_MULTIPROCESSOR)
        fields = both.fields | {"spans": spans, "sampled": stride, "counts": tile_counts}
        gpu.launch(both.kernel("select_one_pass"), resident, **fields, out=out, room=out.size)
        total = int(gpu.download(counts[-1:])[0]) >> 2  # see tile_counts.cuh
        if total <= out.size <= total * (1 + 2 * _MARGIN):
            return gpu.view(out, 0, (total,), "C")
        del out
        return self._scatter(grid, spans, total)

    def _sampled_count(self, stride: int) -> float:
        """Flags one chunk in every `stride`, and scales up their count."""
        samples = ceil_div(self._chunks, stride)
        grid = ceil_div(samples, _WARPS)
        counts = self._gpu.empty((grid * _WARPS,), INT64)
        self._flag(grid, self._spans(1, stride, counts))
        return int(self._gpu.download(counts).sum()) * self._chunks / samples

    def _spans(self, length: int, stride: int, counts: Block) -> Fields:
        length, stride = length * _CHUNK, stride * _CHUNK
        return {"length": length, "stride": stride, "flags": self._bits, "counts": counts}

    def _flag(self, grid: int, spans: Fields) -> None:
        flags = Bound(self._work.flags, self._blocks, self.space)
        self._gpu.launch(flags.kernel("flag"), grid, **flags.fields, spans=spans)

    def _scatter(self, grid: int, spans: Fields, total: int) -> Block:
        out = self._gpu.empty((total,), self._work.values.dtype)
        if total:
            values = Bound(self._work.values, self._blocks, self.space)
            self._gpu.launch(values.kernel("scatter"), grid, **values.fields, spans=spans, out=out)
        return out
