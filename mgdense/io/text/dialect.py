"""Settles from a file's first lines how its table is written, or says which option would."""

from __future__ import annotations

import codecs
import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from mgdense.errors import InvalidDataError
from mgdense.io.selection import numbered
from mgdense.io.text.cells import FALSE, TRUE, is_number, is_word, unescaped

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 400, 1 << 20
_SNIFFED_LINES, _SNIFFED_CHARACTERS = 9, 2000
# Commas and spaces come last, since they also occur inside numbers and names.
_DELIMITERS = ["\t", ";", "|", ",", " "]


@dataclass(frozen=True)
class Options:
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    encoding: str | None = None
    empty_rows: str | None = None

    def __post_init__(self) -> None:
        allowed = {"decimal": (".", ","), "empty_rows": ("skip", "nan")}
        for name, values in allowed.items():
            if getattr(self, name) not in (None, *values):
                raise InvalidDataError(
                    f"{name} must be one of {values}, got {getattr(self, name)!r}"
                )
        if not isinstance(self.header, bool | None):
            raise TypeError(f"header must be True or False, got {self.header!r}; see skip_rows")
        if self.delimiter is not None and not re.fullmatch(
            r'[^\w".+\-\r\n\x80-\U0010ffff]', self.delimiter
        ):
            raise InvalidDataError(
                f"delimiter must be one character such as ';', got {self.delimiter!r}"
            )
        if self.skip_rows is not None and (
            not hasattr(self.skip_rows, "__index__") or self.skip_rows < 0
        ):
            raise InvalidDataError(f"skip_rows must be a count of lines, got {self.skip_rows!r}")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InvalidDataError(f"there is no encoding {self.encoding!r}") from None


@dataclass(frozen=True)
class Dialect:
    encoding: str
    delimiter: str
    newline: str
    preamble: int
    """The lines before the first row of data."""
    names: tuple[str, ...]
    named: bool


class Row(NamedTuple):
    line: int
    """The lines before this one."""
    cells: list[str]


def undecodable(path: Path, error: UnicodeError) -> InvalidDataError:
    return InvalidDataError(
        f"{path} is not text in the expected encoding ({error}); name its own with encoding= "
        "(--encoding), such as 'cp1252' or 'utf-16'"
    )


def examine(path: Path, options: Options) -> tuple[Dialect, list[Row]]:
    """The dialect, and the first rows of data."""
    encoding, skipped = codecs.lookup(options.encoding or "utf-8").name, options.skip_rows or 0
    lines = _sample(path, encoding, skipped)
    delimiter = options.delimiter or (
        "\t" if path.suffix.lower() == ".tsv" and "\t" in "".join(lines) else _sniffed(lines)
    )
    reader = csv.reader(lines, delimiter=delimiter)
    rows, start = [], skipped
    for cells in reader:
        if lines[start - skipped].strip():
            rows.append(Row(start, cells))
        start = skipped + reader.line_num
    filled = [row for row in rows if "".join(row.cells).strip()]
    if not filled:
        raise InvalidDataError(f"{path} holds no table{f' after {skipped} lines' * bool(skipped)}")
    width = Counter(len(row.cells) for row in filled[::-1]).most_common(1)[0][0]
    titles = 0 if options.skip_rows is not None else _title_count(filled, width)
    first, *rest = filled[titles:]
    named = options.header
    if named is None:
        named = _is_header(
            path, first, rest, [line for line in lines[first.line - skipped :] if line.strip()]
        )
    if titles and not named:
        raise InvalidDataError(
            f"{path}: line {filled[0].line + 1} is a title or a header with too few names; settle "
            f"it with skip_rows={first.line} (--skip-rows), or with delimiter= and decimal="
        )
    names = numbered(len(first.cells))
    if named:
        # NumPy's savetxt writes its header as a comment.
        cells = [first.cells[0].removeprefix("# "), *first.cells[1:]]
        names = tuple(unescaped(cell.strip(" ")) or str(j) for j, cell in enumerate(cells))
    data = [row for row in rows if row.line > first.line] if named else rows
    preamble = data[0].line if data else start
    newline = "\r" if lines[0].endswith("\r") else "\n"
    return Dialect(
        encoding, delimiter, newline, preamble, names, names != numbered(len(names))
    ), data


