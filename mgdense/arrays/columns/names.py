"""Where column names go in each operation. Where that is in doubt, the result has none."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mgdense.expr.window import Window
from mgdense.layout import Shape, as_slice

COLUMNS, ROWS = -1, -2


class Names(NamedTuple):
    """Column names, and the axis that they lie along, counted from the right as in broadcasting.

    A transpose has them along its rows, and a row along its only axis. A vector that is one
    column has one name and no axis. Only those along a matrix's columns show.
    """

    labels: tuple[str, ...]
    axis: int | None = COLUMNS


def of(operand: Any) -> Names | None:
    """The names of an Array, or of a frame whose columns have text for names."""
    if (names := getattr(operand, "_names", False)) is None or isinstance(names, Names):
        return names
    if (labels := getattr(operand, "columns", None)) is None:
        return None
    is_named = len(getattr(operand, "shape", ())) == 2 and all(isinstance(x, str) for x in labels)
    return Names(tuple(map(str, labels))) if is_named else None


def of_columns(names: Names | None, ndim: int) -> tuple[str, ...] | None:
    """The names that a user sees, which are only those of a matrix's columns."""
    return names.labels if names and names.axis == COLUMNS and ndim == 2 else None


def after_transpose(names: Names | None, ndim: int) -> Names | None:
    if names is None or ndim < 2:
        return names
    return Names(names.labels, ROWS if names.axis == COLUMNS else COLUMNS)


def after_view(names: Names | None, window: Window | None) -> Names | None:
    if names is None or window is None:
        return names
    ndim = len(window.shape)
    if names.axis is None:
        labels, dim = names.labels, None
    else:
        labels = names.labels[as_slice(window.region()[names.axis])]
        dim = window.axes[names.axis].dim
    if dim is not None:
        return Names(labels, dim - ndim)
    # One column is left. An axis that `None` added beside its rows bears its name.
    rows = {axis.dim for axis in window.axes} - {None}
    if not rows:
        return None
    return Names(labels, None if ndim == 1 else ROWS if 1 in rows else COLUMNS)


def lie_along(names: Names | None, axis: int, ndim: int) -> bool:
    return names is not None and names.axis == axis - ndim


def after_row_filter(operand: Any) -> Names | None:
    names = of(operand)
    return None if names is None or lie_along(names, 0, len(operand.shape)) else names


def elementwise(shape: Shape, *operands: Any, **more: Any) -> Names | None:
    """The names that the largest operands agree on. Names that are broadcast do not count."""
    largest, agreed = -1, None
    for operand in (*operands, *more.values()) if more else operands:
        if type(operand) in (str, int, float) or (names := of(operand)) is None:
            continue
        if len(own := operand.shape) != len(shape):
            continue
        if (axis := names.axis) is None or own[axis] == shape[axis]:
            if (size := math.prod(own)) > largest:
                largest, agreed = size, names
            elif size == largest and names is not agreed and names != agreed:
                agreed = None
    return agreed


def after_update(target: Names | None, values: Names | None) -> Names | None:
    """A target keeps its names, unless it has none or its new values put them in another order."""
    if target is None or values is None:
        return target or values
    return values if sorted(values.labels) == sorted(target.labels) else target


def after_join(
    shape: Shape, arrays: Sequence[Any], axis: int = 0, names_of: Callable[[Any], Names | None] = of
) -> Names | None:
    """The names of a concatenation along `axis` that gave `shape`."""
    named, axis = [*filter(None, map(names_of, arrays))], axis % len(shape) - len(shape)
    if any(names.axis != axis for names in named):
        return named[0] if len(set(named)) == 1 else None
    labels = tuple(label for names in named for label in names.labels)
    # A name that two operands bear, as in [X, X**2], would not tell their columns apart.
    distinct = len(set(labels)) == sum(len(set(names.labels)) for names in named)
    return Names(labels, axis) if named and distinct and len(labels) == shape[axis] else None


def along(shape: Shape, a: Any, axis: Any = -1, *_: Any, **__: Any) -> Names | None:
    """The names after work that reorders or combines values along one axis."""
    names = of(a)
    if names is None or len(shape) != len(a.shape) or (axis is None and len(shape) > 1):
        return None
    return None if lie_along(names, (axis or 0) % len(shape), len(shape)) else names


def format_labels(labels: Sequence[str]) -> str:
    return ", ".join(map(repr, labels[:20])) + ", ..." * (len(labels) > 20)
