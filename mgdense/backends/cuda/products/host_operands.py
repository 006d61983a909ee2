"""Copies a product's operand from host memory, where cuBLAS would read it many times."""

from __future__ import annotations

import cupy

from mgdense.backends.cuda.device.cublas import Matrix
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.jit.parameters import Pointer
from mgdense.expr.dtypes import BOOL

_ALIGNMENT = 256
_MOST_SINGLE_LINES = 64
"""Up to so many lines are copied one by one: they may be too far apart for a pitched copy."""


def copied_to_gpu(gpu: Gpu, matrix: Matrix, most: int) -> Matrix | Slabs:
    """The matrix on the GPU or, with no room for that, its slabs of up to `most` elements."""
    size, itemsize = matrix.rows * matrix.cols, matrix.dtype.itemsize
    span = (matrix.rows - 1) * matrix.row_stride + (matrix.cols - 1) * matrix.col_stride + 1
    # With the same strides and alignment, cuBLAS gives the same bits.
    lead = matrix.start.address % _ALIGNMENT
    if span > 2 * size:
        return matrix
    if copy := _if_room(gpu, lead + span * itemsize):
        gpu.copy(copy.address + lead, matrix.start.address, span * itemsize)
        return matrix._replace(start=copy.moved(lead))
    slab_bytes = -(-min(most, size) * itemsize // _ALIGNMENT) * _ALIGNMENT
    buffers = _if_room(gpu, 2 * slab_bytes)
    return Slabs(gpu, matrix, buffers, buffers.moved(slab_bytes)) if buffers else matrix


def _if_room(gpu: Gpu, nbytes: int) -> Pointer | None:
    memory = gpu.if_room(nbytes, 0)
    return None if memory is None else Pointer(cupy.ndarray((nbytes,), BOOL, memory))


class Slabs:
    """Two buffers take turns: one fills in the other stream while cuBLAS reads the other."""

    def __init__(self, gpu: Gpu, matrix: Matrix, first: Pointer, second: Pointer) -> None:
        self._gpu, self._matrix, self._buffers = gpu, matrix, [first, second]
        self._free = gpu.stream.record()

    def part(self, rows: range, cols: range) -> Matrix:
        """A copy of a region. Only work that starts before the next call may read it."""
        gpu, background, part = self._gpu, self._gpu.background, self._matrix.part(rows, cols)
        self._buffers.reverse()
        background.stream.wait_event(self._free)
        self._free = gpu.stream.record()
        by_columns = part.leading is not None
        packed = _packed(background, part if by_columns else part.T, self._buffers[0])
        gpu.stream.wait_event(background.stream.record())
        return packed if by_columns else packed.T


def _packed(gpu: Gpu, matrix: Matrix, start: Pointer) -> Matrix:
    """A copy of a column-major matrix, with no gaps."""
    assert matrix.leading is not None
    line, pitch = (count * matrix.dtype.itemsize for count in (matrix.rows, matrix.leading))
    address, source = start.address, matrix.start.address
    if line == pitch:
        gpu.copy(address, source, line * matrix.cols)
    elif matrix.cols <= _MOST_SINGLE_LINES:
        for column in range(matrix.cols):
            gpu.copy(address + column * line, source + column * pitch, line)
    else:
        runtime = cupy.cuda.runtime
        how = runtime.memcpyDefault, gpu.stream.ptr
        runtime.memcpy2DAsync(address, line, source, pitch, line, matrix.cols, *how)
    return matrix._replace(start=start, row_stride=1, col_stride=matrix.rows)
