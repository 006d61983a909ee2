"""Cuts a text file into pieces of whole records, and counts them without parsing a number."""

from __future__ import annotations

import os
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mgdense.io.source import Stamp
from mgdense.io.text.dialect import Dialect, undecodable, unpadded

PIECE_BYTES = 8 << 20
_QUOTE = ord('"')


class Extent(NamedTuple):
    """The lines that start within these bytes."""

    start: int
    stop: int


class Census(NamedTuple):
    lines: int
    rows: int
    """Records that are not blank lines."""
    empty: int
    """Those of them with no value: only delimiters or, in a single column, a blank line."""
    first_empty: int
    odd_quotes: bool
    gaps: int


def extents(path: Path, dialect: Dialect) -> list[Extent]:
    size = path.stat().st_size
    if "\n".encode(dialect.encoding) not in (b"\n", b"\xef\xbb\xbf\n"):  # such as UTF-16
        return [Extent(0, size)]
    start = 0
    with path.open(encoding="latin-1", newline=dialect.newline) as file:
        for _ in range(dialect.preamble):
            start += len(file.readline())
    # The first piece holds the whole preamble.
    return [
        Extent(*pair)
        for pair in pairwise([0, *range(start + PIECE_BYTES, size, PIECE_BYTES), size])
    ]


def text_of(path: Path, dialect: Dialect, extent: Extent) -> bytes:
    """The piece's lines of data as UTF-8, each ended by a line feed."""
    newline = dialect.newline.encode()
    with path.open("rb") as file:
        start, stop = (_line_start(file.fileno(), offset, newline) for offset in extent)
        file.seek(start)
        text = file.read(stop - start)
    if dialect.encoding != "utf-8":
        try:
            text = text.decode(dialect.encoding).encode()
        except UnicodeError as error:
            raise undecodable(path, error) from None
    if newline != b"\n":
        text = text.replace(newline, b"\n")
    if dialect.delimiter == " ":
        text = unpadded(text.decode("latin-1")).encode("latin-1")
    if not start:
        *skipped, text = text.removeprefix(b"\xef\xbb\xbf").split(b"\n", dialect.preamble)
        text = text if len(skipped) == dialect.preamble else b""
    return text if text.endswith(b"\n") or not text else text + b"\n"


def _line_start(descriptor: int, offset: int, newline: bytes) -> int:
    size = os.fstat(descriptor).st_size
    while 0 < offset < size:
        if (found := (ahead := os.pread(descriptor, 1 << 16, offset - 1)).find(newline)) >= 0:
            return offset + found
        offset += len(ahead)
    return min(offset, size)


class Records:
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
        self._count, single = len(ends), len(dialect.names) == 1
        self.blank: list[tuple[int, int]] = []
        self.empty: list[tuple[int, int]] = []
        spaces = b" \t\r\n".replace(dialect.delimiter.encode(), b"\t" * single)
        filler = spaces + dialect.delimiter.encode()
        suspects = np.isin(codes[starts], list(filler))
        for start, end in zip(starts[suspects].tolist(), ends[suspects].tolist(), strict=True):
            if not (line := text[start:end]).strip(filler):
                (self.empty if line.strip(spaces) else self.blank).append((start, end + 1))
        if single:  # where a missing value is a blank line, unless nothing follows
            last = len(text.rstrip())
            self.empty = [span for span in self.blank if span[0] < last]
            self.blank = [span for span in self.blank if span[0] >= last]

    def census(self) -> Census:
        first = int(np.searchsorted(self._line_ends, self.empty[0][0])) if self.empty else 0
        rows = self._count - len(self.blank)
        return Census(
            len(self._line_ends), rows, len(self.empty), first, self._odd_quotes, len(self.blank)
        )

    def cleaned(self, empty_row: bytes) -> bytes:
        """The text with no blank line, and with `empty_row` for each row that has no value."""
        changes = sorted(
            [*((span, b"") for span in self.blank), *((span, empty_row) for span in self.empty)]
        )
        parts, done = list[bytes](), 0
        for (start, stop), replacement in changes:
            parts += (self._text[done:start], replacement)
            done = stop
        return b"".join([*parts, self._text[done:]])


def census(stamp: Stamp, dialect: Dialect, extent: Extent) -> Census:
    stamp.check()
    return Records(text_of(stamp.path, dialect, extent), dialect).census()
