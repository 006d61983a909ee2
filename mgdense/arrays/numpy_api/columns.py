"""What each of NumPy's functions does with column names."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from mgdense.arrays.columns.checks import (
    ELEMENTWISE,
    JOIN,
    PAIRWISE,
    Rule,
    check_elementwise,
    check_joined,
    check_product,
)
from mgdense.arrays.columns.names import (
    COLUMNS,
    ROWS,
    Names,
    after_join,
    after_transpose,
    along,
    elementwise,
    join,
    lie_along,
    of,
)
from mgdense.layout import Shape


def _stacked(shape: Shape, arrays: Any, axis: int = 0) -> Names | None:
    """For a join that first makes each vector one row, or along axis 1 one column."""
    joining, other = (COLUMNS, ROWS) if axis % 2 else (ROWS, COLUMNS)

    def as_matrix(operand: Any) -> Names | None:
        if (names := of(operand)) is None or len(operand.shape) == 2:
            return names
        return Names(names.labels, joining if names.axis is None else other)

    return join([*map(as_matrix, arrays)], joining, shape)


def _stacking(axis: int) -> Rule:
    return Rule(
        lambda tup: check_joined(tup, axis, stacks=True),
        lambda shape, tup: _stacked(shape, tup, axis),
    )


def _cumulative(shape: Shape, a: Any, axis: Any = None, *_: Any, **__: Any) -> Names | None:
    return along(shape, a, axis)


def _taken_along(shape: Shape, arr: Any, indices: Any, axis: Any = -1) -> Names | None:
    return along(shape, arr, axis) if shape[1:] == np.shape(arr)[1:] else None


def _reduced(shape: Shape, a: Any, axis: Any = None, *_: Any, **__: Any) -> Names | None:
    if axis is None or (names := of(a)) is None or len(a.shape) < 2:
        return None
    if names.axis in [int(each) % 2 - 2 for each in np.ravel(axis)]:
        return None
    return names if len(shape) == 2 else Names(names.labels)


def _quantiles(shape: Shape, a: Any, q: Any, axis: Any = None, *_: Any, **__: Any) -> Names | None:
    names = _reduced(shape, a, axis)
    return Names(names.labels) if names and np.ndim(q) else names


def _where(shape: Shape, condition: Any, *choices: Any) -> Names | None:
    """The values come from the choices, so the condition counts only if no choice does."""
    if not choices:
        return None
    whole = any(of(choice) and choice.shape == shape for choice in choices)
    return elementwise(shape, *(choices if whole else (condition, *choices)))


def _transpose(shape: Shape, a: Any, axes: Any = None) -> Names | None:
    same = axes is not None and [int(axis) % 2 for axis in np.ravel(axes)] == [0, 1]
    return of(a) if same else after_transpose(of(a), len(shape))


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


def _dot(shape: Shape, a: Any, b: Any, out: None = None) -> Names | None:
    return None if np.ndim(a) and np.ndim(b) else elementwise(shape, a, b)


def _check_diff(
    a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None
) -> None:
    check_joined([prepend, a, append], axis)


def _check_average(a: Any, axis: Any = None, weights: Any = None, *_: Any, **__: Any) -> None:
    if axis in (0, -2) and np.ndim(weights) < np.ndim(a):
        check_product(a, weights, trans_a=True)
    else:
        check_elementwise(a, weights)


def _check_variables(
    m: Any = None, y: Any = None, rowvar: bool = True, *_: Any, x: Any = None, **__: Any
) -> None:
    """Of `np.cov` or `np.corrcoef`, which join their two operands."""
    check_joined([m, x, y], 0 if rowvar else 1, stacks=True)


def _each(functions: str, rule: Rule) -> dict[Any, Rule]:
    return {getattr(np, name): rule for name in functions.split()}


RULES: dict[Any, Rule] = {
    **_each("clip nan_to_num round around isclose isposinf isneginf copy astype", ELEMENTWISE),
    **_each("allclose array_equal vdot", PAIRWISE),
    **_each(
        "sum prod mean var std min max amin amax argmin argmax all any count_nonzero median "
        "nansum nanprod nanmean nanvar nanstd nanmin nanmax nanargmin nanargmax nanmedian",
        Rule(names=_reduced),
    ),
    **_each("quantile nanquantile percentile nanpercentile", Rule(names=_quantiles)),
    **_each("sort argsort", Rule(names=along)),
    **_each("cumsum cumprod nancumsum nancumprod", Rule(names=_cumulative)),
    **_each("cov corrcoef", Rule(_check_variables)),
    np.average: Rule(_check_average, _reduced),
    np.linalg.norm: Rule(names=lambda s, x, ord=0, axis=None, keepdims=0: _reduced(s, x, axis)),
    np.isin: Rule(names=lambda shape, element, *_, **__: elementwise(shape, element)),
    np.digitize: Rule(names=lambda shape, x, *_, **__: elementwise(shape, x)),
    np.diff: Rule(_check_diff, lambda shape, a, n=1, axis=-1, *_, **__: along(shape, a, axis)),
    np.take_along_axis: Rule(names=_taken_along),
    np.where: Rule(check_elementwise, _where),
    np.dot: Rule(lambda a, b, out=None: check_product(a, b), _dot),
    np.transpose: Rule(names=_transpose),
    np.roll: Rule(names=_rolled),
    np.take: Rule(names=_taken),
    np.concatenate: JOIN,
    np.hstack: Rule(
        lambda tup: check_joined(tup, 1), lambda shape, tup: after_join(shape, tup, -1)
    ),
    np.stack: Rule(partial(check_joined, stacks=True), _stacked),
    np.vstack: _stacking(0),
    np.column_stack: _stacking(1),
}
