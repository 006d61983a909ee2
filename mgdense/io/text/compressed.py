"""Text that is compressed, and so can only be read from its start."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from mgdense.io.storage.paths import codec_of, without_codec
from mgdense.io.storage.versions import FileVersion

_SKIPPED_BYTES = 4 << 20
_thread = threading.local()


def is_tsv(path: Path) -> bool:
    return without_codec(path).suffix.lower() == ".tsv"


def open_text(path: Path) -> Any:
    """The file's text as a stream of bytes, decompressed if its suffix says so."""
    return pa.input_stream(path, compression=codec_of(path))


class _Cursor(NamedTuple):
    version: FileVersion
    stream: Any
    start: int = 0
    text: bytes = b""
    """The last piece, which a check of its values may ask for again."""


def decompressed(version: FileVersion, start: int, stop: int) -> bytes:
    """A thread asks for its pieces in order, so it goes on from where its last one ended."""
    last, _thread.cursor = getattr(_thread, "cursor", None), None
    if last is None or last.version is not version or last.start > start:
        last = _Cursor(version, open_text(version.path))
    for position in range(last.start + len(last.text), start, _SKIPPED_BYTES):
        last.stream.read(min(_SKIPPED_BYTES, start - position))
    text = last.text[start - last.start :]
    text += last.stream.read(max(0, stop - start - len(text)))
    _thread.cursor = _Cursor(version, last.stream, start, text)
    return bytes(text[: stop - start])
