"""Opens a text table: which of its columns and rows are data, and where each piece lies."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from mgdense.errors import InvalidDataError, Remedy
from mgdense.expr.dtypes import HostArray
from mgdense.io.common.columns import Schema, numbered
from mgdense.io.common.requests import ReadRequest
from mgdense.io.common.source import library_errors
from mgdense.io.storage.paths import codec_of
from mgdense.io.storage.versions import FileVersion
from mgdense.io.text import records, totals
from mgdense.io.text.cells import MISSING, Row, is_value, is_word
from mgdense.io.text.dialect import Dialect, Options, examine
from mgdense.io.text.header import COMPARED_ROWS, ambiguous_header
from mgdense.io.text.numbers import notation_of, type_of
from mgdense.io.text.reader import Piece, TextSource

# "None" is a common name for a class.
MISSING_LABELS = (*(cell for cell in MISSING if cell != "None"), "nan", "NaN")
_CHECKED_ROWS = 20
_SPARK_PART = re.compile(r"part-\d{5}-")  # an empty last column there holds nulls


def read_schema(version: FileVersion, request: ReadRequest) -> Schema:
    schema, _, _, rows = _examined(version.path, request)
    texts = {j for row in rows[:COMPARED_ROWS] for j, x in enumerate(row.cells) if is_word(x)}
    types = tuple("text" if j in texts else "float64" for j in range(len(schema.columns)))
    return replace(schema, types=types)


def open_source(version: FileVersion, request: ReadRequest) -> TextSource:
    """Opens the file with the same rows for numbers, labels and keys, so that they line up."""
    path, selection, dtype = version.path, request.selection, request.dtype
    schema, options, dialect, rows = _examined(path, request)
    names, fields = dialect.names, selection.among(schema)
    if dialect.has_header and 0 in dialect.nameless and 0 in fields and selection.columns is None:
        raise InvalidDataError(
            f"{path}: the first column has no name, as for the row labels of pandas or R",
            Remedy("leave it out with {exclude:exclude=0}", exclude=[names[0]]),
            "keep it by listing it in {columns}",
        )
    if request.purpose != "numbers":  # no number is read, so the decimal mark is in no doubt
        options = replace(options, decimal=options.decimal_mark or ".")
    notation = notation_of(path, rows, fields, dialect, options)
    extents, counts = _counted(version, dialect, request)
    lines = list(accumulate((count.lines for count in counts), initial=dialect.preamble))
    keeps_empty = options.empty_rows == "nan"
    heights = [count.rows - count.empty * (not keeps_empty) for count in counts]
    is_named = names != numbered(len(names)) and not selection.vector
    source = TextSource(
        version,
        shape=(sum(heights), len(fields))[: 2 - selection.vector],
        dtype=type_of(rows, fields, notation, dtype),
        order="C",
        columns=tuple(names[j] for j in fields) if is_named else None,
        edges=tuple(accumulate(heights, initial=0)),
        dialect=dialect,
        notation=notation,
        fields=tuple(fields),
        width=len(schema.columns),
        empty_row=((dialect.delimiter * (len(names) - 1) or '""') + "\n").encode() * keeps_empty,
        pieces_at=tuple(map(Piece, extents, lines, (count.has_gaps for count in counts))),
        exact=dtype is None,
        skipped_rows=sum(count.rows for count in counts) - sum(heights),
        tuning=request.tuning,
    )
    last, tally = records.last_rows(dialect, lines, counts), partial(_tally, source, request)
    summaries = totals.summary_lines(path, rows, last, tally, dialect, options.totals)
    if options.empty_rows is None:
        end = max((row.line for row in last if row.line not in summaries), default=-1)
        _check_no_gap(path, lines, counts, end if summaries else lines[-1])
    source = _without_totals(source, summaries, lines)
    rows = [row for row in rows if row.line not in summaries]
    if request.purpose == "labels" and "header" not in request.options:
        _check_first_label(source, rows)
    cells = (x.cells[j] for x in rows[:_CHECKED_ROWS] for j in source.fields if j < len(x.cells))
    if request.purpose == "numbers" and source.edges[-1] and not all(map(is_value, cells)):
        # Parsed here, a column of text fails at the call, and once instead of on every worker.
        row = np.empty((1, len(source.fields)), source.dtype)
        source.fill((range(1), range(len(source.fields))), row)
    return source


def _check_first_label(source: TextSource, rows: list[Row]) -> None:
    """Refuses a first label that no other row has, since it may be the column's name."""
    for j in source.fields[:1] if rows and not source.dialect.has_header else ():
        first, *later = ("".join(row.cells[j : j + 1]).strip() for row in rows)
        if later and is_word(first) and first not in later:
            raise ambiguous_header(source.path, rows[0].line, f"holds the only {first[:60]!r}")


