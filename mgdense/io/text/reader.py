"""Reads a text table. Each piece is parsed by whichever worker needs its rows."""

from __future__ import annotations

import csv
import io
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mgdense.errors import InvalidDataError, Remedy
from mgdense.expr.dtypes import HostArray
from mgdense.expr.rounding import suspects
from mgdense.io.common.columns import excluding, numbered
from mgdense.io.common.tables import TableSource
from mgdense.io.text import records
from mgdense.io.text.cells import (
    FALSE,
    MISSING,
    TRUE,
    is_number,
    quoted_field,
    separator_in,
    ungrouped,
)
from mgdense.io.text.dialect import COMMENT, Dialect, undecodable
from mgdense.io.text.numbers import Notation, check_large, converted, fits, may_be_changed
from mgdense.layout import Region, Shape

_PADDED_MISSING = [
    *MISSING,
    *(f"{a}{cell}{b}" for cell in MISSING for a, b in ("  ", (" ", ""), ("", " "))),
]
_NO_NUMBER = "is not a number"
_UNCLOSED = "a quote is not closed, or line ends are mixed"


class Piece(NamedTuple):
    extent: records.Extent
    line: int
    """The lines before it."""
    gaps: bool
    """Whether it has blank lines, comments or empty rows."""
    total_lines: tuple[int, ...] = ()
    """The lines, counted within it, that start a row of totals."""


