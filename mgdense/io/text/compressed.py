"""Text that is compressed, and so can only be read from its start."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from mgdense.io.common.source import Stamp
from mgdense.io.formats import codec_of

_SKIPPED_BYTES = 4 << 20
_thread = threading.local()


def is_tsv(path: Path) -> bool:
    return Path(path.stem if codec_of(path) else path.name).suffix.lower() == ".tsv"


def unpacking(path: Path) -> Any:
    """The file's text as a stream of bytes."""
    return pa.input_stream(path, compression=codec_of(path))


class _Cursor(NamedTuple):
    stamp: Stamp
    stream: Any
    start: int = 0
    text: bytes = b""
    """The last piece, which a check of its values may ask for again."""


def unpacked(stamp: Stamp, start: int, stop: int) -> bytes:
    """A thread asks for its pieces in order, so it goes on from where its last one ended."""
    last, _thread.cursor = getattr(_thread, "cursor", None), None
    if last is None or last.stamp is not stamp or last.start > start:
        last = _Cursor(stamp, unpacking(stamp.path))
    for position in range(last.start + len(last.text), start, _SKIPPED_BYTES):
        last.stream.read(min(_SKIPPED_BYTES, start - position))
    text = last.text[start - last.start :]
    text += last.stream.read(max(0, stop - start - len(text)))
    _thread.cursor = _Cursor(stamp, last.stream, start, text)
    return bytes(text[: stop - start])