def _examined(path: Path, request: ReadRequest) -> tuple[Schema, Options, Dialect, list[Row]]:
    """What the first lines show, with no types in the schema, and the first rows of data."""
    options = Options(**request.options)
    with library_errors(path, TextSource.kind):
        dialect, rows = examine(path, options)
        if request.purpose == "labels" and not _has_column_of_values(rows):
            if options.header is None:
                raise ambiguous_header(path, 0, "starts a table with no column of numbers")
            # Nothing tells a title from a label, nor spaces in a label from delimiters.
            tab = "\t" if dialect.delimiter == " " else None
            defaults: dict[str, Any] = {"skip_rows": 0, "delimiter": tab}
            options = Options(**defaults | request.options)
            dialect, rows = examine(path, options)
    width = len(dialect.names)
    while rows and width > 1 and width - 1 in dialect.nameless and not _SPARK_PART.match(path.name):
        if any("".join(row.cells[width - 1 :]).strip() for row in rows):
            break
        width -= 1
    index = dialect.names[:1] if dialect.row_names else ()
    return Schema(path, dialect.names[:width], (), index), options, dialect, rows


def _has_column_of_values(rows: list[Row]) -> bool:
    return any(
        not any(map(is_word, cells)) and any(cell.strip() not in MISSING for cell in cells)
        for cells in zip_longest(*(row.cells for row in rows), fillvalue="")
    )


def _counted(
    version: FileVersion, dialect: Dialect, request: ReadRequest
) -> tuple[list[records.Extent], list[records.Counts]]:
    """The pieces and their counts. Pieces whose boundary lies between quotes are joined."""
    count, size = partial(records.count_piece, version, dialect), request.tuning.text_piece_bytes
    if codec_of(version.path):
        scan = partial(records.scan, version, dialect)
        ((extents, counts),) = request.map(scan, [size])
    else:
        counts = request.map(count, extents := records.extents(version.path, dialect, size))
    joined, inside = list[records.Extent](), False
    for extent, found in zip(extents, counts, strict=True):
        joined.append((joined.pop()[0], extent[1]) if inside else extent)
        inside ^= found.odd_quotes
    # An odd quote in the whole file is a stray one, such as an inch mark.
    if inside or joined == extents:
        return extents, counts
    return joined, request.map(count, joined)


def _tally(source: TextSource, request: ReadRequest, columns: list[int]) -> HostArray:
    groups = [n for n, start in enumerate(source.edges[:-1]) if start < source.edges[n + 1]]
    return np.asarray(np.sum(request.map(partial(_tally_piece, source, columns), groups), axis=0))


def _tally_piece(source: TextSource, columns: list[int], group: int) -> HostArray:
    source.version.check()
    return totals.column_totals(source.raw_cells(group, columns), len(columns))


def _check_no_gap(path: Path, lines: list[int], counts: list[records.Counts], end: int) -> None:
    """Refuses an empty row above the line `end`. Later ones only set the totals apart."""
    for line, count in zip(lines, counts, strict=False):
        if count.empty and line + count.first_empty < end:
            raise InvalidDataError(
                f"{path}, line {line + count.first_empty + 1} has no value, so it may be a gap "
                "or missing values",
                Remedy("settle it with {empty_rows}", empty_rows=("skip", "nan")),
            )


def _without_totals(source: TextSource, summaries: frozenset[int], lines: list[int]) -> TextSource:
    pieces = tuple(
        piece._replace(total_lines=tuple(n - top for n in summaries if top <= n < end))
        for piece, (top, end) in zip(source.pieces_at, pairwise(lines), strict=True)
    )
    gone = accumulate((len(piece.total_lines) for piece in pieces), initial=0)
    edges = tuple(edge - count for edge, count in zip(source.edges, gone, strict=True))
    shape, count = (edges[-1], *source.shape[1:]), source.skipped_rows + len(summaries)
    return replace(source, shape=shape, edges=edges, pieces_at=pieces, skipped_rows=count)
