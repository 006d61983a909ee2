"""Parses a table as one long column, since PyArrow spends kilobytes on each column it has."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mgdense.io.text.cells import quoted_field

UNCLOSED = "a quote is not closed, or line ends are mixed"


def all_cells(text: bytes, delimiter: str, width: int) -> pa.Array:
    """The text of every cell, row after row."""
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
    table = pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(codes)),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=["cell"]),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
        ),
        pyarrow.csv.ConvertOptions(column_types={"cell": pa.binary()}),
    )
    if len(table) != len(ends):
        raise pa.ArrowInvalid(UNCLOSED)
    return table[0].combine_chunks()
