"""Lets several hosts write one file, with no page written from two hosts' caches.

A network file system may write a cached page back whole, stale parts included. So workers write
only the pages that are all theirs, and leave the rest in seam files for the client to put in.
"""

from __future__ import annotations

import os
import struct
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

PAGE_BYTES = 64 << 10
"""The largest page that a host may have, as on Arm."""

_SEAM = struct.Struct("<QQ")
"""The offset and the length of the bytes that follow."""


def write_runs(path: Path, block: int, runs: Iterable[tuple[int, memoryview]]) -> None:
    """Writes each run of bytes at its offset. The file is whole only after `mend`."""
    # Under a name of its own until it is complete, since a block's task may run twice.
    attempt = path.with_name(f"attempt-{uuid.uuid4().hex}")
    with _writing(path) as file, attempt.open("xb") as seams:
        for start, run in runs:
            head = min(-start % PAGE_BYTES, len(run))
            tail = len(run) - (len(run) - head) % PAGE_BYTES
            _write_at(file, start + head, run[head:tail])
            for at, part in ((start, run[:head]), (start + tail, run[tail:])):
                if part:
                    seams.writelines((_SEAM.pack(at, len(part)), part))
    attempt.replace(path.with_name(f"seams-{block}"))


def mend(path: Path) -> None:
    """Puts in what `write_runs` left beside the file, if anything."""
    # Not glob(), which takes a folder that it cannot list for an empty one.
    if not (found := [x for x in path.parent.iterdir() if x.name.startswith("seams-")]):
        return
    with _writing(path) as file:
        for name in found:
            with name.open("rb") as seams:
                while header := seams.read(_SEAM.size):
                    start, length = _SEAM.unpack(header)
                    _write_at(file, start, memoryview(seams.read(length)))


@contextmanager
def _writing(path: Path) -> Iterator[int]:
    # Through a descriptor that can also read, NFS fetches and writes back more than it is given.
    file = os.open(path, os.O_WRONLY)
    try:
        yield file
        os.fsync(file)
    finally:
        os.close(file)


def _write_at(file: int, start: int, data: memoryview) -> None:
    while data:
        written = os.pwrite(file, data, start)
        start, data = start + written, data[written:]
