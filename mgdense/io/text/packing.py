"""Text that is compressed, and so can only be read from its start."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from mgdense.io.formats import codec_of
from mgdense.io.source import Stamp

_SKIPPED_BYTES = 4 << 20
_thread = threading.local()


def is_tsv(path: Path) -> bool:
    return Path(path.stem if codec_of(path) else path.name).suffix.lower() == ".tsv"


def unpacking(path: Path) -> Any:
    """The file's text as a stream of bytes."""
    return pa.input_stream(path, compression=codec_of(path))


@dataclass
class _Cursor:
    stamp: Stamp
    stream: Any
    position: int = 0


def unpacked(stamp: Stamp, start: int, stop: int) -> bytes:
    """A thread asks for its pieces in order, so it goes on from where its last one ended."""
    cursor, _thread.cursor = getattr(_thread, "cursor", None), None
    if cursor is None or cursor.stamp is not stamp or cursor.position > start:
        cursor = _Cursor(stamp, unpacking(stamp.path))
    for position in range(cursor.position, start, _SKIPPED_BYTES):
        cursor.stream.read(min(_SKIPPED_BYTES, start - position))
    text: bytes = cursor.stream.read(stop - start)
    cursor.position, _thread.cursor = stop, cursor
    return text
