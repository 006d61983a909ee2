"""Parquet, as a file or a folder of files, through PyArrow."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from mgdense.errors import InvalidDataError, ShapeError
from mgdense.expr.dtypes import FLOAT64, DType, HostArray, widened
from mgdense.io.draft import Prepared, Request, check_only_holds
from mgdense.io.selection import Selection, how_to_exclude, numbered, too_many_digits
from mgdense.io.source import Stamp, library_errors, row_strips
from mgdense.io.tables import TableSource, as_table
from mgdense.layout import Box, Order, by_rows, spans

_PANDAS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_SUFFIXES = (".parquet", ".parq", ".pq")
_MARKER = re.compile(r".*\.crc|_SUCCESS|_(common_)?metadata|_(committed|started)_\d+")
_PART = re.compile(r"part[-.]\d+([-.].*)?|[0-9a-f]{32}-\d+|data_\d+")
MISSING_LABELS = ("",)
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.null())
_NDIM = b"mgdense.ndim"
"""In the metadata of a file whose one column is a vector or a scalar."""


@dataclass(frozen=True)
class ParquetSource(TableSource):
    fields: tuple[str, ...]
    groups: tuple[tuple[str, int, tuple[tuple[str, Any], ...]], ...]
    """Each row group's file, its number there, and the columns that its folders' names give."""

    kind = "Parquet"

    def pieces(self, box: Box, most: int) -> list[Box]:
        pieces = super().pieces(box, most)
        if len(box) < 2:
            return pieces
        return [
            (rows, cols) for rows, whole in pieces for cols in spans(len(whole), most // len(rows))
        ]

    def decode(self, group: int, columns: range) -> pa.Table:
        (path, number, keys), names = self.groups[group], [self.fields[j] for j in columns]
        constants, length = dict(keys), self.edges[group + 1] - self.edges[group]
        stored = [name for name in dict.fromkeys(names) if name not in constants]
        # ParquetFile would index every column again for each piece, holding the GIL.
        (footer, leaves), reader = _footer(path, self.stamp), pq.ParquetReader()
        with pa.OSFile(path) as file:
            reader.open(file, metadata=footer)
            table = reader.read_row_group(
                number, [leaves[name] for name in stored], use_threads=False
            )
        for name in constants.keys() & names:
            table = table.append_column(name, pa.repeat(constants[name], length))
        return table.select(names)

    def words(self, group: int) -> pa.ChunkedArray:
        return self.decode(group, range(1))[0].cast(pa.string())


@lru_cache(maxsize=16)
def _footer(path: str, stamp: Stamp) -> tuple[Any, dict[str, int]]:
    """A file's metadata, and each column's number in it."""
    footer = pq.read_metadata(path)
    return footer, {footer.schema.column(j).path: j for j in range(footer.num_columns)}


def _natural(path: str) -> list[Any]:
    """So that part.10 follows part.9."""
    return [int(word) if place % 2 else word for place, word in enumerate(re.split(r"(\d+)", path))]


def open_labels(stamp: Stamp, selection: Selection) -> ParquetSource:
    return open_source(stamp, selection, FLOAT64, as_text=True)


def open_source(
    stamp: Stamp, selection: Selection, dtype: DType | None, as_text: bool = False
) -> ParquetSource:
    if ((path := stamp.path) / "_delta_log").exists():
        raise InvalidDataError(f"{path} is a Delta table, whose log drops rows; export it first")
    with library_errors(path, ParquetSource.kind):
        dataset = ds.dataset(path, format="parquet", partitioning="hive" if path.is_dir() else None)
        fragments = sorted(dataset.get_fragments(), key=lambda fragment: _natural(fragment.path))
        if not fragments:
            raise InvalidDataError(f"the folder {path} holds no Parquet file")
        schema = dataset.schema
        names = [name for name in schema.names if not _PANDAS_INDEX.fullmatch(name)]
        fields = tuple(names[number] for number in selection.among(names, path))
        groups, lengths, types = [], [], set()
        for fragment in fragments:
            keys = ds.get_partition_keys(fragment.partition_expression)
            footer, leaves = _footer(fragment.path, stamp)
            if odd := set(schema.names) ^ {*footer.schema.to_arrow_schema().names, *keys}:
                raise InvalidDataError(
                    f"only some files of {path} have the column {odd.pop()!r}; see {fragment.path}"
                )
            own = footer.schema.to_arrow_schema()
            kinds = {name: (schema if name in keys else own).field(name).type for name in fields}
            if as_text:
                _check_text(path, kinds)
            else:
                types |= _types(path, kinds, footer, leaves, keys)
            groups += [
                (fragment.path, n, tuple(keys.items())) for n in range(footer.num_row_groups)
            ]
            lengths += [footer.row_group(n).num_rows for n in range(footer.num_row_groups)]
    common = np.result_type(*types or [FLOAT64])
    if dtype is None and widened(common).kind == "f":
        for fragment in fragments:
            _check_digits(path, fields, *_footer(fragment.path, stamp))
    ndim = 1 if selection.vector else 2
    if len(fields) == 1 and selection.everything:
        ndim = {b"1": 1, b"0": 0 if sum(lengths) == 1 else 1}.get(
            (schema.metadata or {}).get(_NDIM, b""), 2
        )
    named = ndim == 2 and tuple(names) != numbered(len(names))
    return ParquetSource(
        stamp,
        (sum(lengths), len(fields))[:ndim],
        common,
        "C",
        fields if named else None,
        tuple(accumulate(lengths, initial=0)),
        fields,
        tuple(groups),
    )


def _check_digits(path: Path, fields: Sequence[str], footer: Any, leaves: dict[str, int]) -> None:
    own = footer.schema.to_arrow_schema()
    for name in (
        x for x in fields if x in leaves and own.field(x).type in (pa.int64(), pa.uint64())
    ):
        for group in range(footer.num_row_groups):
            known = footer.row_group(group).column(leaves[name]).statistics
            if (
                known
                and known.has_min_max
                and abs(value := max(known.min, known.max, key=abs)) > 2**53
            ):
                raise too_many_digits(path, name, value)


def _check_text(path: Path, kinds: dict[str, pa.DataType]) -> None:
    for name, kind in kinds.items():
        if (kind.value_type if pa.types.is_dictionary(kind) else kind) not in _TEXT_TYPES:
            raise InvalidDataError(
                f"{path}: the column {name!r} holds {kind}, not text; name a column of labels"
            )


def _types(
    path: Path,
    kinds: dict[str, pa.DataType],
    footer: Any,
    leaves: dict[str, int],
    keys: dict[str, Any],
) -> set[DType]:
    """The types that one file's columns need. With nulls, that is a real one."""
    own = footer.schema.to_arrow_schema()
    tests = (
        pa.types.is_floating,
        pa.types.is_integer,
        pa.types.is_boolean,
        pa.types.is_decimal,
        pa.types.is_null,
    )
    if other := [name for name, kind in kinds.items() if not any(test(kind) for test in tests)]:
        raise InvalidDataError(
            f"{path}: the column {other[0]!r} holds {kinds[other[0]]}, not numbers; "
            f"{how_to_exclude(*other)}"
        )

    def complete(name: str) -> bool:
        if name in keys:
            return keys[name] is not None
        found = (footer.row_group(n).column(leaves[name]) for n in range(footer.num_row_groups))
        return not own.field(name).nullable or all(
            not x.num_values or (x.is_stats_set and x.statistics.null_count == 0) for x in found
        )

    return {
        pa.array([], kind).to_numpy(zero_copy_only=False).dtype
        if pa.types.is_floating(kind) or (any(test(kind) for test in tests[1:3]) and complete(name))
        else FLOAT64
        for name, kind in kinds.items()
    }


