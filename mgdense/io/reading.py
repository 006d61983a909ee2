"""Opens a path in whichever format it has, as an Array, labels, keys or a schema."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mgdense.arrays.array import Array
from mgdense.arrays.handle import unwrapped
from mgdense.errors import InvalidDataError, Remedy, ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import FLOAT64, DType, HostArray, held, widened
from mgdense.expr.nodes import Node
from mgdense.io.common.columns import Columns, Schema, Selection
from mgdense.io.common.requests import Purpose, ReadRequest
from mgdense.io.common.source import FileSource, as_wanted
from mgdense.io.formats import TEXT, given_options, load
from mgdense.io.parts.listing import find
from mgdense.io.storage.paths import PathLike, absolute
from mgdense.io.storage.versions import FileVersion
from mgdense.layout import Layout, Order, Shape, resized
from mgdense.ops import views
from mgdense.primitives.sources import Read
from mgdense.runtime.base import Runtime

if TYPE_CHECKING:
    from mgdense.io.keys.table import KeyTable


class Reader:
    """A file, or a folder or glob of parts, with the options that say how to read it."""

    def __init__(self, runtime: Runtime, path: PathLike, options: dict[str, Any]) -> None:
        runtime.check_open()
        self._runtime, self._found = runtime, find(absolute(path), options.get("format"))
        self._path, self._format = self._found.path, self._found.format
        given = given_options(self._path, self._format.options, options)
        self._request = ReadRequest(options=given, map=runtime.map, tuning=runtime.tuning)

    def _call(self, function: str, **changes: Any) -> Any:
        """Calls `open_source` or `read_schema`, in the module for this format or for parts."""
        module = load("parts.opening" if self._found.parts else self._format.reader)
        subject = self._found if self._found.parts else FileVersion.of(self._path)
        return getattr(module, function)(subject, replace(self._request, **changes))

    def _open_columns(self, selection: Selection, purpose: Purpose) -> FileSource:
        if not self._format.is_table:
            remedy = "use read()" if purpose == "labels" else "convert it"
            raise InvalidDataError(
                f"{self._path}: {purpose} are read only from CSV and Parquet; {remedy}"
            )
        source: FileSource = self._call(
            "open_source", selection=selection, dtype=FLOAT64, purpose=purpose
        )
        return source

    def schema(self, dtype: DType | None) -> Schema:
        schema: Schema = self._call("read_schema", dtype=dtype)
        return replace(schema, format=self._format.name)

    def array(
        self,
        selection: Selection,
        dtype: DType | None,
        widen: bool,
        layout_of: Callable[[Shape, DType, Order], Layout],
    ) -> Array:
        runtime, path, asked = self._runtime, self._path, None if dtype is None else held(dtype)
        source: FileSource = self._call("open_source", selection=selection, dtype=asked)
        if count := source.skipped_rows:
            logging.getLogger("mgdense.read").info("%s: %d rows are left out", path, count)
        wanted = (widened if widen else held)(source.dtype) if asked is None else asked
        values = partial(as_wanted, source, wanted if dtype is None else dtype, dtype is not None)
        if self._found.parts or self._format.is_table or source.selected or selection.everything:
            node = Node(layout_of(source.shape, wanted, source.order), wanted, Read((), values()))
            share = runtime.tuning.parsed_share
            if self._format is TEXT and node.nbytes <= share * runtime.memory():
                node = evaluator.persist(runtime, node)
            return Array(runtime, node, source.columns)
        if len(source.shape) != 2:
            raise ShapeError(
                f"{path} has shape {source.shape}, and only a matrix has columns to pick"
            )
        picks = selection.among(replace(source.schema(), path=path))
        shape = resized(source.shape, 1, len(picks))[: 2 - selection.vector]
        layout = layout_of(shape, wanted, source.order)
        rows = layout.parts if layout.axis == 0 else source.shape[:1]
        whole = Node(Layout(source.shape, 0, rows, source.order), wanted, Read((), values(picks)))
        picked = Array(runtime, whole, source.columns)[:, picks[0] if selection.vector else picks]
        return Array(runtime, views.relayout(unwrapped(picked)[1], layout), picked.columns)

    def labels(
        self,
        selection: Selection,
        missing: str | Sequence[str] | None,
        layout_of: Callable[[Shape, DType], Layout],
    ) -> tuple[Array, HostArray]:
        from mgdense.io.labels import encode

        table, runtime = self._open_columns(selection, "labels"), self._runtime
        if table.shape[1:] not in ((), (1,)):
            raise InvalidDataError(
                f"{self._path} gives {table.shape[1]} columns, and labels are one",
                "name it with {columns:column=}",
                Remedy("if labels were split at their spaces, give {delimiter}", delimiter=","),
            )
        marks = load(self._format.reader).MISSING_LABELS if missing is None else missing
        marks = frozenset([marks] if isinstance(marks, str) else marks)
        source, labels = encode(table, runtime, marks)
        node = Node(layout_of(source.shape, source.dtype), source.dtype, Read((), source))
        return Array(runtime, evaluator.persist(runtime, node)), np.array(labels, str)

    def keys(self, columns: Columns) -> KeyTable:
        from mgdense.io.keys.opening import file_table

        wanted: Any = columns if np.ndim(columns) else [columns]
        if columns is None or not len(wanted):
            raise InvalidDataError(
                f"read_keys needs the names or numbers of columns, got {columns!r}"
            )
        return file_table(self._path, self._open_columns(Selection(wanted), "keys"))
