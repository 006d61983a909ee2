"""Writes a text table: each worker its own rows, which one of them then joins."""

from __future__ import annotations

import csv
import fileinput
import io
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mgdense.backends.loading import reader_count
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.expr.dtypes import TYPES, HostArray
from mgdense.io.common.columns import column_names
from mgdense.io.common.requests import Prepared, WriteRequest
from mgdense.io.common.source import row_strips
from mgdense.io.common.tables import is_text, is_unnamed
from mgdense.io.storage.paths import is_tsv
from mgdense.io.text.cells import escaped
from mgdense.io.text.header import COMPARED_ROWS, looks_like_axis, looks_numbered
from mgdense.layout import Order, Region, as_slice, by_rows, spans

_WRITABLE = (pa.types.is_primitive, pa.types.is_decimal, pa.types.is_null, is_text)


@dataclass(frozen=True)
class TextSink:
    path: Path
    names: tuple[str, ...]
    delimiter: str
    header: bool
    n_blocks: int
    nulls: bool
    has_gaps: bool
    """Whether a cell may be empty."""
    batch_values: int
    order: Order = "C"

    def pieces(self, region: Region, most: int) -> list[Region]:
        return row_strips(region, most)

    def write(self, block: int, pieces: Iterable[tuple[Region, HostArray]]) -> None:
        with self._part(block).open("wb") as file, ThreadPoolExecutor(reader_count(None)) as pool:
            for _, values in pieces:
                width = len(self.names)
                members = values if isinstance(values, list) else [values.reshape(-1, width)]
                rows = spans(len(members[0]), self.batch_values // width)
                batches = ([x[as_slice(span)] for x in members] for span in rows)
                file.writelines(pool.map(self._text, batches))

    def _text(self, members: list[HostArray]) -> Any:
        lines = pc.binary_join_element_wise(*map(self._cells, members), self.delimiter)
        if self.has_gaps:  # readers would skip a row of nothing but delimiters
            is_blank = pc.equal(lines, blank := self.delimiter * (len(self.names) - 1))
            lines = pc.if_else(is_blank, f'""{blank}', lines)
        lines = pc.binary_join_element_wise(lines, "", "\n")
        return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()

    def _cells(self, matrix: Any) -> Any:
        """A matrix's rows as text, made as one column: PyArrow spends kilobytes on each."""
        if isinstance(matrix, pa.Array):  # keys, which are cells already
            return matrix
        # In 64 bits, since the shortest text for a float32 is another value when read as float64.
        wide = matrix.ravel().astype(TYPES[matrix.dtype].accumulator)
        texts = pa.array(wide, from_pandas=self.nulls).cast(pa.string())
        texts = texts.fill_null("") if self.nulls else texts
        starts = np.arange(0, matrix.size + 1, matrix.shape[1], dtype=np.int32)
        return pc.binary_join(pa.ListArray.from_arrays(starts, texts), self.delimiter)

    def join(self) -> None:
        parts = list(map(self._part, range(self.n_blocks)))
        header = io.StringIO()
        if self.header or self._starts_like_names(parts):
            style: Any = {"lineterminator": "\n", "quoting": csv.QUOTE_ALL}
            csv.writer(header, delimiter=self.delimiter, **style).writerow(self.names)
        with self.path.open("wb") as whole:
            whole.write(header.getvalue().encode())
            for path in parts:
                with path.open("rb") as part:
                    shutil.copyfileobj(part, whole, 1 << 22)
            whole.flush()
            os.fsync(whole.fileno())

    def _starts_like_names(self, parts: list[Path]) -> bool:
        with fileinput.FileInput(parts, encoding="ascii") as lines:
            rows = [line.strip().split(self.delimiter) for line in islice(lines, 1 + COMPARED_ROWS)]
        first, *below = rows
        return looks_numbered(first, below) or looks_like_axis(first, below, labelled=False)

    def _part(self, block: int) -> Path:
        return self.path.with_name(f"part-{block}")


def prepare(request: WriteRequest) -> Prepared:
    layout = by_rows(request.layout)
    plain = column_names(None, layout.shape)
    if not plain:
        raise ShapeError(f"a text table needs a column, got shape {layout.shape}; use .npy")
    names = request.columns or plain
    if names == plain and not all(layout.shape):  # with no rows, only a header gives the width
        names = tuple(f"x{j}" for j in plain)
    if any(map(is_unnamed, request.types[:1])):
        names = ("", *names[1:])
    keys = [kind for kind in request.types if isinstance(kind, pa.Field)]
    for field in keys:
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if kind != pa.uuid() and not any(test(kind) for test in _WRITABLE):
            fault = f"the column {field.name!r} holds {field.type}, which a text file cannot"
            raise InvalidDataError(fault, "write Parquet")
    sink = TextSink(
        request.path,
        tuple(map(escaped, names)),
        "\t" if is_tsv(request.target) else ",",
        names != plain or bool(request.types) or request.nulls,
        layout.n_blocks,
        request.nulls,
        request.nulls or bool(keys),
        request.tuning.text_batch_values,
    )
    return Prepared(sink, layout, sink.join)
