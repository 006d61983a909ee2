"""Writes a Parquet file, or a folder with a part for each block."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mgdense.errors import InvalidDataError, ShapeError
from mgdense.expr.dtypes import HostArray
from mgdense.io.common.columns import column_names
from mgdense.io.common.requests import Prepared, WriteRequest
from mgdense.io.common.source import row_strips
from mgdense.io.common.tables import UNNAMED_INDEX, as_table, index_names, with_pandas_index
from mgdense.io.parquet.footer import NDIM, Column, footer_of, reader_of
from mgdense.io.storage.staging import check_only_holds
from mgdense.io.storage.versions import FileVersion
from mgdense.layout import Order, Region, by_rows

_SUFFIXES = (".parquet", ".parq", ".pq")
_MARKER = re.compile(r".*\.crc|_SUCCESS|_(common_)?metadata|_(committed|started)_\d+")
_PART = re.compile(r"part[-.]\d+([-.].*)?|[0-9a-f]{32}-\d+|data_\d+|0[0-9a-f]{7}")


@dataclass(frozen=True)
class ParquetSink:
    path: Path
    schema: pa.Schema
    in_parts: bool
    nulls: bool
    order: Order = "F"

    def pieces(self, region: Region, most: int) -> list[Region]:
        return row_strips(region, most)

    def write(self, block: int, pieces: Iterable[tuple[Region, HostArray]]) -> None:
        path = self.path / f"part-{block:05}.parquet" if self.in_parts else self.path
        with path.open("wb") as file:
            coded = [x.name for x in self.schema if pa.types.is_dictionary(x.type)]
            with pq.ParquetWriter(file, self.schema, use_dictionary=coded or False) as writer:
                for _, values in pieces:
                    writer.write_table(as_table(values, self.schema, self.nulls))
            file.flush()
            os.fsync(file.fileno())


def _belongs_to_table(folder: Path, inside: Path) -> bool:
    """An ordinary folder may hold Parquet files that have nothing to do with each other."""
    keys = inside.parts[:-1]
    is_part = keys or folder.suffix.lower() in _SUFFIXES or _PART.fullmatch(inside.stem)
    is_ours = _MARKER.fullmatch(inside.name) or (is_part and inside.suffix in _SUFFIXES)
    return bool(is_ours) and all("=" in key for key in keys)


def prepare(request: WriteRequest) -> Prepared:
    layout, target = by_rows(request.layout), request.target
    check_only_holds(target, partial(_belongs_to_table, target))
    names = column_names(request.columns, layout.shape)
    if not request.drop_index:
        _check_index_is_kept(target, names)
    if not names or len(set(names)) < len(names):
        raise ShapeError(
            f"Parquet needs columns with distinct names, got {names}; use with_columns"
        )
    fields = (
        kind.with_name(name)
        if isinstance(kind, pa.Field)
        else pa.field(name, pa.from_numpy_dtype(kind), nullable=request.nulls)
        for name, kind in zip(names, request.types or [request.dtype] * len(names), strict=True)
    )
    metadata = {NDIM: str(len(layout.shape))} if len(layout.shape) < 2 else None
    schema = with_pandas_index(pa.schema(fields, metadata))
    if in_parts := layout.n_blocks > 1 or target.is_dir():
        request.path.mkdir()
    return Prepared(ParquetSink(request.path, schema, in_parts, request.nulls), layout)


def _check_index_is_kept(target: Path, written: Collection[str]) -> None:
    files = target.rglob("*") if target.is_dir() else [target]
    parts = [x for x in files if x.is_file() and not _MARKER.fullmatch(x.name)]
    schemas = {}
    for path in parts:
        with suppress(InvalidDataError, OSError):  # a damaged file may be replaced
            version = FileVersion.of(path, len(parts))
            if not (schema := footer_of(version).schema).is_empty:
                schemas[version] = schema
    for name in index_names(schemas.values()):
        if name not in written and _is_informative(schemas, name):
            raise InvalidDataError(
                f"{target} has a pandas index, {name!r}, which replacing it would lose; write it "
                "too, with Keys.as_index(), or give drop_index=True"
            )


def _is_informative(parts: Iterable[FileVersion], name: str) -> bool:
    """Whether an index holds anything but, with no name, the numbers of the rows."""
    columns = ((part, x) for part in parts for x in footer_of(part).columns if x.name == name)
    if UNNAMED_INDEX.fullmatch(name):
        firsts = [*starmap(_counter_start, columns)]
        return None in firsts or 0 not in firsts
    # A tool that rewrites a file may leave pandas's note of a range that no longer fits it.
    return any(
        isinstance(x.leaf, int) or len(x.leaf) == footer_of(part).metadata.num_rows
        for part, x in columns
    )


def _counter_start(version: FileVersion, column: Column) -> int | None:
    """The first of its values, if they are integers that rise by one."""
    if isinstance(column.leaf, range) or not pa.types.is_integer(column.kind):
        return None
    with reader_of(version) as reader:
        values = reader.read_all([column.leaf])[0].to_numpy()
    return int(values[0]) if values.dtype.kind != "f" and (np.diff(values) == 1).all() else None
