"""Keys that are a table's row labels, which are written so that they stay out of its matrix."""

from __future__ import annotations

import json
import re

import pyarrow as pa

UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_MARK, _NAMED, _UNNAMED = b"mgdense.index", b"named", b"unnamed"


def marked(field: pa.Field, *, named: bool) -> pa.Field:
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
