"""How a text table writes its values, and the conversion of cells that PyArrow cannot parse."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mgdense.errors import InvalidDataError, Remedy
from mgdense.expr.dtypes import FLOAT64, INT64, DType, HostArray
from mgdense.expr.rounding import is_rounded, out_of_range, would_round
from mgdense.io.text.cells import ALIKE, FALSE, MISSING, TRUE, Row, grouped, is_number, ungrouped
from mgdense.io.text.dialect import Dialect, Options

_INTEGER = re.compile(r"-?[0-9]{1,19}")
_ONE_GROUP = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class Notation(NamedTuple):
    decimal: str
    thousands: str | None
    truths: frozenset[int]
    """The columns of True and False."""


def notation_of(
    path: Path, rows: list[Row], columns: list[int], dialect: Dialect, options: Options
) -> Notation:
    words = {*TRUE, *FALSE}
    truths = frozenset(j for _, j, cell in _cells(rows, columns, None) if cell in words)
    decimal = options.decimal_mark or _decimal_mark(path, rows, columns, dialect, options.thousands)
    return Notation(decimal, options.thousands, truths)


def _decimal_mark(
    path: Path, rows: list[Row], columns: list[int], dialect: Dialect, thousands: str | None
) -> str:
    counts, certain, examples = Counter[str](), set[str](), dict[str, tuple[int, str]]()
    for line, _, cell in _cells(rows, columns, thousands):
        if (mark := "," if "," in cell else ".") in cell and is_number(cell):
            counts[mark] += 1
            examples.setdefault(mark, (line, cell))
            if mark not in certain and not _ONE_GROUP.fullmatch(cell):
                certain.add(mark)
    mark = "," if counts[","] > counts["."] else "."
    # R writes no thousands separator.
    doubtful = (mark == "," or dialect.delimiter == ";") and not (thousands or dialect.row_names)
    if doubtful and counts[mark] and mark not in certain:
        line, cell = examples[mark]
        raise InvalidDataError(
            f"{path}: in {cell!r} on line {line + 1}, {mark!r} may mark decimals or thousands",
            Remedy("give {decimal} or {thousands}", decimal=mark, thousands=mark),
        )
    return mark


def type_of(rows: list[Row], columns: list[int], notation: Notation, asked: DType | None) -> DType:
    """With none asked for, int64 if these rows hold only integers and float64 would round one."""
    if asked is not None:
        return asked if asked.kind == "i" else FLOAT64
    cells = [cell for _, _, cell in _cells(rows, columns, notation.thousands)]
    is_long = any(len(x) > 15 and fits(x, INT64) and is_rounded(x) for x in cells)
    return INT64 if is_long and all(fits(x, INT64) for x in cells) else FLOAT64


def fits(cell: str, dtype: DType) -> bool:
    limits = np.iinfo(dtype)
    return bool(_INTEGER.fullmatch(cell)) and limits.min <= int(cell) <= limits.max


def may_be_changed(text: bytes, notation: Notation, delimiter: str) -> bool:
    """Whether `check_large` may refuse a cell. It spares "inf" and "1e30" a second parse."""
    long = rf"(^|[^\d{notation.decimal.replace(delimiter, '')}])\d{{16}}"
    found = pc.match_substring_regex(pa.scalar(text), rf"{long}|[eE]\+?\d{{3}}")
    return bool(notation.thousands or found.as_py())


def check_large(cells: pa.Array, notation: Notation, path: Path, name: str, exact: bool) -> None:
    """Refuses a number that float64 makes infinite and, if `exact`, an integer that it rounds."""
    text = _bare(cells, notation)
    for cell in text.filter(pc.match_substring_regex(text, r"[eE]\+?\d{3}|\d{200}")).to_pylist():
        if np.isinf(float(cell)):
            raise out_of_range(path, name, cell, FLOAT64)
    has_reals = pc.any(pc.match_substring_regex(text, r"\.|\d[eE]")).as_py()
    long = text.filter(pc.match_substring_regex(text, r"^[-+]?\d{16,}(\.0*)?$")) if exact else ()
    for cell in map(str, long):
        is_padded = Decimal(cell) == Decimal(repr(float(cell)))  # as some programs print a float
        if is_rounded(cell) and not (is_padded and (has_reals or abs(float(cell)) > 2**64)):
            as_integers = Remedy("read columns of only integers with {dtype}", dtype="int64")
            raise would_round(path, name, cell, as_integers)


def _cells(
    rows: list[Row], columns: list[int], thousands: str | None
) -> Iterator[tuple[int, int, str]]:
    for row in rows:
        for j in columns:
            if j < len(row.cells):
                yield row.line, j, ungrouped(row.cells[j].strip(), thousands)


def _bare(cells: pa.Array, notation: Notation) -> pa.Array:
    text = pc.ascii_trim(cells.cast(pa.string()), " \t")
    text = pc.if_else(pc.is_in(text, pa.array(MISSING)), None, text)
    if notation.thousands:
        # Only between groups of digits, so that 1,5 does not become 15.
        is_grouped = pc.match_substring_regex(text, f"^{grouped(notation.thousands).pattern}$")
        bare = text
        for mark in ALIKE[notation.thousands]:
            bare = pc.replace_substring(bare, mark, "")
        text = pc.if_else(is_grouped, bare, text)
    if notation.decimal != ".":
        if pc.any(pc.match_substring(text, ".")).as_py():
            raise pa.ArrowInvalid("a number has the other decimal mark")
        text = pc.replace_substring(text, notation.decimal, ".")
    return text


def converted(cells: pa.Array, columns: list[int], notation: Notation, dtype: DType) -> HostArray:
    """The matrix whose rows `cells` holds one after another. A bad cell is an ArrowInvalid."""
    text = _bare(cells, notation)
    if notation.truths:
        truth = np.tile([j in notation.truths for j in columns], len(text) // len(columns))
        for words, digit in ((TRUE, "1"), (FALSE, "0")):
            text = pc.if_else(pc.and_(truth, pc.is_in(text, pa.array(words))), digit, text)
    if dtype.kind != "f" and text.null_count:
        raise pa.ArrowInvalid(f"{dtype} cannot hold a missing value")
    values = text.cast(pa.from_numpy_dtype(dtype)).to_numpy(zero_copy_only=False)
    return np.asarray(values).reshape(-1, len(columns))
