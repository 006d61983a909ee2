"""NumPy's `.npz`: a zip archive of `.npy` members, of which the stored ones are read in place."""

from __future__ import annotations

import struct
import zipfile
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import IO

from mgdense.expr.dtypes import HostArray
from mgdense.io.common.columns import Schema
from mgdense.io.common.raw import RawSource, check_holds, gather, lines_of
from mgdense.io.common.requests import ReadRequest
from mgdense.io.common.source import FileSource, library_errors, only_dataset
from mgdense.io.npy.npy import read_header
from mgdense.io.storage.versions import FileVersion
from mgdense.layout import Region

_LOCAL_HEADER = struct.Struct("<26xHH")
"""Ends with the lengths of the name and the extra field, which lie before a member's data."""
_STRETCH_BYTES = 1 << 20

_paused: deque[tuple[CompressedSource, IO[bytes]]] = deque(maxlen=1)
"""The member that was last left partly read, for the next block to go on with."""


@dataclass(frozen=True)
class CompressedSource(FileSource):
    member: str
    offset: int

    kind = "a .npz file"

    def fill(self, region: Region, out: HostArray) -> None:
        if not all(region):
            return
        rows, cols, length = lines_of(self, region)
        stream = self._stream(self.offset + (rows[0] * length + cols[0]) * self.dtype.itemsize)
        gather(self, region, out, partial(self._read, stream))
        if self.offset + self.nbytes - stream.tell() > length * self.dtype.itemsize:
            _paused.append((self, stream))
            return
        with stream:
            while stream.read(_STRETCH_BYTES):  # the checksum is compared at the end
                pass

    def _stream(self, start: int) -> IO[bytes]:
        with suppress(IndexError):
            source, stream = _paused.pop()
            if source == self and stream.tell() <= start:
                return stream
        with zipfile.ZipFile(self.path) as archive:
            return archive.open(self.member)  # which keeps the file open

    def _read(self, stream: IO[bytes], start: int, buffer: memoryview) -> None:
        stream.seek(self.offset + start)
        for at in range(0, len(buffer), _STRETCH_BYTES):
            part = buffer[at : at + _STRETCH_BYTES]
            part[:] = stream.read(len(part))


def open_source(version: FileVersion, request: ReadRequest) -> FileSource:
    path, dataset = version.path, request.options.get("dataset")
    with library_errors(path, CompressedSource.kind), zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if dataset is not None and dataset not in names:
            dataset = dataset.removesuffix(".npy")
        member = archive.getinfo(only_dataset(path, names, dataset) + ".npy")
        with archive.open(member) as stream:
            shape, dtype, order = read_header(stream, f"{member.filename} in {path}", request.dtype)
            offset = stream.tell()
        facts = version, shape, dtype, order, None
        compressed = CompressedSource(*facts, member.filename, offset, tuning=request.tuning)
        check_holds(compressed, member.file_size - offset)
        if member.compress_type != zipfile.ZIP_STORED:
            return compressed
        with path.open("rb") as file:
            file.seek(member.header_offset)
            lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            return RawSource(*facts, file.tell() + sum(lengths) + offset, tuning=request.tuning)


def read_schema(version: FileVersion, request: ReadRequest) -> Schema:
    return open_source(version, request).schema()
