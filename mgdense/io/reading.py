"""Reading, in whichever format a path has."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mgdense.arrays.array import Array
from mgdense.arrays.handle import unwrapped
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import FLOAT64, DType, HostArray, held, widened
from mgdense.expr.nodes import Node
from mgdense.io.common.columns import Columns, Selection, numbered
from mgdense.io.common.converting import as_wanted
from mgdense.io.common.source import FileSource, Stamp
from mgdense.io.formats import HDF5, PARQUET, TEXT
from mgdense.io.parts.listing import Found, find
from mgdense.layout import Layout, Order, Shape, resized
from mgdense.ops import views
from mgdense.primitives.sources import Read
from mgdense.runtime.base import Runtime

if TYPE_CHECKING:
    from mgdense.io.keys.table import KeyTable

PathLike = str | os.PathLike[str]

_LOADED_SHARE = 0.25
"""A text file is parsed at the call, and kept, if it takes no more of the workers' memory."""


def absolute(path: PathLike) -> Path:
    """Workers have working directories of their own."""
    return Path(path).expanduser().absolute()


def given_options(path: Path, allowed: tuple[str, ...], options: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    given.pop("format", None)
    if odd := given.keys() - {*allowed}:
        raise InvalidDataError(f"{odd.pop()}= does not apply to {path}; leave it out")
    return given


def _opened(
    runtime: Runtime,
    found: Found,
    selection: Selection,
    dtype: DType | None,
    options: dict[str, Any],
    entry: str = "open_source",
) -> FileSource:
    given = given_options(found.path, found.format.options, options)
    if found.parts:
        from mgdense.io.parts.opening import open_parts

        return open_parts(runtime, found, selection, dtype, given, entry)
    if found.format in (PARQUET, TEXT, HDF5):
        given["selection"] = selection
    if entry == "open_source":
        given["dtype"] = dtype
    if found.format is TEXT:
        given["runtime"] = runtime
    module = import_module(f"mgdense.io.{found.format.module}")
    source: FileSource = getattr(module, entry)(Stamp.of(found.path), **given)
    return source


def read(
    runtime: Runtime,
    path: PathLike,
    selection: Selection,
    dtype: DType | None,
    options: dict[str, Any],
    place: Callable[[Shape, DType, Order], Layout],
    widen: bool,
) -> Array:
    found = find(full := absolute(path), options.get("format"))
    kept, kind = None if dtype is None else held(dtype), found.format
    source = _opened(runtime, found, selection, kept, options)
    if count := source.rows_left_out:
        logging.getLogger("mgdense.read").info("%s: %d rows are left out", full, count)
    wanted = (widened if widen else held)(source.dtype) if kept is None else kept
    values = partial(as_wanted, source, wanted if dtype is None else dtype, dtype is not None)
    if found.parts or kind in (PARQUET, TEXT) or source.selected or selection.everything:
        node = Node(place(source.shape, wanted, source.order), wanted, Read((), values()))
        if kind is TEXT and node.nbytes <= _LOADED_SHARE * runtime.memory():
            node = evaluator.persist(runtime, node)
        return Array(runtime, node, source.columns)
    if len(source.shape) != 2:
        raise ShapeError(f"{full} has shape {source.shape}, and only a matrix has columns to pick")
    picks = selection.among(source.columns or numbered(source.shape[1]), full)
    layout = place(
        resized(source.shape, 1, len(picks))[: 2 - selection.vector], wanted, source.order
    )
    rows = layout.parts if layout.axis == 0 else source.shape[:1]
    whole = Array(
        runtime,
        Node(Layout(source.shape, 0, rows, source.order), wanted, Read((), values(picks))),
        source.columns,
    )
    picked = whole[:, picks[0] if selection.vector else picks]
    return Array(runtime, views.relayout(unwrapped(picked)[1], layout), picked.columns)


def read_labels(
    runtime: Runtime,
    path: PathLike,
    selection: Selection,
    missing: str | Sequence[str] | None,
    options: dict[str, Any],
    place: Callable[[Shape, DType], Layout],
) -> tuple[Array, HostArray]:
    from mgdense.io.labels import coded

    found = find(full := absolute(path), options.get("format"))
    if found.format not in (PARQUET, TEXT):
        raise InvalidDataError(f"{full}: labels are read from CSV and Parquet; use read()")
    table = _opened(runtime, found, selection, FLOAT64, options, "open_labels")
    if table.shape[1:] not in ((), (1,)):
        raise InvalidDataError(
            f"{full} gives {table.shape[1]} columns, and labels are one; name it (--columns), or "
            "if labels were split at their spaces, give delimiter=',' (--delimiter)"
        )
    module = import_module(f"mgdense.io.{found.format.module}")
    marks = module.MISSING_LABELS if missing is None else missing
    source, labels = coded(table, runtime, frozenset([marks] if isinstance(marks, str) else marks))
    node = Node(place(source.shape, source.dtype), source.dtype, Read((), source))
    return Array(runtime, evaluator.persist(runtime, node)), np.array(labels, str)


def read_keys(
    runtime: Runtime, path: PathLike, columns: Columns, options: dict[str, Any]
) -> KeyTable:
    wanted: Any = columns if np.ndim(columns) else [columns]
    if columns is None or not len(wanted):
        raise InvalidDataError(f"read_keys needs the names or numbers of columns, got {columns!r}")
    found = find(full := absolute(path), options.get("format"))
    if found.format not in (PARQUET, TEXT):
        raise InvalidDataError(f"{full}: keys are read only from CSV and Parquet; convert it")
    return _keys(runtime, found, options, Selection(wanted, None))


def _keys(
    runtime: Runtime, found: Found, options: dict[str, Any], selection: Selection
) -> KeyTable:
    from mgdense.io.keys.opening import file_table

    return file_table(found.path, _opened(runtime, found, selection, FLOAT64, options, "open_keys"))


def read_stored(
    runtime: Runtime, path: PathLike, selection: Selection, options: dict[str, Any]
) -> tuple[KeyTable | None, KeyTable | None]:
    from mgdense.io.keys.stored import stored_tables

    found = find(absolute(path), options.get("format"))
    given = given_options(found.path, found.format.options, options)
    return stored_tables(found, selection, given, partial(_keys, runtime, found, options))
