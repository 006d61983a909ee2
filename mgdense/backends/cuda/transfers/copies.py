"""Moves values between the host and the GPU, in slabs where a whole copy would double memory."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mgdense.backends.base import Block, is_contiguous
from mgdense.backends.cuda.binding import on_device
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.elementwise.maps import contiguous, evaluate_into
from mgdense.backends.loading import read_pieces, reader_count
from mgdense.expr.dtypes import DType, HostArray
from mgdense.expr.formula import Fused
from mgdense.expr.work import Fetch, Load, Upload
from mgdense.layout import Order, Region, as_index, region_shape, slabs


def fetch(gpu: Gpu, work: Fetch, inputs: Sequence[Block]) -> HostArray:
    values, blocks = work.values, on_device(gpu, inputs)
    out = np.empty(values.shape, values.dtype, work.order)
    address = out.ctypes.data
    for slab in slabs(values.shape, work.order, gpu.tuning.slab_bytes // out.itemsize):
        part = contiguous(gpu, values.part(slab), blocks, work.order)
        gpu.copy(address, part.data.ptr, part.nbytes)
        address += part.nbytes
    gpu.wait()
    return out


def upload(gpu: Gpu, work: Upload, inputs: Sequence[Block]) -> Block:
    return send(gpu, inputs[0], inputs[0].dtype, work.order)


def load(gpu: Gpu, work: Load, inputs: Sequence[Block]) -> Block:
    return fill(gpu, work, gpu.empty(region_shape(work.region), work.dtype, work.order))


def fill(gpu: Gpu, work: Load, out: Block) -> Block:
    """Reads a file's region into `out`. One thread's upload overlaps the other threads' reads."""
    order = work.source.piece_order

    def read(region: Region, positions: Region) -> None:
        with gpu.current():
            host = gpu.staging(region_shape(region), work.dtype, order)
            work.source.read_into(region, host)
            if order == work.order and is_contiguous(target := out[as_index(positions)], order):
                gpu.copy(target.data.ptr, host.ctypes.data, host.nbytes)
            else:
                piece = Fused.reading(0, host.shape, work.dtype)
                evaluate_into(gpu, out, positions, piece, [gpu.upload(host, order)], work.order)
            gpu.wait()

    read_pieces(work, gpu.readers, gpu.tuning.piece_bytes, read)
    return out


def send(gpu: Gpu, source: HostArray, dtype: DType, order: Order) -> Block:
    """Uploads in several threads. The driver's own staging is several times slower."""
    if source.size * dtype.itemsize <= gpu.tuning.piece_bytes:
        return gpu.upload(np.asarray(source, dtype), order)
    out = gpu.empty(source.shape, dtype, order)

    def stage(piece: Region) -> None:
        with gpu.current(), np.errstate(all="ignore"):
            host = gpu.staging(region_shape(piece), dtype, order)
            np.copyto(host, source[as_index(piece)], casting="unsafe")
            gpu.copy(out[as_index(piece)].data.ptr, host.ctypes.data, host.nbytes)
            gpu.wait()

    with ThreadPoolExecutor(reader_count(None), "mgdense-send") as pool:
        list(pool.map(stage, slabs(source.shape, order, gpu.tuning.piece_bytes // dtype.itemsize)))
    return out
