"""Lets several hosts write one file, with no page written from two hosts' caches.

A network file system may write a cached page back whole, stale parts included. So workers write
only the pages that lie within their own block. They leave partial pages in files beside the
output, which the client merges.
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

_RECORD = struct.Struct("<QQ")
"""The offset and the length of the bytes that follow."""


def write_runs(path: Path, block: int, runs: Iterable[tuple[int, memoryview]]) -> None:
    """Writes each run of bytes at its offset. `merge_partial_pages` completes the file."""
    # The name is unique until the file is complete, since a block's task may run twice.
    attempt = path.with_name(f"attempt-{uuid.uuid4().hex}")
    with _writing(path) as file, attempt.open("xb") as partial_pages:
        for start, run in runs:
            head = min(-start % PAGE_BYTES, len(run))
            tail = len(run) - (len(run) - head) % PAGE_BYTES
            _write_at(file, start + head, run[head:tail])
            for at, part in ((start, run[:head]), (start + tail, run[tail:])):
                if part:
                    partial_pages.writelines((_RECORD.pack(at, len(part)), part))
    attempt.replace(path.with_name(f"pages-{block}"))


def merge_partial_pages(path: Path) -> None:
    """Writes into the file the bytes that `write_runs` left beside it, if any."""
    # Not glob(), which takes a folder that it cannot list for an empty one.
    if not (found := [x for x in path.parent.iterdir() if x.name.startswith("pages-")]):
        return
    with _writing(path) as file:
        for name in found:
            with name.open("rb") as partial_pages:
                while header := partial_pages.read(_RECORD.size):
                    start, length = _RECORD.unpack(header)
                    _write_at(file, start, memoryview(partial_pages.read(length)))


@contextmanager
def _writing(path: Path) -> Iterator[int]:
    # Through a descriptor that can also read, NFS fetches and writes back more than it is given.
    with open(os.open(path, os.O_WRONLY), "wb", buffering=0) as file:
        yield file.fileno()
        os.fsync(file)


def _write_at(file: int, start: int, data: memoryview) -> None:
    while data:
        written = os.pwrite(file, data, start)
        start, data = start + written, data[written:]
