"""NumPy's `.npy` format. The client handles the header, and each worker its own part."""

from __future__ import annotations

import math
from tokenize import TokenError

from numpy.lib import format as npy_format

from mgdense.errors import InvalidDataError
from mgdense.io.draft import Prepared, Request
from mgdense.io.raw import RawSink, RawSource
from mgdense.io.source import Stamp
from mgdense.layout import flipped, oriented

_MOST_WRITES = 1 << 16


def open_source(stamp: Stamp) -> RawSource:
    with (path := stamp.path).open("rb") as file:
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
        offset = file.tell()
    if dtype.hasobject:
        raise InvalidDataError(
            f"{path} holds pickled Python objects, which are never loaded; save a numeric array"
        )
    if min(shape, default=0) < 0:
        raise InvalidDataError(f"{path} has a damaged header: its shape is {shape}")
    return RawSource(stamp, shape, dtype, "F" if fortran else "C", None, offset)


def _unreadable(start: bytes) -> str:
    if start == npy_format.MAGIC_PREFIX:
        return "is truncated or damaged within its header; copy or save it again"
    if start.startswith(b"PK"):
        return "is a zip archive such as .npz, not a .npy file; save one array with np.save"
    if start.startswith(b"\x80"):
        return "is a pickle, which is never loaded; save the array with np.save"
    return f"is {'not a .npy file' if start else 'empty'}; save the array with np.save"


def prepare(request: Request) -> Prepared:
    layout, order = request.layout, request.layout.order
    outer, _ = oriented(layout.shape, order, 1)
    if layout.n_blocks > 1 and layout.axis == (order == "C") and outer > _MOST_WRITES:
        order = flipped(order)  # otherwise every block would write a sliver of each line
    header = {"descr": request.dtype.str, "fortran_order": order == "F", "shape": layout.shape}
    with request.path.open("xb") as file:
        npy_format.write_array_header_1_0(file, header)
        offset = file.tell()
        file.truncate(offset + math.prod(layout.shape) * request.dtype.itemsize)
    return Prepared(RawSink(request.path, layout.shape, order, offset), layout)
