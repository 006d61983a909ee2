"""Reads a text table. Each piece is parsed by whichever worker needs its rows."""

from __future__ import annotations

import csv
import io
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mgdense.errors import InvalidDataError
from mgdense.expr.dtypes import FLOAT64, DType
from mgdense.io.selection import Selection, how_to_exclude, numbered, too_many_digits
from mgdense.io.source import Stamp, library_errors
from mgdense.io.tables import TableSource
from mgdense.io.text import records
from mgdense.io.text.cells import FALSE, MISSING, TRUE, Row, is_number, is_word
from mgdense.io.text.dialect import Dialect, examine, undecodable
from mgdense.io.text.numbers import decimal_mark, rounded_integer, truth_columns
from mgdense.io.text.options import Options
from mgdense.runtime.base import Runtime

_PADDED_MISSING = [
    *MISSING,
    *(f"{a}{cell}{b}" for cell in MISSING for a, b in ("  ", (" ", ""), ("", " "))),
]
_CHECKED_ROWS = 20


@dataclass(frozen=True)
class TextSource(TableSource):
    dialect: Dialect
    decimal: str
    fields: tuple[int, ...]
    truths: frozenset[int]
    width: int
    """The columns before any that only delimiters at the ends of lines make."""
    empty_row: bytes
    pieces_at: tuple[tuple[records.Extent, int, bool], ...]
    """Each piece's bytes, the lines before it, and whether it has blank lines or empty rows."""

    kind = "a text table"

    def decode(self, group: int, columns: range) -> pa.Table:
        wanted, own = [self.fields[j] for j in columns], pa.from_numpy_dtype(self.dtype)
        table = self._parsed(group, {j: pa.bool_() if j in self.truths else own for j in wanted})
        return table.select([str(j) for j in wanted])

    def words(self, group: int) -> pa.ChunkedArray:
        return pc.utf8_trim_whitespace(self._parsed(group, {self.fields[0]: pa.string()})[0])

    def _parsed(self, group: int, kinds: dict[int, pa.DataType]) -> pa.Table:
        (extent, line, gaps), dialect = self.pieces_at[group], self.dialect
        raw = records.text_of(self.stamp.path, dialect, extent)
        text = records.Records(raw, dialect).cleaned(self.empty_row) if gaps else raw
        wanted = [j for j, kind in kinds.items() if kind != pa.string()]
        types = {str(j): kind for j, kind in kinds.items()}
        types |= {str(j): pa.null() for j in range(self.width, len(dialect.names))}
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=len(text) + 1,
                    column_names=numbered(len(dialect.names)),
                ),
                pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=_PADDED_MISSING,
                    true_values=[*TRUE, "1"],
                    false_values=[*FALSE, "0"],
                    decimal_point=self.decimal,
                ),
            )
        except pa.ArrowInvalid as error:
            if "invalid UTF8" in str(error):
                raise undecodable(self.stamp.path, UnicodeError(f"after line {line}")) from None
            raise self._fault(raw, line, wanted, str(error)) from None
        if len(table) != self.edges[group + 1] - self.edges[group]:
            raise self._fault(raw, line, wanted, "a quote is not closed, or line ends are mixed")
        if self.dtype.kind != "f" and any(table[str(j)].null_count for j in wanted):
            raise self._fault(raw, line, wanted, f"{self.dtype} cannot hold a missing value")
        return table

    def _fault(self, text: bytes, line: int, wanted: list[int], otherwise: str) -> InvalidDataError:
        """PyArrow does not say where, so the piece is read again slowly."""
        path, names, delimiter = self.stamp.path, self.dialect.names, self.dialect.delimiter
        lines = io.StringIO(text.decode(errors="replace"), newline="")
        for cells in (reader := csv.reader(lines, delimiter=delimiter)):
            if not "".join(cells).strip():
                continue
            place = f"{path}, line {line + reader.line_num}"
            if len(cells) != len(names) or "".join(cells[self.width :]).strip():
                return InvalidDataError(
                    f"{place}: {len(cells)} fields, split at {delimiter!r}, where the table has "
                    f"{self.width}; mend the line, or give delimiter= or "
                    "skip_rows= (--delimiter, --skip-rows)"
                )
            if bad := [j for j in wanted if not self._readable(cells[j], j)]:
                top = "; if it is a title, give skip_rows= (--skip-rows)"
                may_be_title = line + reader.line_num == 1 and len(bad) < len(self.fields)
                return InvalidDataError(
                    f"{place}, column {names[bad[0]]!r}: {cells[bad[0]][:60]!r} "
                    f"{self._advice(cells[bad[0]], bad)}{top * may_be_title}"
                )
        return InvalidDataError(f"{path}, after line {line}: {otherwise}")

    def _readable(self, cell: str, column: int) -> bool:
        if cell in _PADDED_MISSING:
            return self.dtype.kind == "f"
        if column in self.truths:
            return cell in (*TRUE, *FALSE, "0", "1")
        return (
            is_number(cell, self.decimal)
            if self.dtype.kind == "f"
            else cell.strip().lstrip("-").isdecimal()
        )

    def _advice(self, cell: str, bad: list[int]) -> str:
        if self.dtype.kind != "f":
            return f"does not fit {self.dtype}; leave dtype= out"
        if is_number(cell) and not is_number(cell, self.decimal):
            return f"lacks the decimal mark {self.decimal!r}; mend it, or give decimal= (--decimal)"
        if self.width == 1:
            return "is not a number; mend it, or give skip_rows= (--skip-rows) to pass a title"
        if len(bad) == len(self.fields) > 1:
            return "is not a number, nor is the rest of its row; mend it, or give skip_rows="
        names = [self.dialect.names[j] for j in bad]
        return f"is not a number; mend it, or {how_to_exclude(*names)}"


