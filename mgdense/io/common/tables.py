"""What Parquet and CSV share: Arrow columns to and from a matrix, in groups of rows."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mgdense.expr.dtypes import HostArray, widened
from mgdense.io.common.source import FileSource, cut_at
from mgdense.layout import Order, Region, as_slice, region_shape, spans
from mgdense.ops.interop.frames import arrow_as

_TRANSPOSED = 1 << 17  # elements that stay in cache


@dataclass(frozen=True)
class TableSource(FileSource):
    edges: tuple[int, ...]
    """The first row of each group that is decoded together, and the end."""

    @property
    def piece_order(self) -> Order:
        return "F"

    def pieces(self, region: Region, most: int) -> list[Region]:
        if not region:
            return [()]
        return [
            (rows, *map(range, region_shape(region)[1:])) for rows in cut_at(region[0], self.edges)
        ]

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


def as_table(values: HostArray | list[Any], schema: pa.Schema, nulls: bool = False) -> pa.Table:
    """From matrices and Arrow columns. With `nulls`, a matrix's NaN is null."""
    columns = []
    for x in values if isinstance(values, list) else [values]:
        if isinstance(x, pa.ChunkedArray):
            columns.append(x)
        else:
            own = x.T if x.ndim == 2 else x.reshape(1, -1)
            columns += (pa.array(y, from_pandas=nulls) for y in own)
    return pa.Table.from_arrays(columns, names=schema.names).cast(schema)