@dataclass(frozen=True)
class ParquetSink:
    path: Path
    schema: pa.Schema
    in_parts: bool
    order: Order = "F"

    def pieces(self, box: Box, most: int) -> list[Box]:
        return row_strips(box, most)

    def write(self, block: int, pieces: Iterable[tuple[Box, HostArray]]) -> None:
        with open(
            self.path / f"part-{block:05}.parquet" if self.in_parts else self.path, "wb"
        ) as file:
            with pq.ParquetWriter(file, self.schema, use_dictionary=False) as writer:
                for _, values in pieces:
                    writer.write_table(as_table(values, self.schema))
            file.flush()
            os.fsync(file.fileno())


def _belongs_to_table(folder: Path, inside: Path) -> bool:
    """An ordinary folder may hold Parquet files that have nothing to do with each other."""
    keys = inside.parts[:-1]
    is_part = keys or folder.suffix.lower() in _SUFFIXES or _PART.fullmatch(inside.stem)
    is_ours = _MARKER.fullmatch(inside.name) or (is_part and inside.suffix in _SUFFIXES)
    return bool(is_ours) and all("=" in key for key in keys)


def _check_no_labels_are_lost(target: Path) -> None:
    """Reading leaves an unnamed index out unasked, so writing in place must not erase it."""
    with suppress(OSError, pa.ArrowException):
        for field in ds.dataset(target, format="parquet").schema:
            if _PANDAS_INDEX.fullmatch(field.name) and not pa.types.is_integer(field.type):
                raise InvalidDataError(
                    f"{target} has a pandas index of {field.type}, which replacing it would lose; "
                    "name another file, or remove this one"
                )


def prepare(request: Request) -> Prepared:
    layout, target = by_rows(request.layout), request.target
    check_only_holds(target, partial(_belongs_to_table, target))
    _check_no_labels_are_lost(target)
    names = request.columns or numbered((*layout.shape, 1, 1)[1])
    if not names or len(set(names)) < len(names):
        raise ShapeError(
            f"Parquet needs columns with distinct names, got {names}; use with_columns"
        )
    kind = pa.from_numpy_dtype(request.dtype)
    metadata = {_NDIM: str(len(layout.shape))} if len(layout.shape) < 2 else None
    schema = pa.schema([pa.field(name, kind, nullable=False) for name in names], metadata)
    if in_parts := layout.n_blocks > 1 or target.is_dir():
        request.path.mkdir()
    return Prepared(ParquetSink(request.path, schema, in_parts), layout)
