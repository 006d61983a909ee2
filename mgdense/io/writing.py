"""Writing an array, or a table of several, in whichever format a path has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from importlib import import_module
from operator import call
from typing import Any

from mgdense.array import Array, checked
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import BFLOAT16
from mgdense.expr.nodes import Node
from mgdense.expr.operations import Write
from mgdense.handle import unwrapped
from mgdense.io.draft import Prepared, Request, SeenSink, check_target, draft
from mgdense.io.files import PathLike, absolute, given_options
from mgdense.io.formats import PARQUET, TEXT, to_write
from mgdense.layout import Layout, by_rows
from mgdense.ops import views
from mgdense.ops.elementwise import as_node, workable
from mgdense.runtime.base import Runtime


def write(
    x: Array | Mapping[str, Any],
    path: PathLike,
    *,
    overwrite: bool = False,
    dataset: str | None = None,
) -> None:
    """Saves `x` in the format of the suffix, with each worker writing its own blocks.

    It runs at the call. The output appears only once it is complete, so a failed write leaves an
    old one whole, and `x` may be read from the same path. `dataset` names the array in HDF5.
    No format has a type for bfloat16, so that is written as float32, exactly.

    A dict of vectors and matrices with equally many rows is a table, for Parquet or text, in which
    each keeps its type. A matrix under "p" gives the columns "p[0]", "p[1]", and so on.

    >>> mg.write({"id": ids, "score": X @ w}, "scores.parquet")
    """
    kind = to_write(full := absolute(path))
    if isinstance(x, Mapping):
        if kind not in (PARQUET, TEXT):
            raise InvalidDataError(
                f"{full}: only Parquet and text hold columns of several types; "
                "use .parquet or .csv, or join the columns into one matrix"
            )
        runtime, members, columns = _table(x)
        height, blocks = members[0].shape[0], max(members, key=lambda y: y.nbytes).layout
        layout = Layout((height, len(columns)), *((0, blocks.parts) if blocks.axis == 0 else ()))
    else:
        runtime, node = unwrapped(checked(x))
        members, layout, columns = [node], node.layout, x.columns  # type: ignore[assignment]
    members = [workable(y) if y.dtype == BFLOAT16 else y for y in members]
    given = given_options(full, kind.options * (kind.module == "hdf5"), {"dataset": dataset})
    check_target(target := full.resolve(), overwrite)
    with draft(target, overwrite) as unfinished:
        types = tuple(y.dtype for y in members for _ in range(y.shape[1])) if members[1:] else ()
        request = Request(unfinished, full, layout, members[0].dtype, columns, types)
        prepared: Prepared = import_module(f"mgdense.io.{kind.module}").prepare(request, **given)
        own = prepared.layout
        args = (views.relayout(y, Layout(y.shape, own.axis, own.parts, own.order)) for y in members)
        written = Write(tuple(args), SeenSink(prepared.sink, unfinished.parent))
        evaluator.blocks(runtime, Node(own, members[0].dtype, written))
        if prepared.finish is not None:
            runtime.map(call, [prepared.finish])


def _table(table: Mapping[str, Any]) -> tuple[Runtime, list[Node], tuple[str, ...]]:
    """Its members as matrices by rows, and the names of all their columns."""
    runtime, given = unwrapped(list(table.values()))
    members, columns = list[Node](), list[str]()
    for name, node in zip(table, map(as_node, given), strict=True):
        if not isinstance(name, str):
            raise TypeError(f"a table's names must be text, got {name!r}")
        if (
            not node.ndim
            or 0 in node.shape[1:]
            or (members and node.shape[0] != members[0].shape[0])
        ):
            shapes = {key: as_node(y).shape for key, y in zip(table, given, strict=True)}
            raise ShapeError(
                f"a table needs vectors or matrices with equally many rows, got {shapes}"
            )
        columns += [name] if node.ndim == 1 else [f"{name}[{j}]" for j in range(node.shape[1])]
        node = views.as_column(node) if node.ndim == 1 else node
        members.append(views.relayout(node, by_rows(node.layout)))
    if repeated := [name for name, count in Counter(columns).items() if count > 1]:
        raise ShapeError(f"a table needs distinct names, got {repeated[0]!r} twice; rename one")
    return runtime, members, tuple(columns)
