"""Brings cuBLAS a matrix from host memory, which in place it would read many times over."""

from __future__ import annotations

import cupy

from mgdense.backends.base import Block
from mgdense.backends.cuda.device.cublas import Matrix
from mgdense.backends.cuda.device.gpu import Gpu

_ALIGNMENT = 256
_MOST_SINGLE_LINES = 64
"""So few lines may lie further apart than a pitched copy allows."""


def brought(gpu: Gpu, matrix: Matrix, most: int) -> tuple[Matrix | Slabs, Block]:
    """The matrix on the GPU or, with no room for that, its slabs of up to `most` elements.

    The second result must outlive the product.
    """
    size, itemsize = matrix.rows * matrix.cols, matrix.dtype.itemsize
    span = (matrix.rows - 1) * matrix.row_stride + (matrix.cols - 1) * matrix.col_stride + 1
    # With the same strides and alignment, cuBLAS gives the same bits.
    lead = matrix.address % _ALIGNMENT
    if span > 2 * size:
        return matrix, None
    if (copy := gpu.if_room(lead + span * itemsize, 0)) is not None:
        gpu.copy(copy.ptr + lead, matrix.address, span * itemsize)
        return matrix._replace(address=copy.ptr + lead), copy
    slab_bytes = -(-min(most, size) * itemsize // _ALIGNMENT) * _ALIGNMENT
    if (buffers := gpu.if_room(2 * slab_bytes, 0)) is None:
        return matrix, None
    return Slabs(gpu, matrix, buffers.ptr, buffers.ptr + slab_bytes), buffers


class Slabs:
    """Two buffers take turns: one fills in the other stream while cuBLAS reads the other."""

    def __init__(self, gpu: Gpu, matrix: Matrix, first: int, second: int) -> None:
        self._gpu, self._matrix, self._buffers = gpu, matrix, [first, second]
        self._free = gpu.stream.record()

    def part(self, rows: range, cols: range) -> Matrix:
        """It is overwritten once the work that is started before the next call has run."""
        gpu, aside, part = self._gpu, self._gpu.aside, self._matrix.part(rows, cols)
        self._buffers.reverse()
        aside.stream.wait_event(self._free)
        self._free = gpu.stream.record()
        by_columns = part.leading is not None
        packed = _packed(aside, part if by_columns else part.T, self._buffers[0])
        gpu.stream.wait_event(aside.stream.record())
        return packed if by_columns else packed.T


def _packed(gpu: Gpu, matrix: Matrix, address: int) -> Matrix:
    """A copy of a column-major matrix, with no gaps."""
    assert matrix.leading is not None
    line, pitch = (count * matrix.dtype.itemsize for count in (matrix.rows, matrix.leading))
    if line == pitch:
        gpu.copy(address, matrix.address, line * matrix.cols)
    elif matrix.cols <= _MOST_SINGLE_LINES:
        for column in range(matrix.cols):
            gpu.copy(address + column * line, matrix.address + column * pitch, line)
    else:
        runtime = cupy.cuda.runtime
        how = runtime.memcpyDefault, gpu.stream.ptr
        runtime.memcpy2DAsync(address, line, matrix.address, pitch, line, matrix.cols, *how)
    return matrix._replace(address=address, row_stride=1, col_stride=matrix.rows)
