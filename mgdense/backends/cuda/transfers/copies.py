"""Moves values between the host and the GPU, in slabs where a whole copy would double memory."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mgdense.backends.base import HOST_SLAB_BYTES, Block, is_contiguous
from mgdense.backends.cuda.binding import on_device
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.elementwise.maps import contiguous, evaluate_into
from mgdense.backends.loading import PIECE_BYTES, read_pieces, reader_count
from mgdense.expr import work
from mgdense.expr.dtypes import DType, HostArray
from mgdense.expr.formula import Fused
from mgdense.layout import Order, Region, as_index, region_shape, slabs


def fetch(gpu: Gpu, spec: work.Fetch, inputs: Sequence[Block]) -> HostArray:
    values, blocks = spec.values, on_device(gpu, inputs)
    out = np.empty(values.shape, values.dtype, spec.order)
    address = out.ctypes.data
    for slab in slabs(values.shape, spec.order, HOST_SLAB_BYTES // out.itemsize):
        part = contiguous(gpu, values.part(slab), blocks, spec.order)
        gpu.copy(address, part.data.ptr, part.nbytes)
        address += part.nbytes
    gpu.wait()
    return out


def upload(gpu: Gpu, spec: work.Upload, inputs: Sequence[Block]) -> Block:
    return send(gpu, inputs[0], inputs[0].dtype, spec.order)


def load(gpu: Gpu, spec: work.Load, inputs: Sequence[Block]) -> Block:
    return fill(gpu, spec, gpu.empty(region_shape(spec.region), spec.dtype, spec.order))


def fill(gpu: Gpu, spec: work.Load, out: Block) -> Block:
    """While one thread's piece crosses to the GPU from pinned memory, the others read theirs."""
    order = spec.source.piece_order

    def read(region: Region, positions: Region) -> None:
        with gpu.current():
            host = gpu.staging(region_shape(region), spec.dtype, order)
            spec.source.read_into(region, host)
            if order == spec.order and is_contiguous(target := out[as_index(positions)], order):
                gpu.copy(target.data.ptr, host.ctypes.data, host.nbytes)
            else:
                piece = Fused.reading(0, host.shape, spec.dtype)
                evaluate_into(gpu, out, positions, piece, [gpu.upload(host, order)], spec.order)
            gpu.wait()

    read_pieces(spec, gpu.readers, read)
    return out


def send(gpu: Gpu, source: HostArray, dtype: DType, order: Order) -> Block:
    """The driver would stage a large array in one thread, several times slower than the link."""
    if source.size * dtype.itemsize <= PIECE_BYTES:
        return gpu.upload(np.asarray(source, dtype), order)
    out = gpu.empty(source.shape, dtype, order)

    def stage(piece: Region) -> None:
        with gpu.current(), np.errstate(all="ignore"):
            host = gpu.staging(region_shape(piece), dtype, order)
            np.copyto(host, source[as_index(piece)], casting="unsafe")
            gpu.copy(out[as_index(piece)].data.ptr, host.ctypes.data, host.nbytes)
            gpu.wait()

    with ThreadPoolExecutor(reader_count(None), "mgdense-send") as pool:
        list(pool.map(stage, slabs(source.shape, order, PIECE_BYTES // dtype.itemsize)))
    return out
