"""What Parquet and CSV share: Arrow columns to and from a matrix, and an index of row labels."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mgdense.expr.dtypes import HostArray, widened
from mgdense.io.common.columns import Schema
from mgdense.io.common.source import FileSource, cut_at
from mgdense.layout import Order, Region, as_slice, region_shape, spans, whole
from mgdense.ops.interop.frames import arrow_as

_TRANSPOSED = 1 << 17  # elements that stay in cache
UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_MARK, _NAMED, _UNNAMED = b"mgdense.index", b"named", b"unnamed"


@dataclass(frozen=True)
class TableSource(FileSource):
    edges: tuple[int, ...]
    """The first row of each group that is decoded together, and the end."""

    @property
    def piece_order(self) -> Order:
        return "F"

    def pieces(self, region: Region, most: int) -> list[Region]:
        across = whole(region_shape(region[1:]))
        return [(rows, *across) for rows in cut_at(region[0], self.edges)]

    def decode(self, group: int, columns: range) -> pa.Table:
        raise NotImplementedError

    def words(self, group: int) -> pa.ChunkedArray:
        """The first column as text."""
        raise NotImplementedError

    def fill(self, region: Region, out: HostArray) -> None:
        rows, cols = (*region, range(1), range(1))[:2]
        group = bisect_right(self.edges, rows[0]) - 1
        table = self.decode(group, cols).slice(rows[0] - self.edges[group], rows[-1] - rows[0] + 1)
        real = self.dtype.kind == "f"
        own = widened(self.dtype) if real else self.dtype  # Arrow has no NaN for a float16 null
        kind = pa.from_numpy_dtype(own) if own.kind != "b" else pa.uint8()
        if set(table.schema.types) != {kind} or not real:
            columns = [
                arrow_as(column, kind, self.path, name, self.may_round)
                for name, column in zip(table.column_names, table.columns, strict=True)
            ]
            table = pa.Table.from_arrays(columns, table.column_names)
        (batch,) = table.combine_chunks().to_batches()
        matrix = out[(..., *[None] * (2 - out.ndim))]
        by_rows = abs(matrix.strides[0]) > abs(matrix.strides[1])
        height = max(512, _TRANSPOSED // len(cols)) if by_rows else len(rows)
        for part in spans(len(rows), height):
            tensor = batch.slice(part.start * rows.step, len(part) * rows.step).to_tensor(
                null_to_nan=real, row_major=False
            )
            matrix[as_slice(part)] = tensor.to_numpy()[:: rows.step]


def type_name(kind: pa.DataType) -> str:
    """NumPy's name for a type of numbers, "text" for any of text, and otherwise Arrow's."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_floating(kind):
        return f"float{kind.bit_width}"
    return "text" if is_text(kind) else str(kind)


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return getattr(kind, "storage_type", kind) in (pa.string(), pa.large_string(), pa.string_view())


def as_table(values: HostArray | list[Any], schema: pa.Schema, nulls: bool) -> pa.Table:
    """From matrices and Arrow columns. With `nulls`, a matrix's NaN is null."""
    columns = []
    for x in values if isinstance(values, list) else [values]:
        if isinstance(x, pa.ChunkedArray):
            columns.append(x)
        else:
            own = x.T if x.ndim == 2 else x.reshape(1, -1)
            columns += (pa.array(y, from_pandas=nulls) for y in own)
    return pa.Table.from_arrays(columns, names=schema.names).cast(schema)


def index_names(parts: Collection[Schema]) -> list[str]:
    """The index of a table in parts. An unnamed one that some part lacks only numbers the rows."""
    counts = Counter(name for part in parts for name in part.index)
    return [x for x, n in counts.items() if n == len(parts) or not UNNAMED_INDEX.fullmatch(x)]


def marked(field: pa.Field, *, named: bool) -> pa.Field:
    """Marks a field as an index, so that it is written to stay out of the table's matrix."""
    return field.with_metadata({_MARK: _NAMED if named else _UNNAMED})


def is_unnamed(kind: object) -> bool:
    return isinstance(kind, pa.Field) and (kind.metadata or {}).get(_MARK) == _UNNAMED


def with_pandas_index(schema: pa.Schema) -> pa.Schema:
    """Adds pandas's metadata for the fields that are marked as an index."""
    if not (index := [field for field in schema if _MARK in (field.metadata or ())]):
        return schema
    # pandas takes each level's real type from its column.
    untyped = {"pandas_type": "object", "numpy_type": "object", "metadata": None}
    noted = {
        "index_columns": [field.name for field in index],
        "column_indexes": [],
        "columns": [
            {"name": None if is_unnamed(field) else field.name, "field_name": field.name, **untyped}
            for field in index
        ],
    }
    fields = (field.remove_metadata() if field in index else field for field in schema)
    return pa.schema(fields, (schema.metadata or {}) | {b"pandas": json.dumps(noted)})
