"""Works out from a file's first lines how its table is laid out."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from mgdense.errors import InvalidDataError, Remedy
from mgdense.io.common.columns import numbered
from mgdense.io.storage.paths import codec_of, is_tsv
from mgdense.io.text.cells import (
    ALIKE,
    Row,
    is_any_number,
    is_word,
    unescaped,
    ungrouped,
    with_doubled_quotes,
)
from mgdense.io.text.header import is_header, is_short_header, names_columns, title_count

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 400, 1 << 20
_SNIFFED_LINES, _SNIFFED_CHARACTERS = 9, 2000
# Commas and spaces come last, since they also occur inside numbers and names.
_DELIMITERS = ["\t", ";", "|", ",", " "]
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_ROW_NAME = re.compile(r'"[^"]*" [^ ,;|\t]')
COMMENT = re.compile(r"#+(?: |\r*$)")
_VALUE = r'"?([-+]?\.?\d|(nan|NaN|NA)\b)'
_LEADING_VALUE, _LATER_VALUE = re.compile(rf" *{_VALUE}"), re.compile(rf"[,;|\t]{_VALUE}")
_DELIMITER = re.compile(r'[^\w".+\-\r\n\x80-\U0010ffff]')


@dataclass(frozen=True)
class Options:
    """What the user says of how a table is written. None leaves it to the first lines."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    encoding: str | None = None
    empty_rows: str | None = None
    thousands: str | None = None
    totals: str | None = None

    @property
    def decimal_mark(self) -> str | None:
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")

    def __post_init__(self) -> None:
        allowed = {
            "decimal": (".", ","),
            "empty_rows": ("skip", "nan"),
            "totals": ("skip", "keep"),
            "thousands": (*ALIKE,),
        }
        for name, values in allowed.items():
            if (given := getattr(self, name)) not in (None, *values):
                raise InvalidDataError(f"{name} must be one of {values}, got {given!r}")
        if self.thousands is not None and self.thousands == self.decimal:
            raise InvalidDataError(f"decimal and thousands must differ, got {self.decimal!r} twice")
        if not isinstance(self.header, bool | None):
            raise TypeError(f"header must be True or False, got {self.header!r}; see skip_rows")
        if (mark := self.delimiter) is not None and not _DELIMITER.fullmatch(mark):
            raise InvalidDataError(f"delimiter must be one character such as ';', got {mark!r}")
        if (lines := self.skip_rows) is not None and (not hasattr(lines, "__index__") or lines < 0):
            raise InvalidDataError(f"skip_rows must be a count of lines, got {lines!r}")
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
    nameless: frozenset[int]
    """The columns that the header gives no name."""
    has_header: bool
    row_names: bool
    """Whether the first column is certain to be row labels: R puts them in quotes."""
    comments: bool
    """Whether a line that starts with "# " cannot be a row."""
    quoted: bool
    """Whether the header is in quotes, as `mg.write` puts it above rows that are all data."""


def open_text(path: Path) -> Any:
    """The file's text as a stream of bytes, decompressed if its suffix says so."""
    return pa.input_stream(path, compression=codec_of(path))


def undecodable(path: Path, error: UnicodeError) -> InvalidDataError:
    return InvalidDataError(
        f"{path} is not text in the expected encoding ({error})",
        Remedy("name its own with {encoding}, such as 'cp1252' or 'utf-16'"),
    )


def unpadded(text: str) -> str:
    """Columns that were aligned with spaces, with one space between them."""
    return re.sub(r"(?m)^ +| +(?=[ \r\n]|\Z)", "", text)


def examine(path: Path, options: Options) -> tuple[Dialect, list[Row]]:
    """The dialect, and the first rows of data."""
    encoding, skipped = codecs.lookup(options.encoding or "utf-8").name, options.skip_rows or 0
    lines, newline = _sample(path, encoding, skipped)
    body = _uncommented(lines)
    tabbed = is_tsv(path) and "\t" in "".join(body)
    delimiter = options.delimiter or ("\t" if tabbed else _delimiter(body, options))
    if not (rows := _rows(body, delimiter, skipped)):
        raise InvalidDataError(f"{path} holds no table{f' after {skipped} lines' * bool(skipped)}")
    # NumPy's savetxt writes its header as comments, of which the last may be the names.
    comments = [
        row
        for number, line in enumerate(lines)
        if (mark := COMMENT.match(line)) and not body[number].strip()
        for row in _rows([line[mark.end() :]], delimiter, skipped + number)
    ]
    first, rest, named = _find_header(path, rows, comments, delimiter, options)
    short = named and bool(rest) and is_short_header(first, rest, options.header)
    cells = [""] * short + first.cells
    names = numbered(len(cells))
    if named:
        bare = [cells[0].removeprefix("" if first.starts_quoted else "# "), *cells[1:]]
        given = [unescaped(cell.strip(" ")) for cell in bare]
        names = tuple(
            name or (f"Unnamed: {j}" if str(j) in given else str(j)) for j, name in enumerate(given)
        )
    blank = frozenset(j for j, cell in enumerate(cells) if not (named and cell.strip()))
    data = rest if named else [first, *rest]
    quoted_labels = first.quoted and len(cells) > 1 and all(row.starts_quoted for row in rest)
    above = [row.end for row in comments if row.line < first.line]
    return Dialect(
        encoding,
        delimiter,
        newline,
        preamble=first.end if named else max(above, default=skipped),
        names=names,
        nameless=blank,
        has_header=named,
        row_names=short or (named and 0 in blank and quoted_labels),
        comments=not any(is_word(row.cells[0]) for row in data),
        quoted=named and first.quoted,
    ), data


