"""Settles from a file's first lines how its table is laid out."""

from __future__ import annotations

import codecs
import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from mgdense.errors import InvalidDataError
from mgdense.io.selection import numbered
from mgdense.io.text.cells import Row, is_word, unescaped
from mgdense.io.text.heading import is_header, title_count
from mgdense.io.text.options import Options

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 400, 1 << 20
_SNIFFED_LINES, _SNIFFED_CHARACTERS = 9, 2000
# Commas and spaces come last, since they also occur inside numbers and names.
_DELIMITERS = ["\t", ";", "|", ",", " "]
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


@dataclass(frozen=True)
class Dialect:
    encoding: str
    delimiter: str
    newline: str
    preamble: int
    """The lines before the first row of data."""
    names: tuple[str, ...]
    named: bool
    indexed: bool
    """Whether the header starts with an empty name, as above row labels."""
    nameless: frozenset[int]


def undecodable(path: Path, error: UnicodeError) -> InvalidDataError:
    return InvalidDataError(
        f"{path} is not text in the expected encoding ({error}); name its own with encoding= "
        "(--encoding), such as 'cp1252' or 'utf-16'"
    )


def unpadded(text: str) -> str:
    """Columns that were aligned with spaces, with one space between them."""
    return re.sub(r"(?m)^ +| +(?=[ \r\n]|\Z)", "", text)


def examine(path: Path, options: Options) -> tuple[Dialect, list[Row]]:
    """The dialect, and the first rows of data."""
    encoding, skipped = codecs.lookup(options.encoding or "utf-8").name, options.skip_rows or 0
    lines, newline = _sample(path, encoding, skipped)
    tabbed = path.suffix.lower() == ".tsv" and "\t" in "".join(lines)
    delimiter = options.delimiter or ("\t" if tabbed else _sniffed(lines, options.decimal))
    if not (rows := _rows(lines, delimiter, skipped)):
        raise InvalidDataError(f"{path} holds no table{f' after {skipped} lines' * bool(skipped)}")
    titles = 0 if options.skip_rows is not None else title_count(rows)
    first, *rest = rows[titles:]
    named = options.header
    if named is None or (titles and not any(map(is_word, first.cells[1:]))):
        named = is_header(path, first, rest)
    if titles and not named:
        if delimiter == "," and len(first.cells) == 2 and all(map(str.isdecimal, first.cells[1:])):
            raise InvalidDataError(
                f"{path}: line {rows[0].line + 1} names one column with a decimal comma, or is a "
                f"title above two; settle it with decimal=',' or skip_rows={first.line} "
                "(--decimal, --skip-rows)"
            )
        raise InvalidDataError(
            f"{path}: line {rows[0].line + 1} is a title, or a header with too few names when "
            f"split at {delimiter!r}; settle it with delimiter= or skip_rows={first.line} "
            "(--delimiter, --skip-rows)"
        )
    plain = names = numbered(len(first.cells))
    if named:
        given = [unescaped(cell.strip(" ")) for cell in first.cells]
        names = tuple(name or _stand_in(j, given) for j, name in enumerate(given))
    blank = frozenset(j for j, cell in enumerate(first.cells) if not (named and cell.strip()))
    preamble = first.end if named else skipped
    dialect = Dialect(
        encoding, delimiter, newline, preamble, names, names != plain, named and 0 in blank, blank
    )
    return dialect, rest if named else rows


def _stand_in(column: int, names: list[str]) -> str:
    """A name for a column that has none."""
    return f"Unnamed: {column}" if str(column) in names else str(column)


def _rows(lines: list[str], delimiter: str, skipped: int) -> list[Row]:
    """Those with any value."""
    # NumPy's savetxt writes its header as a comment.
    lines = [re.sub(r"^# (?=\D)", "", unpadded(x) if delimiter == " " else x) for x in lines]
    rows, start = [], 0
    for cells in (reader := csv.reader(lines, delimiter=delimiter)):
        if "".join(cells).strip():
            quoted = len(_QUOTED.findall("".join(lines[start : reader.line_num]))) == len(cells)
            rows.append(Row(skipped + start, skipped + reader.line_num, cells, quoted))
        start = reader.line_num
    return rows


def _sample(path: Path, encoding: str, skipped: int) -> tuple[list[str], str]:
    """The first lines, and what ends them."""
    lines, size = [], 0
    try:
        with path.open(encoding=encoding, newline="") as file:
            start = file.read(_SAMPLE_CHARACTERS)
        if "\0" in start:
            raise UnicodeError("it holds NUL characters")
        newline = "\r" if "\r" in start and "\n" not in start else "\n"
        with path.open(encoding=encoding, newline=newline) as file:
            for number, line in enumerate(islice(file, skipped, skipped + _SAMPLE_LINES), skipped):
                lines.append(line if number else line.removeprefix("\ufeff"))
                if (size := size + len(line)) > _SAMPLE_CHARACTERS and len(lines) > _SNIFFED_LINES:
                    break
    except UnicodeError as error:
        raise undecodable(path, error) from None
    return lines, newline


def _sniffed(lines: list[str], decimal: str | None) -> str:
    """A line at a time, so that a title or a short row does not spoil the answer."""
    sniffer, votes = csv.Sniffer(), Counter[str]()
    sniffer.preferred = candidates = [mark for mark in _DELIMITERS if mark != decimal]
    filled = [line.strip(" \r\n")[:_SNIFFED_CHARACTERS] for line in lines if line.strip()]
    for line in filled[: -_SNIFFED_LINES - 1 : -1]:
        with suppress(csv.Error):
            votes[sniffer.sniff(line, "".join(candidates)).delimiter] += 1
    if decimal == "," and not votes and any('",' in line or ',"' in line for line in filled):
        return ","
    # A single column has no delimiter in most lines, and none of its cells holds a tab.
    found, count = (*votes.most_common(1), ("\t", 0))[0]
    if found not in "".join(filled[:1]) and all("," in line for line in filled) and decimal != ",":
        return ","  # the winner is part of a text column
    return found if found != " " or 2 * count > min(len(filled), _SNIFFED_LINES) else "\t"
