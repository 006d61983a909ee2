"""Launches the checksum of a contiguous block: one reading of it, and one wait."""

from __future__ import annotations

import numpy as np

from mgdense.backends.base import Block
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.jit.codegen import THREADS, Kernel, ceil_div
from mgdense.expr.dtypes import INT64

_BLOCKS_PER_MULTIPROCESSOR = 8


def checksum(gpu: Gpu, block: Block) -> int:
    grid = min(ceil_div(block.size, THREADS), gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR) or 1
    sums = gpu.empty((grid * THREADS // 32,), INT64)
    itemsize = block.dtype.itemsize
    gpu.launch(Kernel("checksum"), grid, block=block, size=block.size, itemsize=itemsize, sums=sums)
    return int(gpu.download(sums).view(np.uint64).sum())