def _uncommented(lines: list[str]) -> list[str]:
    """Blanks out the comments. In a table with row labels, "# 1,2.5" is a row."""
    labelled = not any(map(_LEADING_VALUE.match, lines))
    body = [
        "\n" if COMMENT.match(line) and not (labelled and _LATER_VALUE.search(line)) else line
        for line in lines
    ]
    # A file of nothing but comments is a header with no rows.
    return body if any(map(str.strip, body)) else [COMMENT.sub("", x, count=1) for x in lines]


def _find_header(
    path: Path, rows: list[Row], comments: list[Row], delimiter: str, options: Options
) -> tuple[Row, list[Row], bool]:
    """The header or else the first row, the rows below it, and whether it is a header."""
    if is_short_header(rows[0], rows[1:], options.header):
        return rows[0], rows[1:], True
    titles = 0 if options.skip_rows is not None else title_count(rows)
    first, *rest = rows[titles:]
    named = options.header
    above = [row for row in comments if row.line < first.line]
    fits = above and len(above[-1].cells) == len(first.cells)
    if fits and named is not False and not names_columns(first, rest):
        return above[-1], [first, *rest], True
    if named is None or (titles and not any(map(is_word, first.cells[1:]))):
        named = is_header(path, first, rest)
    if titles and not named:
        raise _ambiguous_title(f"{path}: line {rows[0].line + 1}", first, delimiter)
    return first, rest, named


def _ambiguous_title(where: str, first: Row, delimiter: str) -> InvalidDataError:
    if delimiter == "," and len(first.cells) == 2 and first.cells[1].isdecimal():
        advice = "settle it with {decimal} or {skip_rows}, and any separator with {thousands}"
        return InvalidDataError(
            f"{where} names one column with a decimal comma, or is a title above two",
            Remedy(advice, decimal=",", skip_rows=first.line),
        )
    return InvalidDataError(
        f"{where} is a title, or a header with too few names when split at {delimiter!r}",
        Remedy("settle it with {delimiter} or {skip_rows}", skip_rows=first.line),
        Remedy("if it names one column, with {thousands}", thousands=delimiter)
        if is_any_number(delimiter.join(first.cells))
        else Remedy("if it lacks only a name for row labels, with {header}", header=True),
    )


def _rows(lines: list[str], delimiter: str, skipped: int) -> list[Row]:
    """Splits the lines into rows, and gives those that have any value."""
    lines = [*map(unpadded, lines)] if delimiter == " " else lines
    if any('\\"' in line for line in lines):
        # Lengths are kept, so the lines end where they did.
        text = io.StringIO(with_doubled_quotes("".join(lines).encode(), delimiter).decode(), "")
        lines = [text.read(len(line)) for line in lines]
    rows, start = [], 0
    for cells in (reader := csv.reader(lines, delimiter=delimiter)):
        if "".join(cells).strip():
            quoted = len(_QUOTED.findall("".join(lines[start : reader.line_num]))) == len(cells)
            opens = lines[start].startswith('"')
            rows.append(Row(skipped + start, skipped + reader.line_num, cells, quoted, opens))
        start = reader.line_num
    return rows


def _sample(path: Path, encoding: str, skipped: int) -> tuple[list[str], str]:
    """The first lines, and what ends them."""
    lines, size, count = [], 0, 0
    try:
        with io.TextIOWrapper(open_text(path), encoding, newline="") as file:
            start = file.read(_SAMPLE_CHARACTERS)
        if "\0" in start:
            raise UnicodeError("it holds NUL characters")
        newline = "\r" if "\r" in start and "\n" not in start else "\n"
        with io.TextIOWrapper(open_text(path), encoding, newline=newline) as file:
            for number, line in enumerate(islice(file, skipped, None), skipped):
                lines.append(line if number else line.removeprefix("\ufeff"))
                size, count = size + len(line), count + (not COMMENT.match(line))
                is_long = size > _SAMPLE_CHARACTERS and len(lines) > _SNIFFED_LINES
                if is_long or count == _SAMPLE_LINES:
                    break
    except UnicodeError as error:
        raise undecodable(path, error) from None
    return lines, newline


def _delimiter(lines: list[str], options: Options) -> str:
    found = _sniffed(lines, options.decimal_mark)
    if found == options.thousands:
        cells = [ungrouped(line.strip(), found) for line in lines]
        if not any(found in cell for cell in cells[found == " " :]):
            return "\t"  # a single column
    return found


def _sniffed(lines: list[str], decimal: str | None) -> str:
    """Guesses the delimiter line by line, so that a title or a short row is outvoted."""
    sniffer, votes = csv.Sniffer(), Counter[str]()
    sniffer.preferred = candidates = [mark for mark in _DELIMITERS if mark != decimal]
    filled = [line.strip(" \r\n")[:_SNIFFED_CHARACTERS] for line in lines if line.strip()]
    for line in filled[: -_SNIFFED_LINES - 1 : -1]:
        with suppress(csv.Error):
            votes[sniffer.sniff(line.replace('\\"', ""), "".join(candidates)).delimiter] += 1
    if decimal == "," and not votes and any('",' in line or ',"' in line for line in filled):
        return ","
    if filled[1:] and all(_ROW_NAME.match(line) for line in filled[1:]):
        return " "
    # A single column has no delimiter in most lines, and none of its cells holds a tab.
    found, count = (*votes.most_common(1), ("\t", 0))[0]
    if found not in "".join(filled[:1]) and all("," in line for line in filled) and decimal != ",":
        return ","  # the winner is part of a text column
    return found if found != " " or 2 * count > min(len(filled), _SNIFFED_LINES) else "\t"
