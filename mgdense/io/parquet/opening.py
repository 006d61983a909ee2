"""Checks the wanted columns of a Parquet file, and finds the type and shape that they make."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mgdense.errors import InvalidDataError
from mgdense.expr import rounding
from mgdense.expr.dtypes import FLOAT64, INT64, DType, widened
from mgdense.io.common.columns import Schema, excluding, not_numeric
from mgdense.io.common.requests import Purpose, ReadRequest
from mgdense.io.common.source import library_errors
from mgdense.io.common.tables import is_text
from mgdense.io.parquet import lists
from mgdense.io.parquet.footer import NDIM, Column, Footer, check_range_index, footer_of
from mgdense.io.parquet.reader import Band, ParquetSource
from mgdense.io.storage.versions import FileVersion
from mgdense.ops.interop.frames import is_list
from mgdense.tuning import Tuning

MISSING_LABELS = ("",)
_ROWS_SEARCHED = 64  # at a time, for the first list of a column


def read_schema(version: FileVersion, request: ReadRequest) -> Schema:
    return footer_of(version).schema


def open_source(version: FileVersion, request: ReadRequest) -> ParquetSource:
    selection, dtype, lengths = request.selection, request.dtype, request.list_lengths
    footer = footer_of(version)
    picks = selection.among(schema := footer.schema)
    columns, edges = [footer.columns[number] for number in picks], footer.edges
    _check_types(version, columns, request.purpose)
    source = partial(ParquetSource, version, order="C", edges=edges, tuning=request.tuning)
    if request.purpose != "numbers":  # the source then only says where the columns lie
        bands = _bands(schema.columns, picks, {})
        return source((edges[-1], len(picks)), FLOAT64, columns=None, bands=bands)
    names = [column.name for column in columns]
    if lengths is None:
        lengths = list_lengths([version], names)
    with library_errors(version.path, ParquetSource.kind):
        for column in columns:
            _check_extent(version, column, lengths.get(column.name), request.tuning)
        types = {_type(footer, column, lengths.get(column.name, 1), dtype) for column in columns}
    common = rounding.common_type(types, may_round := rounding.accepts_rounding(dtype))
    bands = _bands(schema.columns, picks, lengths)
    ndim = 1 if selection.vector else 2
    if any(band.is_list for band in bands):
        ndim = 2
    elif len(picks) == 1 and selection.everything:
        marked = (footer.metadata.metadata or {}).get(NDIM, b"")
        ndim = {b"1": 1, b"0": 0 if edges[-1] == 1 else 1}.get(marked, 2)
    named = ndim == 2 and (schema.is_named or any(name in schema.index for name in names))
    shape = (edges[-1], sum(len(band.columns) for band in bands))[:ndim]
    if common.kind == "f" and dtype is not None and common != dtype:
        common = widened(common)
    labels = expanded_names(names, lengths) if named else None
    return source(shape, common, columns=labels, bands=bands, may_round=may_round)


def expanded_names(names: Sequence[str], lengths: Mapping[str, int]) -> tuple[str, ...] | None:
    """A name for each value of a list, unless that list is the whole matrix."""
    if len(names) == 1 and names[0] in lengths:
        return None
    expanded = []
    for name in names:
        expanded += [f"{name}[{j}]" for j in range(lengths[name])] if name in lengths else [name]
    return tuple(expanded)


def _bands(names: Sequence[str], picks: list[int], lengths: Mapping[str, int]) -> tuple[Band, ...]:
    bands, start = [], 0
    for are_lists, run in groupby(picks, lambda number: names[number] in lengths):
        for fields in [(number,) for number in run] if are_lists else [tuple(run)]:
            stop = start + (lengths[names[fields[0]]] if are_lists else len(fields))
            bands.append(Band(range(start, stop), fields, are_lists))
            start = stop
    return tuple(bands)


def list_lengths(versions: Sequence[FileVersion], names: Sequence[str]) -> dict[str, int]:
    """For each of those columns that holds lists, the length of the first. 0 if all are null."""
    lengths: dict[str, int | None] = {}
    wanted = set(names)
    for version in versions:
        with library_errors(version.path, ParquetSource.kind):
            for column in footer_of(version).columns:
                is_wanted = column.name in wanted and is_list(column.kind)
                if is_wanted and lengths.get(column.name) is None:
                    lengths[column.name] = _first_length(version, column)
    unknown = [name for name, length in lengths.items() if length is None]
    if unknown and not all(footer_of(version).schema.is_empty for version in versions):
        raise InvalidDataError(
            f"{versions[0].path}: the column of lists {unknown[0]!r} holds only nulls",
            excluding(*unknown),
        )
    return {name: length or 0 for name, length in lengths.items()}


def _first_length(version: FileVersion, column: Column) -> int | None:
    if pa.types.is_fixed_size_list(column.kind):
        return int(column.kind.list_size)
    assert isinstance(column.leaf, int)
    for group in range(footer_of(version).metadata.num_row_groups):
        for cells in lists.batches(version, group, column.leaf, _ROWS_SEARCHED):
            if len(found := pc.list_value_length(cells).drop_null()):
                return int(found[0].as_py())
    return None


def _check_extent(version: FileVersion, column: Column, length: int | None, tuning: Tuning) -> None:
    """Refuses the ragged lists that the footer reveals. The others are found when read."""
    (name, kind, leaf), footer = column, footer_of(version)
    check_range_index(version, column)
    if isinstance(leaf, range) or length is None or pa.types.is_null(kind):
        return
    if not is_list(kind):
        fault = f"{version.path}: the column {name!r} holds {kind}, and lists in other files"
        raise InvalidDataError(fault, excluding(name))
    edges, height = footer.edges, lists.batch_height(tuning, length)
    for group, chunk in enumerate(footer.chunks(leaf)):
        # A null or empty list counts as one value, and as a null.
        lacking = (edges[group + 1] - edges[group]) * max(length, 1) - chunk.num_values
        nulls, rest = divmod(lacking, max(length - 1, 1))
        # Lists of length 0 are never read again, so a longer one must be found now.
        if not length or (lacking and (rest or not 0 < nulls <= _most_nulls(chunk))):
            for n, cells in enumerate(lists.batches(version, group, leaf, height)):
                lists.check_lengths(version.path, name, cells, length, edges[group] + n * height)


def _most_nulls(chunk: pq.ColumnChunkMetaData) -> int:
    known = chunk.statistics
    return int(known.null_count if known and known.has_null_count else chunk.num_values)


def _element(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if is_list(kind) else kind


def _is_whole(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_boolean(kind))


def _check_types(version: FileVersion, columns: list[Column], purpose: Purpose) -> None:
    if purpose == "numbers":
        tests = (pa.types.is_floating, _is_whole, pa.types.is_decimal, pa.types.is_null)
        if other := [x for x in columns if not any(test(_element(x.kind)) for test in tests)]:
            raise not_numeric(version.path, other[0].kind, *(x.name for x in other))
    for name, kind, _ in columns if purpose == "labels" else ():
        if not is_text(kind) and kind != pa.null():
            raise InvalidDataError(
                f"{version.path}: the column {name!r} holds {kind}, not text",
                "name a column of labels",
            )


def _type(footer: Footer, column: Column, length: int, wanted: DType | None) -> DType:
    """The type that a column needs. If it may hold nulls, that is a real one by default."""
    kind, as_integers = _element(column.kind), wanted is not None and wanted.kind == "i"
    if pa.types.is_floating(kind) or (
        _is_whole(kind) and (as_integers or _is_complete(footer, column, length))
    ):
        own: DType = pa.array([], kind).to_numpy(zero_copy_only=False).dtype
        return own
    return INT64 if as_integers and pa.types.is_decimal(kind) and kind.scale <= 0 else FLOAT64


def _is_complete(footer: Footer, column: Column, length: int) -> bool:
    if isinstance(column.leaf, range):
        return True
    # Each level of a list takes one definition level, and each that may be null another.
    if footer.metadata.schema.column(column.leaf).max_definition_level == is_list(column.kind):
        return True
    chunks = footer.chunks(column.leaf)
    all_there = sum(x.num_values for x in chunks) == footer.metadata.num_rows * length
    return all_there and not any(map(_most_nulls, chunks))
