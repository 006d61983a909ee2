"""NumPy's `.npy` format. The client handles the header, and each worker its own part."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy_format

from mgdense.errors import InvalidDataError, ShapeError
from mgdense.expr.dtypes import DType, HostArray, widened
from mgdense.layout import Box, Layout, Order, Shape, as_index, box_shape, flipped, oriented

_MOST_WRITES = 1 << 16


@dataclass(frozen=True)
class NpyFile:
    path: Path
    shape: Shape
    dtype: DType
    order: Order
    offset: int
    version: tuple[int, int] | None = None
    """The size and modification time that the header was read at."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, box: Box) -> HostArray:
        with self.path.open("rb") as file:
            if _version(os.fstat(file.fileno())) != self.version:
                raise InvalidDataError(
                    f"{self.path} has changed since ctx.read() opened it; read it again, "
                    "or persist() the array before the file changes"
                )
            mapped = np.memmap(file, self.dtype, "r", self.offset, self.shape or (1,), self.order)
        return np.asarray(mapped.reshape(self.shape)[as_index(box)])

    def write(self, box: Box, values: HostArray) -> None:
        _, length = oriented(self.shape, self.order, 1)
        row, col = oriented(tuple(span.start for span in box), self.order, 0)
        height, width = oriented(box_shape(box), self.order, 1)
        runs = values.ravel(self.order).reshape(1 if width == length else height, -1)
        # Plain writes: pages of a shared map would be torn where two hosts' parts meet.
        with self.path.open("r+b") as file:
            for number, run in enumerate(runs):
                file.seek(self.offset + ((row + number) * length + col) * self.dtype.itemsize)
                file.write(run.data)


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def open_file(path: Path) -> NpyFile:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        try:
            first_format = npy_format.read_magic(file) == (1, 0)
            read = (
                npy_format.read_array_header_1_0
                if first_format
                else npy_format.read_array_header_2_0
            )
            shape, fortran, dtype = read(file)
        except (ValueError, SyntaxError, TokenError) as error:
            file.seek(0)
            raise InvalidDataError(f"{path} {_unreadable(file.read(6))}") from error
        found = NpyFile(path, shape, dtype, "F" if fortran else "C", file.tell(), _version(status))
    if dtype.hasobject:
        raise InvalidDataError(
            f"{path} holds pickled Python objects, which are never loaded; save a numeric array"
        )
    try:
        widened(dtype)
    except TypeError as error:
        raise InvalidDataError(f"{path}: {error}") from None
    if len(shape) > 2:
        raise ShapeError(
            f"{path} holds a {len(shape)}-D array of shape {shape}; reshape it to 2 dimensions"
        )
    if min(shape, default=0) < 0:
        raise InvalidDataError(f"{path} has a damaged header: its shape is {shape}")
    if (held := status.st_size - found.offset) < found.nbytes:
        raise InvalidDataError(
            f"{path} is truncated: shape {shape} of {dtype} needs {found.nbytes} bytes of data "
            f"and the file has {held}; copy or save it again"
        )
    return found


def _unreadable(start: bytes) -> str:
    if start == npy_format.MAGIC_PREFIX:
        return "is truncated or damaged within its header; copy or save it again"
    if start.startswith(b"PK"):
        return "is a zip archive such as .npz, not a .npy file; save one array with np.save"
    if start.startswith(b"\x80"):
        return "is a pickle, which is never loaded; save the array with np.save"
    return f"is {'not a .npy file' if start else 'empty'}; save the array with np.save"


def create_file(path: Path, layout: Layout, dtype: DType) -> NpyFile:
    order = layout.order
    outer, _ = oriented(layout.shape, order, 1)
    if layout.n_blocks > 1 and layout.axis == (order == "C") and outer > _MOST_WRITES:
        order = flipped(order)  # otherwise every block would write a sliver of each line
    header = {"descr": dtype.str, "fortran_order": order == "F", "shape": layout.shape}
    with path.open("xb") as file:
        npy_format.write_array_header_1_0(file, header)
        created = NpyFile(path, layout.shape, dtype, order, file.tell())
        file.truncate(created.offset + created.nbytes)
    return created
