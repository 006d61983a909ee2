"""What a Parquet file says of its columns, and a reader of them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from mgdense.io.common.source import Stamp

NDIM = b"mgdense.ndim"
"""In the metadata of a file whose one column is a vector or a scalar."""
UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


class Column(NamedTuple):
    name: str
    kind: pa.DataType
    leaf: int | range
    """Its number among the stored columns, or the values of an index that pandas only noted."""


@dataclass(frozen=True)
class Footer:
    metadata: Any
    columns: tuple[Column, ...]
    """Those of the index come last."""
    index: frozenset[str]

    def chunks(self, leaf: int) -> list[Any]:
        return [
            self.metadata.row_group(n).column(leaf) for n in range(self.metadata.num_row_groups)
        ]

    @property
    def edges(self) -> tuple[int, ...]:
        groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        return tuple(accumulate((group.num_rows for group in groups), initial=0))


@lru_cache(maxsize=64)
def footer_of(stamp: Stamp) -> Footer:
    metadata = pq.read_metadata(stamp.path)
    schema = metadata.schema.to_arrow_schema()
    kinds = [getattr(kind, "storage_type", kind) for kind in schema.types]
    leaves = accumulate(map(leaf_count, kinds), initial=0)
    columns = list(map(Column, schema.names, kinds, leaves))
    index = _index_of(schema, metadata.num_rows)
    columns += [Column(name, pa.int64(), span) for name, span in index.items() if span is not None]
    return Footer(metadata, tuple(sorted(columns, key=lambda x: x.name in index)), frozenset(index))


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
def reader_of(stamp: Stamp, buffer_size: int = 0) -> Iterator[Any]:
    # ParquetFile would index every column again for each piece, holding the GIL.
    reader = pq.ParquetReader()
    with pa.OSFile(str(stamp.path)) as file:
        reader.open(file, metadata=footer_of(stamp).metadata, buffer_size=buffer_size)
        yield reader
