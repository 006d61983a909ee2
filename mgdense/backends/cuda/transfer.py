"""Moves values between the host and the GPU, in slabs where a whole copy would double memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mgdense.backends.base import HOST_SLAB_BYTES, Block
from mgdense.backends.cuda.binding import on_device
from mgdense.backends.cuda.maps import contiguous
from mgdense.backends.cuda.resources import Gpu
from mgdense.expr import work
from mgdense.expr.dtypes import DType, HostArray
from mgdense.layout import Order, as_index, slabs


def fetch(gpu: Gpu, job: work.Fetch, inputs: Sequence[Block]) -> HostArray:
    values, blocks = job.values, on_device(gpu, inputs)
    out = np.empty(values.shape, values.dtype, job.order)
    address = out.ctypes.data
    for slab in slabs(values.shape, job.order, HOST_SLAB_BYTES // out.itemsize):
        part = contiguous(gpu, values.part(slab), blocks, job.order)
        gpu.copy(address, part.data.ptr, part.nbytes)
        address += part.nbytes
    gpu.wait()
    return out


def upload(gpu: Gpu, job: work.Upload, inputs: Sequence[Block]) -> Block:
    return send(gpu, inputs[0], inputs[0].dtype, job.order)


def load(gpu: Gpu, job: work.Load, inputs: Sequence[Block]) -> Block:
    return send(gpu, job.source.read(job.box), job.dtype, job.order)


def send(gpu: Gpu, source: HostArray, dtype: DType, order: Order) -> Block:
    out = gpu.empty(source.shape, dtype, order)
    address = out.data.ptr
    for slab in slabs(source.shape, order, HOST_SLAB_BYTES // dtype.itemsize):
        part = np.asarray(source[as_index(slab)], dtype, order=order)
        gpu.copy(address, part.ctypes.data, part.nbytes)
        address += part.nbytes
    return out
