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
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mgdense.backends.loading import reader_count
from mgdense.errors import ShapeError
from mgdense.expr.dtypes import TYPES, DType, HostArray
from mgdense.io.draft import Prepared, Request
from mgdense.io.selection import numbered
from mgdense.io.source import row_strips
from mgdense.io.text.axis import TELLING_ROWS, may_be_names
from mgdense.io.text.cells import escaped
from mgdense.io.text.packing import is_tsv
from mgdense.layout import Box, Order, by_rows

_BATCH = 1 << 16  # values that become text together


@dataclass(frozen=True)
class TextSink:
    path: Path
    names: tuple[str, ...]
    dtype: DType
    delimiter: str
    header: bool
    n_blocks: int
    order: Order = "C"

    def pieces(self, box: Box, most: int) -> list[Box]:
        return row_strips(box, most)

    def write(self, block: int, pieces: Iterable[tuple[Box, HostArray]]) -> None:
        with (
            self._part(block).open("wb") as file,
            ThreadPoolExecutor(reader_count(None)) as pool,
        ):
            for _, values in pieces:
                flat = np.ravel(values)
                starts = range(0, flat.size, _BATCH)
                file.writelines(pool.map(partial(self._text, flat), starts))

    def _text(self, flat: HostArray, start: int) -> Any:
        """From one long column, since PyArrow spends kilobytes on each column of a table."""
        values = flat[start : start + _BATCH].astype(self.dtype, copy=False)
        ends_row = np.arange(start + 1, start + 1 + len(values)) % len(self.names) == 0
        marks = pc.if_else(pa.array(ends_row), "\n", self.delimiter)
        cells = pc.binary_join_element_wise(pa.array(values).cast(pa.string()), marks, "")
        return pc.binary_join(pa.ListArray.from_arrays([0, len(cells)], cells), "")[0].as_buffer()

    def join(self) -> None:
        parts = list(map(self._part, range(self.n_blocks)))
        with fileinput.FileInput(parts, encoding="ascii") as lines:
            rows = [line.strip().split(self.delimiter) for line in islice(lines, 1 + TELLING_ROWS)]
        header = io.StringIO()
        if self.header or may_be_names(rows[0], rows[1:]):
            style: Any = {"lineterminator": "\n", "quoting": csv.QUOTE_ALL}
            csv.writer(header, delimiter=self.delimiter, **style).writerow(self.names)
        with self.path.open("wb") as whole:
            whole.write(header.getvalue().encode())
            for path in parts:
                with path.open("rb") as part:
                    shutil.copyfileobj(part, whole, 1 << 22)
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
    dtype = TYPES[request.dtype].accumulator
    names = request.columns or plain
    if names == plain and not all(layout.shape):  # with no rows, only a header gives the width
        names = tuple(f"x{j}" for j in plain)
    sink = TextSink(
        request.path,
        tuple(map(escaped, names)),
        dtype,
        "\t" if is_tsv(request.target) else ",",
        names != plain,
        layout.n_blocks,
    )
    return Prepared(sink, layout, sink.join)
