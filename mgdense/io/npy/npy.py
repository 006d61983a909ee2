"""NumPy's `.npy` format. The client handles the header, and each worker its own part."""

from __future__ import annotations

import math
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import BFLOAT16, DType
from mgdense.io.common.raw import RawSink, RawSource
from mgdense.io.common.source import Stamp
from mgdense.io.storage.pages import PAGE_BYTES
from mgdense.io.storage.staging import Prepared, Request
from mgdense.layout import Order, Shape, flipped, oriented

_MOST_WRITES = 1 << 16
_MOST_SEAM_BYTES = 256 << 20


def open_source(stamp: Stamp, dtype: DType | None = None) -> RawSource:
    with stamp.path.open("rb") as file:
        return RawSource(stamp, *read_header(file, str(stamp.path), dtype), None, file.tell())


def read_header(file: IO[bytes], name: str, wanted: DType | None) -> tuple[Shape, DType, Order]:
    try:
        first_format = npy_format.read_magic(file) == (1, 0)
        read = (
            npy_format.read_array_header_1_0 if first_format else npy_format.read_array_header_2_0
        )
        shape, fortran, dtype = read(file)
    except (ValueError, SyntaxError, TokenError) as error:
        file.seek(0)
        raise InvalidDataError(f"{name} {_unreadable(file.read(6))}") from error
    if dtype.hasobject:
        raise InvalidDataError(
            f"{name} holds pickled Python objects, which are never loaded; save a numeric array"
        )
    if dtype == np.dtype("V2"):
        if wanted != BFLOAT16:
            raise InvalidDataError(
                f"{name} holds two-byte values of no type, which is how np.save writes bfloat16; "
                "if they are that, give dtype='bfloat16' (--dtype)"
            )
        dtype = BFLOAT16
    if min(shape, default=0) < 0:
        raise InvalidDataError(f"{name} has a damaged header: its shape is {shape}")
    return shape, dtype, "F" if fortran else "C"


def _unreadable(start: bytes) -> str:
    if start == npy_format.MAGIC_PREFIX:
        return "is truncated or damaged within its header; copy or save it again"
    if start.startswith(b"PK"):
        return "is a zip archive such as .npz, not a .npy file; give format='npz' (--format)"
    if start.startswith(b"\x80"):
        return "is a pickle, which is never loaded; save the array with np.save"
    return f"is {'not a .npy file' if start else 'empty'}; save the array with np.save"


def prepare(request: Request) -> Prepared:
    layout, order = request.layout, request.layout.order
    outer, _ = oriented(layout.shape, order, 1)
    nbytes = math.prod(layout.shape) * request.dtype.itemsize
    seams = min(nbytes, outer * layout.n_blocks * PAGE_BYTES)
    across_lines = len(layout.shape) == 2 and layout.n_blocks > 1 and layout.axis == (order == "C")
    if across_lines and (outer > _MOST_WRITES or seams > _MOST_SEAM_BYTES):
        order = flipped(order)  # otherwise every block would write a sliver of each line
    header = {"descr": request.dtype.str, "fortran_order": order == "F", "shape": layout.shape}
    with request.path.open("xb") as file:
        npy_format.write_array_header_1_0(file, header)
        offset = file.tell()
        file.truncate(offset + nbytes)
    return Prepared(RawSink(request.path, layout.shape, order, offset), layout)
