"""Column names in an index, and the names that an index leaves."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.arrays.columns import checks, names
from mgdense.arrays.columns.names import Names, format_labels
from mgdense.eager.indexing.indexing import index_values
from mgdense.expr.dtypes import BOOL
from mgdense.expr.nodes import Node
from mgdense.ops import views
from mgdense.ops.creation import local
from mgdense.ops.indexing.keys import Index, check_mask_length, checked_picks, entries
from mgdense.runtime.base import Runtime


def as_positions(named: Names | None, ndim: int, key: Any) -> Any:
    """An index in which a name, or a list of names, stands for those columns of all the rows."""
    rows, wanted = slice(None), key
    if type(key) is tuple and len(key) == 2 and not isinstance(key[0], str | None):
        rows, wanted = key
    if isinstance(wanted, str):
        return rows, _position(named, ndim, wanted)
    is_text = getattr(getattr(wanted, "dtype", None), "kind", "") in ("O", "U", "T")
    is_listed = (is_text or type(wanted) in (list, tuple)) and len(wanted)
    if is_listed and all(isinstance(name, str) for name in wanted):
        return rows, [_position(named, ndim, name) for name in wanted]
    return key


def _position(named: Names | None, ndim: int, name: str) -> int:
    if (columns := names.of_columns(named, ndim)) is None:
        raise KeyError(f"no column {name!r}: only a matrix with names has one; see with_columns")
    if (count := columns.count(name)) != 1:
        raise KeyError(
            f"{count or 'no'} columns are named {name!r}, among {format_labels(columns)}"
        )
    return columns.index(name)


def select(runtime: Runtime, node: Node, named: Names, key: Index) -> tuple[Index, Names | None]:
    """The key, with any list or mask of named columns evaluated, and the names of `node[key]`."""
    left = None if key.flags else names.after_view(named, key.window)
    if left is None or key.listed is None or not _picks_names(node, left, key):
        return key, left
    part, (axis, index) = views.view(node, key.window) if key.window else node, key.listed
    if index.dtype == BOOL:
        check_mask_length(index, part, axis, "X[mask]")
        picks = index_values(runtime, index)
    else:
        picks = checked_picks(index_values(runtime, index), part, axis)
    labels = tuple(np.array(left.labels, object)[picks])
    return key._replace(listed=(axis, local(picks))), Names(labels, left.axis)


def check_masks(node: Node, named: Names, key: Index, given: Any) -> None:
    """Checks the order of a mask made from another table, as in `X[:, Y.std(axis=0) > 0]`."""
    for mask in (x for x in entries(given) if getattr(x, "dtype", None) is BOOL):
        if key.flags:
            checks.check_names(named, checks.names_or_index(mask))
        elif (left := names.after_view(named, key.window)) and _picks_names(node, left, key):
            checks.check_names(Names(left.labels), checks.names_or_index(mask))


def _picks_names(node: Node, left: Names, key: Index) -> bool:
    """Whether the key has a list or mask along the axis that bears the names."""
    return key.listed is not None and left.axis == key.listed[0] - len((key.window or node).shape)
