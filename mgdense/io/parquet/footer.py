"""What a Parquet file says of its columns, and a reader of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from mgdense.errors import InvalidDataError
from mgdense.io.common.columns import Schema
from mgdense.io.common.source import library_errors
from mgdense.io.common.tables import UNNAMED_INDEX, type_name
from mgdense.io.storage.versions import FileVersion

NDIM = b"mgdense.ndim"
"""In the metadata of a file whose one column is a vector or a scalar."""


class Column(NamedTuple):
    name: str
    kind: pa.DataType
    leaf: int | range
    """Its number among the stored columns, or the values of an index that pandas only noted."""


class Footer(NamedTuple):
    metadata: Any
    columns: tuple[Column, ...]
    """Those of the index come last."""
    schema: Schema
    edges: tuple[int, ...]

    def chunks(self, leaf: int) -> list[Any]:
        return [self.metadata.row_group(n).column(leaf) for n in range(len(self.edges) - 1)]


@lru_cache(maxsize=64)
def footer_of(version: FileVersion) -> Footer:
    with library_errors(version.path, "Parquet"):
        metadata = pq.read_metadata(version.path)
        schema = metadata.schema.to_arrow_schema()
        index = _index_of(schema, metadata.num_rows)
    kinds = [getattr(kind, "storage_type", kind) for kind in schema.types]
    leaves = accumulate(map(leaf_count, kinds), initial=0)
    columns = list(map(Column, schema.names, kinds, leaves))
    columns += [Column(name, pa.int64(), span) for name, span in index.items() if span is not None]
    columns.sort(key=lambda x: x.name in index)
    names, types = tuple(x.name for x in columns), tuple(type_name(x.kind) for x in columns)
    levels = tuple(name for name in names if name in index)
    own = Schema(version.path, names, types, levels, is_empty=not metadata.num_rows)
    heights = (metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))
    return Footer(metadata, tuple(columns), own, tuple(accumulate(heights, initial=0)))


def check_range_index(version: FileVersion, column: Column) -> None:
    """Refuses an index that pandas noted as a range, if the file was rewritten with other rows."""
    height = footer_of(version).metadata.num_rows
    if isinstance(span := column.leaf, range) and len(span) != height:
        raise InvalidDataError(
            f"{version.path} does not store the index {column.name!r}, and pandas's note of it, "
            f"{span}, is not for its {height} rows; write it with index=True"
        )


def _index_of(schema: pa.Schema, height: int) -> dict[str, range | None]:
    """The names of a pandas frame's index, each with its values if no column holds them."""
    if (noted := schema.pandas_metadata) is None:
        # A tool that rewrites a file drops the metadata, and leaves pandas's reserved names.
        return dict.fromkeys(filter(UNNAMED_INDEX.fullmatch, schema.names))
    index: dict[str, range | None] = {}
    for level in noted.get("index_columns", ()):
        if isinstance(level, str):
            index[level] = None
            continue
        span = range(level["start"], level["stop"], level["step"])
        name = "__index_level_0__" if level["name"] is None else str(level["name"])
        # With no name, it is an index only if it says more than the rows' own numbers do.
        counts_rows = level["name"] is None and (span == range(height) or len(span) != height)
        if name not in schema.names and not counts_rows:
            index[name] = span
    return index


def leaf_count(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(leaf_count(kind.field(j).type) for j in range(kind.num_fields)) or 1


@contextmanager
def reader_of(version: FileVersion, buffer_size: int = 0) -> Iterator[Any]:
    # ParquetFile would index every column again for each piece, holding the GIL.
    reader = pq.ParquetReader()
    with pa.OSFile(str(version.path)) as file:
        reader.open(file, metadata=footer_of(version).metadata, buffer_size=buffer_size)
        yield reader
