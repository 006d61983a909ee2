"""The few cuBLAS calls we need, with 64-bit sizes, on a handle of our own.

CuPy's wrappers cut sizes to 32 bits, share one handle's math mode with the whole process, and
cannot set a workspace.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

from cuda.pathfinder import load_nvidia_dynamic_lib

from mgdense.errors import DeviceError
from mgdense.expr.dtypes import FLOAT32, FLOAT64, DType

WORKSPACE_BYTES = 32 << 20

# cudaDataType, cublasComputeType_t, and the type of alpha and beta.
_TYPES: dict[DType, tuple[int, int, Any]] = {FLOAT32: (0, 68, c_float), FLOAT64: (1, 70, c_double)}
_COMPUTE_TF32 = 77
_DEFAULT_ALGORITHM = -1


class Matrix(NamedTuple):
    """A matrix in device memory, with strides in elements."""

    address: int
    dtype: DType
    rows: int
    cols: int
    row_stride: int
    col_stride: int

    @staticmethod
    def of(block: Any) -> Matrix:
        strides = (stride // block.dtype.itemsize for stride in block.strides)
        return Matrix(block.data.ptr, block.dtype, *block.shape, *strides)

    @property
    def T(self) -> Matrix:
        return Matrix(
            self.address, self.dtype, self.cols, self.rows, self.col_stride, self.row_stride
        )

    def part(self, rows: range, cols: range) -> Matrix:
        offset = rows.start * self.row_stride + cols.start * self.col_stride
        address = self.address + offset * self.dtype.itemsize
        return self._replace(address=address, rows=len(rows), cols=len(cols))

    @property
    def leading(self) -> int | None:
        """The leading dimension, if the matrix is in column-major order."""
        if self.rows > 1 and self.row_stride != 1:
            return None
        if self.cols == 1:
            return self.rows
        return self.col_stride if self.col_stride >= self.rows else None


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        raise DeviceError(f"{name} failed with cuBLAS status {status}")


class Cublas:
    def __init__(self, stream: int, workspace: Any) -> None:
        self._handle = c_void_p()
        self._workspace = workspace
        self._lock = threading.Lock()
        _call("cublasCreate_v2", byref(self._handle))
        self.close = weakref.finalize(self, _library().cublasDestroy_v2, self._handle)
        self.close.atexit = False
        _call("cublasSetStream_v2", self._handle, c_void_p(stream))
        address, size = c_void_p(workspace.data.ptr), c_size_t(workspace.nbytes)
        _call("cublasSetWorkspace_v2", self._handle, address, size)

    def gemm(self, a: Matrix, b: Matrix, out: Matrix, add: bool, tf32: bool) -> None:
        """Writes or adds `a @ b` to `out`."""
        if out.leading is None:
            a, b, out = b.T, a.T, out.T
        data_type, compute_type, scalar = _TYPES[out.dtype]
        if tf32 and out.dtype == FLOAT32:
            compute_type = _COMPUTE_TF32

        def described(matrix: Matrix) -> tuple[Any, ...]:
            leading = matrix.leading or matrix.T.leading
            assert leading is not None
            return c_void_p(matrix.address), c_int(data_type), c_int64(leading)

        with self._lock:
            _call(
                "cublasGemmEx_64",
                self._handle,
                c_int(a.leading is None),
                c_int(b.leading is None),
                *map(c_int64, (out.rows, out.cols, a.cols)),
                byref(scalar(1)),
                *described(a),
                *described(b),
                byref(scalar(add)),
                *described(out),
                c_int(compute_type),
                c_int(_DEFAULT_ALGORITHM),
            )
