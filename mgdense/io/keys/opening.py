"""Makes one table of keys from an opened file, a folder of parts, or values in memory."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from mgdense.errors import InvalidDataError
from mgdense.io.common.source import FileSource
from mgdense.io.keys.stores import FileStore, MemoryStore, ParquetStore, TextStore, joinable_type
from mgdense.io.keys.table import KeyTable
from mgdense.io.parquet.reader import ParquetSource
from mgdense.io.parts.stack import Part, StackSource, parts_of
from mgdense.io.text.reader import TextSource

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def memory_table(values: Any) -> KeyTable:
    try:
        table = pa.table(values)
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise InvalidDataError(
            "askeys takes a frame, or a dict of equally long columns of one type each, as in "
            f"{{'id': ids}}; got {type(values).__name__}: {error}"
        ) from None
    if not table.num_columns:
        raise InvalidDataError("askeys needs a column, got none")
    schema = pa.schema(x.with_type(joinable_type(x.type)) for x in table.schema)
    store = MemoryStore(len(table), table.cast(schema))
    return KeyTable((store,), schema, tuple(range(len(schema))))


def file_table(path: Path, opened: FileSource) -> KeyTable:
    width, parts = opened.shape[1], parts_of(opened)
    is_text = isinstance(parts[0].source, TextSource)
    stores = [*map(_store, parts)]
    for j in range(width):
        _type_constants([store.origins for store in stores], j, is_text)
    names = opened.columns if isinstance(opened, StackSource) else None
    each = zip(*map(_fields, stores), strict=True)
    fields = [_common(path, own, names[j] if names else None) for j, own in enumerate(each)]
    return KeyTable(tuple(stores), pa.schema(fields), tuple(range(width)), is_text)


def _store(part: Part) -> FileStore:
    if isinstance(source := part.source, TextSource):
        return TextStore(source.shape[0], source.version, _origins(part, source.fields), source)
    assert isinstance(source, ParquetSource)
    origins = _origins(part, [number for band in source.bands for number in band.fields])
    return ParquetStore(source.shape[0], source.version, origins, source.tuning.key_batch_rows)


def _origins(part: Part, numbers: Sequence[int]) -> list[Any]:
    return [
        run.constant if run.first is None else numbers[run.first + j]
        for run in part.runs
        for j in range(len(run.columns))
    ]


def _type_constants(origins: list[list[Any]], j: int, is_text: bool) -> None:
    """A Parquet folder's `key=value` is an integer if that changes no value's spelling."""
    unstored = [own for own in origins if not isinstance(own[j], int)]
    texts = (own[j] for own in unstored if own[j] is not None)
    is_whole = not is_text and all(map(_PLAIN_INTEGER.fullmatch, texts))
    for own in unstored:
        own[j] = pa.scalar(own[j], pa.string()).cast(pa.int64() if is_whole else pa.string())


def _fields(store: FileStore) -> list[pa.Field]:
    return [store.field(x) if isinstance(x, int) else pa.field("", x.type) for x in store.origins]


def _common(path: Path, fields: Sequence[pa.Field], name: str | None) -> pa.Field:
    """One column's field, with a type that holds every part's values exactly."""
    name = name or fields[0].name
    kinds = [*dict.fromkeys(field.type for field in fields if field.type != pa.null())]
    if len(kinds) < 2:
        return fields[0].with_name(name).with_type(kinds[0] if kinds else pa.null())
    mixed = InvalidDataError(
        f"the files of {path} give the column {name!r} the types {', '.join(map(str, kinds))}; "
        "give it one type, or name fewer files with a glob"
    )
    if len({*map(pa.types.is_floating, kinds)}) > 1:
        raise mixed
    try:
        schemas = [pa.schema([(name, kind)]) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    except pa.ArrowException:
        raise mixed from None
