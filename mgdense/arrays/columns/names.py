"""Where column names go in each operation. Where that is in doubt, the result has none."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mgdense.expr.dtypes import HostArray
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
    labels = getattr(operand, "columns", None) if len(getattr(operand, "shape", ())) == 2 else None
    if labels is None or not all(isinstance(label, str) for label in labels):
        return None
    return Names(tuple(map(str, labels)))


def transposed(names: Names | None, ndim: int) -> Names | None:
    if names is None or ndim < 2:
        return names
    return Names(names.labels, ROWS if names.axis == COLUMNS else COLUMNS)


def viewed(names: Names | None, window: Window | None) -> Names | None:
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


def picked(names: Names | None, index: HostArray, axis: int, ndim: int) -> Names | None:
    """After a mask or a list of positions has picked along `axis`."""
    if names is None or not lie_along(names, axis, ndim):
        return names
    return Names(tuple(np.array(names.labels, object)[index]), names.axis)


def after_row_filter(operand: Any) -> Names | None:
    names = of(operand)
    return None if names is None or lie_along(names, 0, len(operand.shape)) else names


def elementwise(operands: Sequence[Any], shape: Shape) -> Names | None:
    """What the largest operands agree on, of those whose names are not broadcast."""
    largest, agreed = -1, None
    for operand in operands:
        if (names := of(operand)) is None or len(own := operand.shape) != len(shape):
            continue
        if names.axis is None or own[names.axis] == shape[names.axis]:
            if (size := math.prod(own)) > largest:
                largest, agreed = size, names
            elif size == largest and names is not agreed and names != agreed:
                agreed = None
    return agreed


def updated(target: Names | None, values: Names | None) -> Names | None:
    """A target keeps its names, unless it has none or its new values put them in another order."""
    if target is None or values is None:
        return target or values
    return values if sorted(values.labels) == sorted(target.labels) else target


def joined(operands: Sequence[Any], axis: int, shape: Shape) -> Names | None:
    """Of a concatenation along `axis` that gave `shape`."""
    return _joined([*map(of, operands)], axis, shape)


def _joined(parts: Sequence[Names | None], axis: int, shape: Shape) -> Names | None:
    named, axis = [names for names in parts if names is not None], axis % len(shape) - len(shape)
    if any(names.axis != axis for names in named):
        return _agreed(set(named))
    labels = tuple(label for names in named for label in names.labels)
    # A name that two operands bear, as in [X, X**2], would not tell their columns apart.
    distinct = len(set(labels)) == sum(len(set(names.labels)) for names in named)
    return Names(labels, axis) if named and distinct and len(labels) == shape[axis] else None


def _agreed(claims: set[Names]) -> Names | None:
    return next(iter(claims)) if len(claims) == 1 else None


def _stacked(axis: int) -> Rule:
    """For a join that first makes each vector one row, or with `COLUMNS` one column."""
    other = ROWS if axis == COLUMNS else COLUMNS

    def upright(operand: Any) -> Names | None:
        if (names := of(operand)) is None or len(operand.shape) == 2:
            return names
        return Names(names.labels, axis if names.axis is None else other)

    return lambda shape, tup, **_: _joined([*map(upright, tup)], axis, shape)


def _reduced(shape: Shape, a: Any, axis: Any = None, *_: Any, **__: Any) -> Names | None:
    if axis is None or (names := of(a)) is None or len(a.shape) < 2:
        return None
    if names.axis in [int(each) % 2 - 2 for each in np.ravel(axis)]:
        return None
    return names if len(shape) == 2 else Names(names.labels)


def along(shape: Shape, a: Any, axis: Any = -1, *_: Any, **__: Any) -> Names | None:
    """For work that reorders or combines values along one axis, and keeps the other."""
    names = of(a)
    if names is None or len(shape) != len(a.shape) or (axis is None and len(shape) > 1):
        return None
    return None if lie_along(names, (axis or 0) % len(shape), len(shape)) else names


def _quantiles(shape: Shape, a: Any, q: Any, axis: Any = None, *_: Any, **__: Any) -> Names | None:
    names = _reduced(shape, a, axis)
    return Names(names.labels) if names and np.ndim(q) else names


def _where(shape: Shape, condition: Any, *choices: Any) -> Names | None:
    """The values come from the choices, so the condition counts only if no choice does."""
    if not choices:
        return None
    whole = any(of(choice) and choice.shape == shape for choice in choices)
    return elementwise(choices if whole else (condition, *choices), shape)


def _transpose(shape: Shape, a: Any, axes: Any = None) -> Names | None:
    same = axes is not None and [int(axis) % 2 for axis in np.ravel(axes)] == [0, 1]
    return of(a) if same else transposed(of(a), len(shape))


def _rolled(shape: Shape, a: Any, shift: Any, axis: Any = None) -> Names | None:
    if (names := of(a)) is None or (axis is None and len(shape) > 1):
        return None
    own = 0 if names.axis is None else names.axis % len(shape)
    moves = np.broadcast(np.asarray(shift, object), np.asarray(0 if axis is None else axis, object))
    at = -sum(count for count, along in moves if along % len(shape) == own) % max(shape[own], 1)
    return Names(names.labels[at:] + names.labels[:at], names.axis)


def _taken(
    shape: Shape, a: Any, indices: Any, axis: Any = None, out: None = None, mode: Any = "raise"
) -> Names | None:
    names, ndim = of(a), len(a.shape)
    if names is None or len(shape) != ndim or (axis is None and ndim > 1):
        return None
    if not lie_along(names, (axis or 0) % ndim, ndim):
        return names
    labels = np.take(np.array(names.labels, object), np.asarray(indices, int), mode=mode)
    return Names(tuple(labels), names.axis)


def of_operands(shape: Shape, *args: Any, **kwargs: Any) -> Names | None:
    return elementwise((*args, *kwargs.values()), shape)


def _dot(shape: Shape, a: Any, b: Any, out: None = None) -> Names | None:
    return None if np.ndim(a) and np.ndim(b) else elementwise((a, b), shape)


Rule = Callable[..., Names | None]
"""Takes the result's shape, and then the arguments of a NumPy function."""

