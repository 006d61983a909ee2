"""Opens a text table: which of its columns and rows are data, and where each piece lies."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import DType, HostArray
from mgdense.io.common.columns import Selection
from mgdense.io.common.source import Stamp, library_errors
from mgdense.io.formats import codec_of
from mgdense.io.text import records, totals
from mgdense.io.text.cells import Row, is_value
from mgdense.io.text.dialect import Dialect, examine
from mgdense.io.text.numbers import notation_of, type_of
from mgdense.io.text.options import Options
from mgdense.io.text.reader import Piece, TextSource
from mgdense.runtime.base import Runtime

_CHECKED_ROWS = 20
_SPARK_PART = re.compile(r"part-\d{5}-")  # an empty last column there holds nulls


def open_source(
    stamp: Stamp, selection: Selection, runtime: Runtime, dtype: DType | None, **given: Any
) -> TextSource:
    source, rows = source_and_sample(stamp, selection, runtime, dtype, given)
    cells = (x.cells[j] for x in rows[:_CHECKED_ROWS] for j in source.fields if j < len(x.cells))
    if source.edges[-1] and not all(map(is_value, cells)):
        # Parsed here, a column of text fails at the call, and once instead of on every worker.
        row = np.empty((1, len(source.fields)), source.dtype)
        source.fill((range(1), range(len(source.fields))), row)
    return source


def source_and_sample(
    stamp: Stamp, selection: Selection, runtime: Runtime, dtype: DType | None, given: dict[str, Any]
) -> tuple[TextSource, list[Row]]:
    path, options = stamp.path, Options(**given)
    with library_errors(path, TextSource.kind):
        dialect, rows = examine(path, options)
    names, width = dialect.names, len(dialect.names)
    while rows and width > 1 and width - 1 in dialect.nameless and not _SPARK_PART.match(path.name):
        if any("".join(row.cells[width - 1 :]).strip() for row in rows):
            break
        width -= 1
    fields = _fields(path, dialect, selection, width)
    notation = notation_of(path, rows, fields, dialect, options)
    extents, counts = _counted(stamp, dialect, runtime)
    lines = list(accumulate((count.lines for count in counts), initial=dialect.preamble))
    pieces = tuple(
        Piece(extent, line, bool(count.gaps + count.empty))
        for extent, line, count in zip(extents, lines, counts, strict=False)
    )
    keeps = options.empty_rows == "nan"
    heights = [count.rows - count.empty * (not keeps) for count in counts]
    source = TextSource(
        stamp,
        (sum(heights), len(fields))[: 2 - selection.vector],
        type_of(rows, fields, notation, dtype),
        "C",
        tuple(names[j] for j in fields) if dialect.named and not selection.vector else None,
        tuple(accumulate(heights, initial=0)),
        dialect,
        notation,
        tuple(fields),
        width,
        ((dialect.delimiter * (len(names) - 1) or '""') + "\n").encode() * keeps,
        pieces,
        dtype is None,
        sum(count.rows for count in counts) - sum(heights),
    )
    last = _last_rows(dialect, lines, counts)
    tally = partial(_tally, source, runtime)
    summaries = totals.summary_lines(path, rows, last, tally, dialect, options.totals)
    if options.empty_rows is None:
        end = max((row.line for row in last if row.line not in summaries), default=-1)
        _check_no_gap(path, lines, counts, end if summaries else lines[-1])
    return _without(source, summaries, lines), [row for row in rows if row.line not in summaries]


def _fields(path: Path, dialect: Dialect, selection: Selection, width: int) -> list[int]:
    fields = selection.among(dialect.names[:width], path)
    if not dialect.indexed or 0 not in fields or selection.columns is not None:
        return fields
    if dialect.row_names:
        return fields[1:]
    raise InvalidDataError(
        f"{path}: the first column has no name, as for the row labels of pandas or R; "
        f"leave it out with exclude=0 (--exclude {dialect.names[0]!r}), "
        "or keep it by listing it in columns="
    )


def _counted(
    stamp: Stamp, dialect: Dialect, runtime: Runtime
) -> tuple[list[records.Extent], list[records.Census]]:
    """The pieces and their counts. A cut that falls between quotes is taken back."""
    count = partial(records.census, stamp, dialect)
    if codec_of(stamp.path):
        scan = partial(records.scan, stamp, dialect)
        ((extents, counts),) = runtime.map(scan, [records.PIECE_BYTES])
    else:
        counts = runtime.map(count, extents := records.extents(stamp.path, dialect))
    joined, inside = list[records.Extent](), False
    for extent, found in zip(extents, counts, strict=True):
        joined.append(records.Extent(joined.pop().start, extent.stop) if inside else extent)
        inside ^= found.odd_quotes
    # An odd quote in the whole file is a stray one, such as an inch mark.
    if inside or joined == extents:
        return extents, counts
    return joined, runtime.map(count, joined)


def _last_rows(dialect: Dialect, lines: list[int], counts: list[records.Census]) -> list[Row]:
    tail = [(n + own, x) for n, count in zip(lines, counts, strict=False) for own, x in count.tail]
    return [records.tail_row(*found, dialect) for found in tail[-records.TAIL_ROWS :]]


def _tally(source: TextSource, runtime: Runtime, columns: list[int]) -> HostArray:
    groups = [n for n, start in enumerate(source.edges[:-1]) if start < source.edges[n + 1]]
    return np.asarray(np.sum(runtime.map(partial(_tally_piece, source, columns), groups), axis=0))


def _tally_piece(source: TextSource, columns: list[int], group: int) -> HostArray:
    source.stamp.check()
    return totals.tallied(source.loose_cells(group, columns), len(columns))


def _check_no_gap(path: Path, lines: list[int], counts: list[records.Census], end: int) -> None:
    """Below `end`, empty rows only set the totals apart."""
    for line, count in zip(lines, counts, strict=False):
        if count.empty and line + count.first_empty < end:
            raise InvalidDataError(
                f"{path}, line {line + count.first_empty + 1} has no value, so it may be a gap "
                "or missing values; settle it with empty_rows='skip' or 'nan' (--empty-rows)"
            )


def _without(source: TextSource, summaries: frozenset[int], lines: list[int]) -> TextSource:
    if not summaries:
        return source
    pieces = tuple(
        piece._replace(left_out=tuple(n - piece.line for n in summaries if piece.line <= n < end))
        for piece, end in zip(source.pieces_at, lines[1:], strict=True)
    )
    gone = accumulate((len(piece.left_out) for piece in pieces), initial=0)
    edges = tuple(edge - count for edge, count in zip(source.edges, gone, strict=True))
    shape, count = (edges[-1], *source.shape[1:]), source.rows_left_out + len(summaries)
    return replace(source, shape=shape, edges=edges, pieces_at=pieces, rows_left_out=count)
