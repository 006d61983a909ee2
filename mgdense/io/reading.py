"""Opens a path in whichever format it has, as a source of values or as a schema."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mgdense.errors import InvalidDataError
from mgdense.io.common.requests import ReadRequest
from mgdense.io.formats import given_options, load
from mgdense.io.parts.listing import Found, find
from mgdense.io.storage.paths import PathLike, absolute
from mgdense.io.storage.versions import FileVersion
from mgdense.runtime.base import Runtime


def call_reader(
    function: str, runtime: Runtime, path: PathLike, options: dict[str, Any], request: ReadRequest
) -> tuple[Found, Any]:
    """Calls `open_source` or `read_schema`, in the module for the path's format or for parts."""
    runtime.check_open()
    found = find(absolute(path), options.get("format"))
    given = given_options(found.path, found.format.options, options)
    request = replace(request, options=given, map=runtime.map, tuning=runtime.tuning)
    if request.purpose != "numbers" and not found.format.is_table:
        remedy = "use read()" if request.purpose == "labels" else "convert it"
        raise InvalidDataError(
            f"{found.path}: {request.purpose} are read only from CSV and Parquet; {remedy}"
        )
    module = load("parts.opening" if found.parts else found.format.reader)
    subject = found if found.parts else FileVersion.of(found.path)
    return found, getattr(module, function)(subject, request)