def _sample(path: Path, encoding: str, skipped: int) -> list[str]:
    lines, size = [], 0
    try:
        with path.open(encoding=encoding, newline="") as file:
            for number, line in enumerate(file):
                if "\0" in line:
                    raise UnicodeError("it holds NUL characters")
                if number >= skipped:
                    lines.append(line if number else line.removeprefix("\ufeff"))
                    size += len(line)
                if len(lines) >= _SAMPLE_LINES or (
                    size > _SAMPLE_CHARACTERS and len(lines) > _SNIFFED_LINES
                ):
                    break
    except UnicodeError as error:
        raise undecodable(path, error) from None
    return lines


def _sniffed(lines: list[str]) -> str:
    """A line at a time, so that a title or a short row does not spoil the answer."""
    sniffer, votes = csv.Sniffer(), Counter[str]()
    sniffer.preferred = _DELIMITERS
    for line in [line.strip(" \r\n") for line in lines if line.strip()][: -_SNIFFED_LINES - 1 : -1]:
        found = "\t"  # which no cell of a single column holds
        with suppress(csv.Error):
            found = sniffer.sniff(line[:_SNIFFED_CHARACTERS], "".join(_DELIMITERS)).delimiter
        votes[found] += 1 if found in line else 0.01  # type: ignore[assignment]
    return max(votes, key=votes.__getitem__, default=",")


def _title_count(rows: list[Row], width: int) -> int:
    """Leading rows that start with a word, and have too few cells to be a header."""
    for count, (row, following) in enumerate(pairwise(rows)):
        used = [cell for cell in row.cells if cell.strip()]
        short = len(row.cells) < width or (
            len(used) == 1 and not any(map(is_number, following.cells))
        )
        if not (short and is_word(used[0])) or (width == 1 and not is_word(following.cells[0])):
            return count
    return len(rows) - 1


def _is_header(path: Path, first: Row, rest: list[Row], lines: list[str]) -> bool:
    # Only the columns that hold numbers further down can tell.
    worded = {j for row in rest[:1] for j, cell in enumerate(row.cells) if is_word(cell)}
    telling = [cell for j, cell in enumerate(first.cells) if j not in worded] or first.cells
    words, numbers = any(map(is_word, telling)), any(map(is_number, telling))
    if words and not numbers:
        return True
    if (
        lines[0].count('"') >= 2 * len(first.cells)
        and '"' not in "".join(lines[1:2])
        and (rest or words)
    ):
        return True
    counts = tuple(first.cells) == numbered(len(first.cells)) and len(first.cells) > 1
    like_pandas = counts and not all(
        x.lstrip("-").isdecimal() for row in rest[:1] for x in row.cells
    )
    if words or like_pandas:
        odd = next(filter(is_word, telling), None)
        why = f"holds numbers and the word {odd!r}" if odd else "counts the columns"
        raise InvalidDataError(
            f"{path}: line {first.line + 1} {why}, so it may be names or data; "
            "settle it with header=True or False (--header, --no-header)"
        )
    return False


def decimal_mark(path: Path, rows: list[Row], columns: list[int], delimiter: str) -> str:
    cells = [
        (row.line, row.cells[j].strip()) for row in rows for j in columns if j < len(row.cells)
    ]
    marked = {
        mark: [(line, cell) for line, cell in cells if mark in cell and is_number(cell)]
        for mark in ".,"
    }
    mark = "," if len(marked[","]) > len(marked["."]) else "."
    grouped = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
    doubtful = marked[mark] and (mark == "," or delimiter == ";")
    if doubtful and all(grouped.fullmatch(cell) for _, cell in marked[mark]):
        line, cell = marked[mark][0]
        raise InvalidDataError(
            f"{path}: in {cell!r} on line {line + 1}, {mark!r} may mark decimals or thousands; "
            f"give decimal={mark!r} (--decimal), or save the file with no thousands separator"
        )
    return mark


def truth_columns(rows: list[Row], columns: list[int]) -> frozenset[int]:
    words = {*TRUE, *FALSE}
    return frozenset(
        j for row in rows for j in columns if j < len(row.cells) and row.cells[j] in words
    )
