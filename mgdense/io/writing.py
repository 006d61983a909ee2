"""Writing an array, or a table of several, in whichever format a path has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from operator import call
from typing import TYPE_CHECKING, Any

import numpy as np

from mgdense.arrays.array import Array, checked
from mgdense.arrays.handle import unwrapped
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import BFLOAT16
from mgdense.expr.nodes import Node
from mgdense.io.common.columns import column_names
from mgdense.io.common.requests import Prepared, WriteRequest
from mgdense.io.formats import HDF5, TEXT, given_options, load, output_format
from mgdense.io.keys.public import Keys
from mgdense.io.storage.paths import PathLike, absolute
from mgdense.io.storage.staging import StagedSink, check_target, staged
from mgdense.layout import Layout, by_rows
from mgdense.ops import creation, views
from mgdense.ops.elementwise import as_node, workable
from mgdense.primitives.sources import Write
from mgdense.runtime.base import Runtime

if TYPE_CHECKING:
    from mgdense.io.keys.table import KeyTable


def write(
    x: Array | Keys | Mapping[Any, Any],
    path: PathLike,
    *,
    overwrite: bool = False,
    dataset: str | None = None,
    nulls: bool = False,
    drop_index: bool = False,
) -> None:
    """Saves `x` at `path`, in the format of its suffix. `overwrite` allows replacing what is there.

    It runs at the call, in one pass, with each worker writing its own blocks. The output appears
    only once it is complete, so a failed write leaves an old one whole, and `x` may be read from
    the same path. `dataset` names the array in HDF5. With `nulls`, NaN is a null in Parquet and an
    empty cell in text. No format has a type for bfloat16, so that is written as float32, exactly.
    `drop_index` allows replacing Parquet that has a pandas index with a table that lacks it.

    A dict of vectors, matrices and `Keys` with equally many rows is a table, for Parquet or text,
    in which each keeps its type. A matrix under "p" gives the columns "p[0]", "p[1]", and so on,
    and one under `None` keeps its own names. So do `Keys` of several columns.

    >>> ids, X = ctx.askeys({"id": ["007", "008"]}), ctx.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> mg.write({"id": ids, "total": X.sum(axis=1)}, "totals.csv", overwrite=True)
    >>> ctx.read_keys("totals.csv", ["id", "total"]).compute().to_pydict()
    {'id': ['007', '008'], 'total': ['3', '7']}
    """
    file_format = output_format(full := absolute(path))
    x = {None: x} if isinstance(x, Keys) else x
    for name, flag in (("nulls", nulls), ("drop_index", drop_index)):
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    if nulls and not file_format.is_table:
        raise InvalidDataError(f"{full}: only Parquet and text have nulls; leave nulls= out")
    columns: tuple[str, ...] | None
    if isinstance(x, Mapping):
        if not file_format.is_table:
            raise InvalidDataError(
                f"{full}: only Parquet and text hold columns of several types; "
                "use .parquet or .csv, or join the columns into one matrix"
            )
        runtime, members, keys, columns = _table(x)
        height, blocks = members[0].shape[0], _leading(members, keys).layout
        layout = Layout((height, len(columns)), *((0, blocks.parts) if blocks.axis == 0 else ()))
    else:
        (runtime, node), keys = unwrapped(checked(x)), [None]
        members, layout, columns = [node], node.layout, x.columns
    members = [workable(y) if y.dtype == BFLOAT16 else y for y in members]
    dtype = members[0].dtype
    types: list[Any] = []
    for member, table in zip(members, keys, strict=True) if members[1:] or any(keys) else ():
        types += table.schema if table else [member.dtype] * member.shape[1]
    given_options(full, HDF5.options if file_format is HDF5 else (), {"dataset": dataset})
    check_target(target := full.resolve(), overwrite)
    with staged(target, overwrite) as unfinished:
        request = WriteRequest(
            unfinished,
            full,
            layout,
            dtype,
            columns,
            tuple(types),
            bool(nulls),
            dataset,
            drop_index,
            runtime.tuning,
        )
        prepared: Prepared = load(file_format.writer).prepare(request)
        own, sink = prepared.layout, StagedSink(prepared.sink, unfinished.parent)
        if any(keys):
            from mgdense.io.keys.table import KeyedSink

            as_text = file_format is TEXT
            sink = KeyedSink(sink.sink, sink.folder, tuple(keys), as_text, runtime.tuning)
        args = (views.relayout(y, Layout(y.shape, own.axis, own.parts, own.order)) for y in members)
        evaluator.blocks(runtime, Node(own, dtype, Write(tuple(args), sink)))
        if prepared.finish is not None:
            runtime.map(call, [prepared.finish])


def _leading(members: list[Node], keys: list[KeyTable | None]) -> Node:
    """The member whose blocks the others take: the largest, since it costs most to move."""
    if numeric := [y for y, own in zip(members, keys, strict=True) if own is None]:
        return max(numeric, key=lambda y: y.nbytes)
    return max(members, key=lambda y: y.layout.n_blocks)


def _table(
    table: Mapping[Any, Any],
) -> tuple[Runtime, list[Node], list[KeyTable | None], tuple[str, ...]]:
    """A table's members as matrices split by rows, each one's keys or None, and all the names."""
    runtime, _ = unwrapped([y._rows if isinstance(y, Keys) else y for y in table.values()])
    table = {name: _keys_if_needed(runtime, name, value) for name, value in table.items()}
    _, given = unwrapped([y._rows if isinstance(y, Keys) else y for y in table.values()])
    members, keys, columns = list[Node](), list["KeyTable | None"](), list[str]()
    for (name, value), node in zip(table.items(), map(as_node, given), strict=True):
        if not isinstance(name, str | None):
            raise TypeError(f"a table's names must be text, got {name!r}")
        is_uneven = bool(members) and node.shape[:1] != members[0].shape[:1]
        if not node.ndim or 0 in node.shape[1:] or is_uneven:
            shapes = {key: as_node(y).shape for key, y in zip(table, given, strict=True)}
            raise ShapeError(
                f"a table needs vectors or matrices with equally many rows, got {shapes}"
            )
        columns += (names := _names(name, value, node))
        keys.append(value._table.renamed(names) if isinstance(value, Keys) else None)
        node = views.as_column(node) if node.ndim == 1 else node
        members.append(views.relayout(node, by_rows(node.layout)))
    if repeated := [name for name, count in Counter(columns).items() if count > 1]:
        raise ShapeError(f"a table needs distinct names, got {repeated[0]!r} twice; rename one")
    return runtime, members, keys, tuple(columns)


def _keys_if_needed(runtime: Runtime, name: str | None, value: Any) -> Any:
    """Turns a host column into keys if an Array might not hold it: text, nulls or uint64."""
    if isinstance(value, Array | Keys) or np.ndim(value) != 1:
        return value
    dtype = getattr(value, "dtype", None)
    is_numeric = isinstance(dtype, np.dtype) and dtype.kind in "biufV" and dtype != np.uint64
    if is_numeric and not np.ma.is_masked(value):
        return value
    from mgdense.io.keys.opening import memory_table

    held = memory_table({name if isinstance(name, str) else "0": value})
    return Keys(held, Array(runtime, creation.positions(Layout((held.height,)))))


def _names(name: str | None, value: Any, node: Node) -> tuple[str, ...]:
    if isinstance(value, Keys) and value.columns[1:]:
        return value.columns
    if name is None:
        return column_names(getattr(value, "columns", None), node.shape)
    return (name,) if node.ndim == 1 else tuple(f"{name}[{j}]" for j in range(node.shape[1]))
