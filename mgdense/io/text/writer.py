"""Writes a text table: each worker its own rows, which one of them then joins."""

from __future__ import annotations

import csv
import fileinput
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
import pyarrow.csv

from mgdense.backends.loading import reader_count
from mgdense.errors import ShapeError
from mgdense.expr.dtypes import HostArray, accumulator
from mgdense.io.draft import Prepared, Request
from mgdense.io.selection import numbered
from mgdense.io.source import row_strips
from mgdense.io.tables import as_table
from mgdense.io.text.cells import escaped
from mgdense.io.text.heading import TELLING_ROWS, looks_numbered
from mgdense.layout import Box, Order, by_rows


@dataclass(frozen=True)
class TextSink:
    path: Path
    schema: pa.Schema
    delimiter: str
    header: bool
    n_blocks: int
    order: Order = "F"

    def pieces(self, box: Box, most: int) -> list[Box]:
        return row_strips(box, most)

    def write(self, block: int, pieces: Iterable[tuple[Box, HostArray]]) -> None:
        with (
            self._part(block).open("wb") as file,
            ThreadPoolExecutor(count := reader_count(None)) as pool,
        ):
            for _, values in pieces:
                file.writelines(pool.map(self._text, np.array_split(np.atleast_1d(values), count)))

    def _text(self, values: HostArray) -> Any:
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter=self.delimiter)
        pyarrow.csv.write_csv(
            as_table(values, self.schema), text := pa.BufferOutputStream(), options
        )
        return text.getvalue()

    def join(self) -> None:
        parts = list(map(self._part, range(self.n_blocks)))
        with fileinput.FileInput(parts, encoding="ascii") as lines:
            rows = [line.strip().split(self.delimiter) for line in islice(lines, 1 + TELLING_ROWS)]
        with self.path.open("w", encoding="utf-8", newline="") as whole:
            if self.header or looks_numbered(rows[0], rows[1:]):
                style: Any = {"lineterminator": "\n", "quoting": csv.QUOTE_ALL}
                csv.writer(whole, delimiter=self.delimiter, **style).writerow(self.schema.names)
            whole.flush()
            for path in parts:
                with path.open("rb") as part:
                    shutil.copyfileobj(part, whole.buffer, 1 << 22)
            whole.flush()
            os.fsync(whole.fileno())

    def _part(self, block: int) -> Path:
        return self.path.with_name(f"part-{block}")


def prepare(request: Request) -> Prepared:
    layout = by_rows(request.layout)
    plain = numbered((*layout.shape, 1, 1)[1])
    if not plain:
        raise ShapeError(f"a text table needs a column, got shape {layout.shape}; use .npy")
    # In 64 bits, since the shortest text for a float32 is another value when read as float64.
    kind = pa.from_numpy_dtype(accumulator(request.dtype))
    names = request.columns or plain
    if names == plain and not all(layout.shape):  # with no rows, only a header gives the width
        names = tuple(f"x{j}" for j in plain)
    schema = pa.schema([(escaped(name), kind) for name in names])
    delimiter = "\t" if request.target.suffix.lower() == ".tsv" else ","
    sink = TextSink(request.path, schema, delimiter, names != plain, layout.n_blocks)
    return Prepared(sink, layout, sink.join)
