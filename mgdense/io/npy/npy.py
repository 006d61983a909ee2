"""NumPy's `.npy` format. The client handles the header, and each worker its own part."""

from __future__ import annotations

import math
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from mgdense.errors import InvalidDataError, Remedy
from mgdense.expr.dtypes import BFLOAT16, DType
from mgdense.io.common.columns import Schema
from mgdense.io.common.raw import RawSink, RawSource
from mgdense.io.common.requests import Prepared, ReadRequest, WriteRequest
from mgdense.io.storage.pages import PAGE_BYTES
from mgdense.io.storage.versions import FileVersion
from mgdense.layout import Order, Shape, flipped, oriented

_MOST_WRITES = 1 << 16
_MOST_PARTIAL_PAGE_BYTES = 256 << 20


def open_source(version: FileVersion, request: ReadRequest) -> RawSource:
    with version.path.open("rb") as file:
        shape, dtype, order = read_header(file, str(version.path), request.dtype)
        return RawSource(version, shape, dtype, order, None, file.tell(), tuning=request.tuning)


def read_schema(version: FileVersion, request: ReadRequest) -> Schema:
    return open_source(version, request).schema()


def read_header(file: IO[bytes], name: str, wanted: DType | None) -> tuple[Shape, DType, Order]:
    try:
        if npy_format.read_magic(file) == (1, 0):
            shape, fortran, dtype = npy_format.read_array_header_1_0(file)
        else:
            shape, fortran, dtype = npy_format.read_array_header_2_0(file)
    except (ValueError, SyntaxError, TokenError) as error:
        file.seek(0)
        raise _unreadable(name, file.read(6)) from error
    if dtype.hasobject:
        raise InvalidDataError(
            f"{name} holds pickled Python objects, which are never loaded; save a numeric array"
        )
    if dtype == np.dtype("V2"):
        if wanted != BFLOAT16:
            raise InvalidDataError(
                f"{name} holds two-byte values of no type, which is how np.save writes bfloat16",
                Remedy("if they are that, give {dtype}", dtype="bfloat16"),
            )
        dtype = BFLOAT16
    if min(shape, default=0) < 0:
        raise InvalidDataError(f"{name} has a damaged header: its shape is {shape}")
    return shape, dtype, "F" if fortran else "C"


def _unreadable(name: str, start: bytes) -> InvalidDataError:
    fault = f"is {'not a .npy file' if start else 'empty'}"
    remedy = Remedy("save the array with np.save")
    if start == npy_format.MAGIC_PREFIX:
        fault, remedy = "is truncated or damaged within its header", Remedy("copy or save it again")
    elif start.startswith(b"PK"):
        fault = "is a zip archive such as .npz, not a .npy file"
        remedy = Remedy("give {format}", format="npz")
    elif start.startswith(b"\x80"):
        fault = "is a pickle, which is never loaded"
    return InvalidDataError(f"{name} {fault}", remedy)


def prepare(request: WriteRequest) -> Prepared:
    layout, order = request.layout, request.layout.order
    outer, _ = oriented(layout.shape, order, 1)
    nbytes = math.prod(layout.shape) * request.dtype.itemsize
    partial_pages = min(nbytes, outer * layout.n_blocks * PAGE_BYTES)
    across_lines = len(layout.shape) == 2 and layout.n_blocks > 1 and layout.axis == (order == "C")
    if across_lines and (outer > _MOST_WRITES or partial_pages > _MOST_PARTIAL_PAGE_BYTES):
        order = flipped(order)  # otherwise every block would write a sliver of each line
    header = {"descr": request.dtype.str, "fortran_order": order == "F", "shape": layout.shape}
    with request.path.open("xb") as file:
        npy_format.write_array_header_1_0(file, header)
        offset = file.tell()
        file.truncate(offset + nbytes)
    return Prepared(RawSink(request.path, layout.shape, order, offset), layout)
