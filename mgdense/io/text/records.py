"""Cuts a text file into pieces of whole records, and counts them without parsing a number."""

from __future__ import annotations

import csv
import os
import threading
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mgdense.io.common.source import library_errors
from mgdense.io.storage.paths import codec_of
from mgdense.io.storage.versions import FileVersion
from mgdense.io.text.cells import Row, with_doubled_quotes
from mgdense.io.text.dialect import COMMENT, Dialect, open_text, undecodable, unpadded

_TAIL_ROWS, _TAIL_BYTES = 10, 4096
_QUOTE = ord('"')
_SKIPPED_BYTES = 4 << 20
_thread = threading.local()

Extent = tuple[int, int]
"""A piece: the lines that start between these two byte offsets."""


class Counts(NamedTuple):
    lines: int
    rows: int
    """Records that are not blank lines."""
    empty: int
    """Those of them with no value: only delimiters or, in a single column, a blank line."""
    first_empty: int
    odd_quotes: bool
    has_gaps: bool
    tail: list[tuple[int, bytes]]
    """The line and the start of each of the last rows with a value."""


def _can_be_cut(dialect: Dialect) -> bool:
    """Whether the bytes can be cut at line feeds, which those of UTF-16 cannot."""
    return "\n".encode(dialect.encoding) in (b"\n", b"\xef\xbb\xbf\n")


def extents(path: Path, dialect: Dialect, piece_bytes: int) -> list[Extent]:
    size = path.stat().st_size
    if not _can_be_cut(dialect):
        return [(0, size)]
    start = 0
    with path.open(encoding="latin-1", newline=dialect.newline) as file:
        for _ in range(dialect.preamble):
            start += len(file.readline())
    # The first piece holds the whole preamble.
    cuts = range(start + piece_bytes, size, piece_bytes)
    return list(pairwise([0, *cuts, size]))


def scan(version: FileVersion, dialect: Dialect, size: int) -> tuple[list[Extent], list[Counts]]:
    """Cuts and counts a compressed file in one pass. Its extents are in the decompressed text."""
    version.check()
    newline, cuts = dialect.newline.encode(), _can_be_cut(dialect)
    found, counts, start, held, ended = list[Extent](), list[Counts](), 0, bytearray(), False
    with library_errors(version.path, "compressed text"), open_text(version.path) as stream:
        while not ended:
            held += (more := stream.read(size))
            ended = not more
            cut = len(held) if ended else held.rfind(newline) + 1
            if ended or (cuts and cut and (start or held.count(newline) > dialect.preamble)):
                text = _normalized(version.path, dialect, bytes(held[:cut]), first=not start)
                counts.append(Records(text, dialect).count())
                found.append((start, start := start + cut))
                del held[:cut]
    return found, counts


def text_of(version: FileVersion, dialect: Dialect, extent: Extent) -> bytes:
    if codec_of(path := version.path):
        return _normalized(path, dialect, _decompressed(version, *extent), first=not extent[0])
    newline = dialect.newline.encode()
    with path.open("rb") as file:
        start, stop = (_line_start(file.fileno(), offset, newline) for offset in extent)
        file.seek(start)
        return _normalized(path, dialect, file.read(stop - start), first=not start)


class _Cursor(NamedTuple):
    version: FileVersion
    stream: Any
    start: int = 0
    text: bytes = b""
    """The last piece, which a check of its values may ask for again."""


def _decompressed(version: FileVersion, start: int, stop: int) -> bytes:
    """Part of a compressed file's text. Each thread goes on from where its last piece ended."""
    last, _thread.cursor = getattr(_thread, "cursor", None), None
    if last is None or last.version is not version or last.start > start:
        last = _Cursor(version, open_text(version.path))
    for position in range(last.start + len(last.text), start, _SKIPPED_BYTES):
        last.stream.read(min(_SKIPPED_BYTES, start - position))
    text = last.text[start - last.start :]
    text += last.stream.read(max(0, stop - start - len(text)))
    _thread.cursor = _Cursor(version, last.stream, start, text)
    return bytes(text[: stop - start])


def _normalized(path: Path, dialect: Dialect, text: bytes, *, first: bool) -> bytes:
    """A piece's lines of data as UTF-8, each ended by a line feed."""
    newline = dialect.newline.encode()
    if dialect.encoding != "utf-8":
        try:
            text = text.decode(dialect.encoding).encode()
        except UnicodeError as error:
            raise undecodable(path, error) from None
    if newline != b"\n":
        text = text.replace(newline, b"\n")
    if dialect.delimiter == " ":
        text = unpadded(text.decode("latin-1")).encode("latin-1")
    if first:
        *skipped, text = text.removeprefix(b"\xef\xbb\xbf").split(b"\n", dialect.preamble)
        text = text if len(skipped) == dialect.preamble else b""
    text = with_doubled_quotes(text, dialect.delimiter)
    return text if text.endswith(b"\n") or not text else text + b"\n"