def open_source(
    stamp: Stamp, selection: Selection, runtime: Runtime, dtype: DType | None, **given: Any
) -> TextSource:
    source, rows = source_and_sample(stamp, selection, runtime, dtype, given)
    first = (row.cells for row in rows[:_CHECKED_ROWS])
    if any(is_word(cells[j]) for cells in first for j in source.fields if j < len(cells)):
        # Parsed here, a column of text fails at the call, and once instead of on every worker.
        source.decode(source.edges.count(0) - 1, range(len(source.fields)))
    return source


def source_and_sample(
    stamp: Stamp, selection: Selection, runtime: Runtime, dtype: DType | None, given: dict[str, Any]
) -> tuple[TextSource, list[Row]]:
    path, options = stamp.path, Options(**given)
    with library_errors(path, TextSource.kind):
        dialect, rows = examine(path, options)
    names, width = dialect.names, len(dialect.names)
    while rows and width > 1 and width - 1 in dialect.nameless:
        if any("".join(row.cells[width - 1 :]).strip() for row in rows):
            break
        width -= 1
    fields = selection.among(names[:width], path)
    if dialect.indexed and 0 in fields and selection.columns is None:
        raise InvalidDataError(
            f"{path}: the first column has no name, as for the row labels of pandas or R; "
            f"leave it out with exclude=0 (--exclude {names[0]!r}), "
            "or keep it by listing it in columns="
        )
    if dtype is None and (found := rounded_integer(rows, fields)):
        raise too_many_digits(path, names[found[0]], found[1])
    decimal = options.decimal or decimal_mark(path, rows, fields, dialect.delimiter)
    extents, counts = _counted(stamp, dialect, runtime)
    lines = list(accumulate((count.lines for count in counts), initial=dialect.preamble))
    for line, count in zip(lines, counts, strict=False):
        if count.empty and options.empty_rows is None:
            raise InvalidDataError(
                f"{path}, line {line + count.first_empty + 1} has no value, so it may be a gap "
                "or missing values; settle it with empty_rows='skip' or 'nan' (--empty-rows)"
            )
    keeps = options.empty_rows == "nan"
    edges = tuple(accumulate((x.rows - x.empty * (not keeps) for x in counts), initial=0))
    source = TextSource(
        stamp,
        (edges[-1], len(fields))[: 2 - selection.vector],
        dtype if dtype is not None and dtype.kind == "i" else FLOAT64,
        "C",
        tuple(names[j] for j in fields) if dialect.named and not selection.vector else None,
        edges,
        dialect,
        decimal,
        tuple(fields),
        truth_columns(rows, fields),
        width,
        (dialect.delimiter.join(['""'] * len(names)) + "\n").encode() * keeps,
        tuple(
            (x, line, bool(n.gaps + n.empty))
            for x, line, n in zip(extents, lines, counts, strict=False)
        ),
    )
    return source, rows


def _counted(
    stamp: Stamp, dialect: Dialect, runtime: Runtime
) -> tuple[list[records.Extent], list[records.Census]]:
    """The pieces and their counts. A cut that falls between quotes is taken back."""
    count, extents = partial(records.census, stamp, dialect), records.extents(stamp.path, dialect)
    counts, joined, inside = runtime.map(count, extents), list[records.Extent](), False
    for extent, found in zip(extents, counts, strict=True):
        joined.append(records.Extent(joined.pop().start, extent.stop) if inside else extent)
        inside ^= found.odd_quotes
    # An odd quote in the whole file is a stray one, such as an inch mark.
    if inside or joined == extents:
        return extents, counts
    return joined, runtime.map(count, joined)