@dataclass(frozen=True)
class TextSource(TableSource):
    dialect: Dialect
    notation: Notation
    fields: tuple[int, ...]
    width: int
    """The number of columns, without the empty ones that trailing delimiters make."""
    empty_row: bytes
    """What replaces a row with no value: delimiters, which give NaN, or nothing."""
    pieces_at: tuple[Piece, ...]
    exact: bool
    """Whether no integer may be rounded, since no type was asked for."""

    kind = "a text table"

    @property
    def _is_wide(self) -> bool:
        return len(self.dialect.names) >= self.tuning.wide_text_columns

    def fill(self, region: Region, out: HostArray) -> None:
        rows, columns = (*region, range(1))[:2]
        group, wanted = bisect_right(self.edges, rows[0]) - 1, [self.fields[j] for j in columns]
        if self._is_wide or self.notation.thousands:
            with self._text(group, wanted) as text:
                cells = self._cells(group, text, wanted)
                values = converted(cells, wanted, self.notation, self.dtype)
            values = values[rows[0] - self.edges[group] :: rows.step]
            out[...] = values[: len(rows)].reshape(out.shape)
        else:
            super().fill(region, out)
        if self.dtype.kind == "f" and (large := suspects(out)) is not None:
            flags = large if self.exact else np.isinf(out)
            if doubtful := [*compress(wanted, np.ravel(flags.any(axis=0)))]:
                self._check_large(group, doubtful)

    def _check_large(self, group: int, columns: list[int]) -> None:
        with self._text(group, []) as text:
            if not may_be_changed(text, self.notation, self.dialect.delimiter):
                return
        cells, path = self.raw_cells(group, columns), self.path
        for n, j in enumerate(columns):
            own = cells[n :: len(columns)]
            check_large(own, self.notation, path, self.dialect.names[j], self.exact)

    def decode(self, group: int, columns: range) -> pa.Table:
        wanted, own = [self.fields[j] for j in columns], pa.from_numpy_dtype(self.dtype)
        kinds = {j: pa.bool_() if j in self.notation.truths else own for j in wanted}
        with self._text(group, wanted) as text:
            table = self._parsed(group, text, kinds).select([str(j) for j in wanted])
            if self.dtype.kind != "f" and any(column.null_count for column in table.columns):
                raise pa.ArrowInvalid(f"{self.dtype} cannot hold a missing value")
        return table

    def words(self, group: int) -> pa.ChunkedArray:
        with self._text(group, []) as text:
            cells = self._cells(group, text, [self.fields[0]]).cast(pa.string())
        return pa.chunked_array([pc.utf8_trim_whitespace(cells)])

    def verbatim(self, group: int, columns: list[int]) -> pa.Table:
        """Columns of the file as they are written. Only an empty cell with no quotes is null."""
        with self._text(group, []) as text:
            table = self._parsed(group, text, dict.fromkeys(columns, pa.string()), verbatim=True)
        return table.select([str(j) for j in columns])

    def raw_cells(self, group: int, columns: list[int]) -> pa.Array:
        """The columns' cells as text, row after row, with invalid bytes replaced."""
        with self._text(group, []) as text:
            valid = text.decode(errors="replace").encode()
            return self._cells(group, valid, columns).cast(pa.string())

    @contextmanager
    def _text(self, group: int, numeric: list[int]) -> Iterator[bytes]:
        """A piece's rows. What PyArrow refuses in them becomes an error with its line."""
        piece, dialect = self.pieces_at[group], self.dialect
        text = raw = records.text_of(self.version, dialect, piece.extent)
        if piece.gaps or piece.total_lines:
            text = records.Records(raw, dialect).cleaned(self.empty_row, piece.total_lines)
        try:
            yield text
        except pa.ArrowInvalid as error:
            if "invalid utf8" in str(error).lower():
                where = UnicodeError(f"after line {piece.line}")
                raise undecodable(self.path, where) from None
            raise self._fault(raw, piece, numeric, str(error)) from None

    def _cells(self, group: int, text: bytes, wanted: list[int]) -> pa.Array:
        """The bytes of these columns, row after row."""
        height, count = self.edges[group + 1] - self.edges[group], len(self.dialect.names)
        rows = np.arange(height)[:, None]
        if not self._is_wide:
            table = self._parsed(group, text, dict.fromkeys(wanted, pa.binary()))
            cells = pa.concat_arrays([chunk for j in wanted for chunk in table[str(j)].chunks])
            return cells.take((rows + height * np.arange(len(wanted))).ravel())
        if len(cells := _all_cells(text, self.dialect.delimiter, count)) != height * count:
            raise pa.ArrowInvalid(_UNCLOSED)
        spare = cells.take((rows * count + np.arange(self.width, count)).ravel())
        if set(spare.unique().to_pylist()) - {cell.encode() for cell in _PADDED_MISSING}:
            raise pa.ArrowInvalid("a row has a value beyond the last column")
        return cells.take((rows * count + wanted).ravel())

    def _parsed(
        self, group: int, text: bytes, kinds: dict[int, pa.DataType], verbatim: bool = False
    ) -> pa.Table:
        dialect = self.dialect
        types = {str(j): pa.null() for j in range(self.width, len(dialect.names)) if not verbatim}
        types |= {str(j): kind for j, kind in kinds.items()}
        convert = pyarrow.csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            null_values=[""] if verbatim else _PADDED_MISSING,
            strings_can_be_null=verbatim,
            quoted_strings_can_be_null=not verbatim,
            true_values=[*TRUE, "1"],
            false_values=[*FALSE, "0"],
            decimal_point=self.notation.decimal,
        )
        shape = self.edges[group + 1] - self.edges[group], len(dialect.names)
        return _table(text, shape, convert, delimiter=dialect.delimiter)

    def _fault(self, text: bytes, piece: Piece, wanted: list[int], cause: str) -> InvalidDataError:
        """Finds the line that PyArrow refused, by reading the piece again slowly."""
        path, names, delimiter = self.path, self.dialect.names, self.dialect.delimiter
        lines = io.StringIO(text.decode(errors="replace"), newline="")
        line = piece.line
        for cells in (reader := csv.reader(lines, delimiter=delimiter)):
            comment = self.dialect.comments and COMMENT.match(delimiter.join(cells))
            if comment or reader.line_num - 1 in piece.total_lines or not "".join(cells).strip():
                continue
            where = f"{path}, line {line + reader.line_num}"
            if len(cells) != len(names) or "".join(cells[self.width :]).strip():
                return InvalidDataError(
                    f"{where}: {len(cells)} fields, split at {delimiter!r}, where the table has "
                    f"{self.width}",
                    Remedy("mend the line, or give {delimiter} or {skip_rows}"),
                )
            if bad := [j for j in wanted if not self._readable(cells[j], j)]:
                fault, *remedies = self._diagnose(cell := cells[bad[0]], bad)
                if line + reader.line_num == 1 and len(bad) < len(self.fields):
                    remedies.append("if it is a title, give {skip_rows}")
                return InvalidDataError(
                    f"{where}, column {names[bad[0]]!r}: {cell[:60]!r} {fault}",
                    *remedies,
                    code="not_numeric" if fault == _NO_NUMBER else None,
                )
        return InvalidDataError(f"{path}, after line {line}: {cause}")

    def _readable(self, cell: str, column: int) -> bool:
        if cell in _PADDED_MISSING:
            return self.dtype.kind == "f"
        if column in self.notation.truths:
            return cell in (*TRUE, *FALSE, "0", "1")
        cell = ungrouped(cell, self.notation.thousands)
        if self.dtype.kind != "f":
            return fits(cell.strip(), self.dtype)
        return is_number(cell, self.notation.decimal)

    def _diagnose(self, cell: str, bad: list[int]) -> list[Any]:
        """What is wrong with the first of a row's `bad` cells, followed by the remedies."""
        decimal, thousands, _ = self.notation
        if (mark := separator_in(cell)) and mark != thousands:
            advice = "give {thousands}" + ", or {decimal}" * is_number(cell)
            return ["has groups of digits", Remedy(advice, thousands=mark, decimal=mark)]
        if self.dtype.kind != "f":
            as_reals = Remedy("give {dtype}", dtype="float64")
            return [f"does not fit {self.dtype}", as_reals, "mend it"]
        if is_number(cell) and not is_number(cell, decimal):
            return [f"lacks the decimal mark {decimal!r}", "mend it, or give {decimal}"]
        if self.width == 1:
            return [_NO_NUMBER, "mend it, or give {skip_rows} to pass a title"]
        if len(bad) == len(self.fields) > 1:
            return [_NO_NUMBER, "nor is the rest of its row, so mend it, or give {skip_rows}"]
        return [_NO_NUMBER, "mend it", excluding(*(self.dialect.names[j] for j in bad))]