def _line_start(descriptor: int, offset: int, newline: bytes) -> int:
    size = os.fstat(descriptor).st_size
    while 0 < offset < size:
        if (found := (ahead := os.pread(descriptor, 1 << 16, offset - 1)).find(newline)) >= 0:
            return offset + found
        offset += len(ahead)
    return min(offset, size)


class Records:
    """Where the records of a piece start and end, and which of them have no value."""

    def __init__(self, text: bytes, dialect: Dialect) -> None:
        self._text, codes = text, np.frombuffer(text, np.uint8)
        ends = self._line_ends = np.flatnonzero(codes == ord("\n"))
        quotes = np.flatnonzero(codes == _QUOTE) if _QUOTE in text else ends[:0]
        self._odd_quotes = bool(len(quotes) % 2)
        # A quote that starts no field, such as an inch mark, is only a character.
        opens = len(quotes) and chr(codes[quotes[0] - 1]) in ("\n", dialect.delimiter)
        if opens and not self._odd_quotes:
            ends = ends[np.searchsorted(quotes, ends) % 2 == 0]
        starts = np.r_[0, ends + 1][:-1]
        self._starts, self._ends, single = starts, ends, len(dialect.names) == 1
        self.blank: list[tuple[int, int]] = []
        self.empty: list[tuple[int, int]] = []
        spaces = b" \t\r\n".replace(dialect.delimiter.encode(), b"\t" * single)
        filler = spaces + dialect.delimiter.encode()
        suspects = np.isin(codes[starts], list(filler))
        for start, end in zip(starts[suspects].tolist(), ends[suspects].tolist(), strict=True):
            if not (line := text[start:end]).strip(filler):
                is_row = single or line.strip(spaces)  # a single column's null is a blank line
                (self.empty if is_row else self.blank).append((start, end + 1))
        for row in np.flatnonzero(codes[starts] == ord("#")).tolist() if dialect.comments else ():
            if COMMENT.match(text[starts[row] : ends[row]].decode("latin-1")):
                self.blank.append((int(starts[row]), int(ends[row]) + 1))

    def _line(self, offset: int) -> int:
        return int(np.searchsorted(self._line_ends, offset))

    def count(self) -> Counts:
        valueless = [start for start, _ in (*self.blank, *self.empty)]
        last = np.flatnonzero(~np.isin(self._starts, valueless))[-_TAIL_ROWS:]
        spans = zip(self._starts[last].tolist(), self._ends[last].tolist(), strict=True)
        return Counts(
            len(self._line_ends),
            len(self._ends) - len(self.blank),
            len(self.empty),
            self._line(self.empty[0][0]) if self.empty else 0,
            self._odd_quotes,
            bool(valueless),
            [(self._line(a), self._text[a : min(b, a + _TAIL_BYTES)]) for a, b in spans],
        )

    def cleaned(self, empty_row: bytes, total_lines: tuple[int, ...]) -> bytes:
        """Drops blank lines and `total_lines`, and puts `empty_row` for each row with no value."""
        rows = np.searchsorted(self._ends, self._line_ends[list(total_lines)])
        gone = zip(self._starts[rows].tolist(), (self._ends[rows] + 1).tolist(), strict=True)
        changes = sorted(
            [*((x, b"") for x in (*self.blank, *gone)), *((x, empty_row) for x in self.empty)]
        )
        parts, done = list[bytes](), 0
        for (start, stop), replacement in changes:
            parts += (self._text[done:start], replacement)
            done = stop
        return b"".join([*parts, self._text[done:]])


def count_piece(version: FileVersion, dialect: Dialect, extent: Extent) -> Counts:
    version.check()
    return Records(text_of(version, dialect, extent), dialect).count()


def last_rows(dialect: Dialect, lines: list[int], counts: list[Counts]) -> list[Row]:
    """The file's last rows, each without a cell that was cut. `lines` has each piece's first."""
    tail = [(top + n, x) for top, count in zip(lines, counts, strict=False) for n, x in count.tail]
    rows = []
    for line, text in tail[-_TAIL_ROWS:]:
        record = " ".join(text.decode(errors="replace").splitlines())
        cells = next(csv.reader([record], delimiter=dialect.delimiter))
        whole = cells[:-1] if len(text) == _TAIL_BYTES else cells
        rows.append(Row(line, line + 1, whole or [""], quoted=False))
    return rows