_ELEMENTWISE = "clip nan_to_num round around isclose isposinf isneginf copy astype"
_REDUCTIONS = (
    "sum prod mean var std min max amin amax argmin argmax all any count_nonzero "
    "nansum nanprod nanmean nanvar nanstd nanmin nanmax nanargmin nanargmax "
    "median nanmedian average"
)

RULES: dict[Any, Rule] = {
    **{getattr(np, name): of_operands for name in _ELEMENTWISE.split()},
    **{getattr(np, name): _reduced for name in _REDUCTIONS.split()},
    np.linalg.norm: lambda shape, x, ord=None, axis=None, *_, **__: _reduced(shape, x, axis),
    **dict.fromkeys((np.quantile, np.nanquantile, np.percentile, np.nanpercentile), _quantiles),
    **dict.fromkeys((np.sort, np.argsort), along),
    **dict.fromkeys(
        (np.cumsum, np.cumprod, np.nancumsum, np.nancumprod),
        lambda shape, a, axis=None, *_, **__: along(shape, a, axis),
    ),
    np.isin: lambda shape, element, *_, **__: elementwise([element], shape),
    np.digitize: lambda shape, x, *_, **__: elementwise([x], shape),
    np.diff: lambda shape, a, n=1, axis=-1, *_, **__: along(shape, a, axis),
    np.take_along_axis: lambda shape, arr, indices, axis=-1: (
        along(shape, arr, axis) if shape[1:] == np.shape(arr)[1:] else None
    ),
    np.where: _where,
    np.dot: _dot,
    np.transpose: _transpose,
    np.concatenate: lambda shape, arrays, axis=0, **_: joined(arrays, axis, shape),
    np.hstack: lambda shape, tup, **_: joined(tup, COLUMNS, shape),
    np.roll: _rolled,
    np.take: _taken,
    np.stack: lambda shape, arrays, axis=0: _stacked(COLUMNS if axis % 2 else ROWS)(shape, arrays),
    np.vstack: _stacked(ROWS),
    np.column_stack: _stacked(COLUMNS),
}


def as_positions(columns: Sequence[str] | None, key: Any) -> Any:
    """An index in which a name, or a list of names, stands for those columns of all the rows."""
    rows, wanted = slice(None), key
    if type(key) is tuple and len(key) == 2 and not isinstance(key[0], str | None):
        rows, wanted = key
    if isinstance(wanted, str):
        return rows, _position(columns, wanted)
    is_text = getattr(getattr(wanted, "dtype", None), "kind", "") in ("O", "U", "T")
    is_listed = (is_text or type(wanted) in (list, tuple)) and len(wanted)
    if is_listed and all(isinstance(name, str) for name in wanted):
        return rows, [_position(columns, name) for name in wanted]
    return key


def _position(columns: Sequence[str] | None, name: str) -> int:
    if columns is None:
        raise KeyError(f"no column {name!r}: only a matrix with names has one; see with_columns")
    if (count := columns.count(name)) != 1:
        raise KeyError(f"{count or 'no'} columns are named {name!r}, among {shown(columns)}")
    return columns.index(name)


def shown(labels: Sequence[str]) -> str:
    return ", ".join(map(repr, labels[:20])) + ", ..." * (len(labels) > 20)