def _all_cells(text: bytes, delimiter: str, width: int) -> pa.Array:
    """Every cell, row after row, as one column: PyArrow spends kilobytes on each that it has."""
    text = text.replace(b"\r\r\n", b"\n")  # as Python's csv writes on Windows by mistake
    codes = np.frombuffer(text, np.uint8).copy()
    ends = np.flatnonzero((codes == ord(delimiter)) | (codes == ord("\n")))
    if b'"' in text:
        fields = quoted_field(delimiter).finditer(text)
        edges = np.fromiter((edge for field in fields for edge in field.span()), np.int64)
        ends = ends[np.searchsorted(edges, ends, "right") % 2 == 0]
    last = np.flatnonzero(codes[ends] == ord("\n"))
    if not np.array_equal(last, np.arange(width - 1, len(ends), width)):
        raise pa.ArrowInvalid(f"a row does not have {width} fields")
    codes[ends] = ord("\n")
    convert = pyarrow.csv.ConvertOptions(column_types={"0": pa.binary()})
    table = _table(codes, (len(ends), 1), convert, delimiter=delimiter, ignore_empty_lines=False)
    return table[0].combine_chunks()


def _table(text: bytes | HostArray, shape: Shape, convert: Any, **parse: Any) -> pa.Table:
    table = pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(text)),
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=len(text) + 1, column_names=numbered(shape[1])
        ),
        pyarrow.csv.ParseOptions(newlines_in_values=True, **parse),
        convert,
    )
    if len(table) != shape[0]:
        raise pa.ArrowInvalid(_UNCLOSED)
    return table
