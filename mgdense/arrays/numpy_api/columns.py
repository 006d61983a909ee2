"""What each of NumPy's functions does with column names."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mgdense.arrays.columns import checks, names
from mgdense.arrays.columns.checks import ELEMENTWISE, JOIN, PAIRWISE, Rule, check_joined
from mgdense.arrays.columns.names import COLUMNS, ROWS, Names
from mgdense.layout import Shape


def _stacked(shape: Shape, arrays: Any, axis: int = 0) -> Names | None:
    """For a join that first makes each vector one row, or along axis 1 one column."""
    joining, other = (COLUMNS, ROWS) if axis % 2 else (ROWS, COLUMNS)

    def as_matrix(operand: Any) -> Names | None:
        if (named := names.of(operand)) is None or len(operand.shape) == 2:
            return named
        return Names(named.labels, joining if named.axis is None else other)

    return names.after_join(shape, arrays, joining, as_matrix)


def _joining(axis: int, stacks: bool, name: Callable[..., Names | None]) -> Rule:
    return Rule(
        lambda tup: check_joined(tup, axis, stacks=stacks),
        lambda shape, tup: name(shape, tup, axis),
    )


def _cumulative(shape: Shape, a: Any, axis: Any = None, *_: Any, **__: Any) -> Names | None:
    return names.along(shape, a, axis)


def _taken_along(shape: Shape, arr: Any, indices: Any, axis: Any = -1) -> Names | None:
    return names.along(shape, arr, axis) if shape[1:] == np.shape(arr)[1:] else None


def _reduced(shape: Shape, a: Any, axis: Any = None, *_: Any, **__: Any) -> Names | None:
    if axis is None or (named := names.of(a)) is None or len(a.shape) < 2:
        return None
    if named.axis in [int(each) % 2 - 2 for each in np.ravel(axis)]:
        return None
    return named if len(shape) == 2 else Names(named.labels)


def _quantiles(shape: Shape, a: Any, q: Any, axis: Any = None, *_: Any, **__: Any) -> Names | None:
    named = _reduced(shape, a, axis)
    return Names(named.labels) if named and np.ndim(q) else named


def _where(shape: Shape, condition: Any, *choices: Any) -> Names | None:
    """The values come from the choices, so the condition counts only if no choice does."""
    if not choices:
        return None
    whole = any(names.of(choice) and choice.shape == shape for choice in choices)
    return names.elementwise(shape, *(choices if whole else (condition, *choices)))


def _transpose(shape: Shape, a: Any, axes: Any = None) -> Names | None:
    same = axes is not None and [int(axis) % 2 for axis in np.ravel(axes)] == [0, 1]
    return names.of(a) if same else names.after_transpose(names.of(a), len(shape))


def _rolled(shape: Shape, a: Any, shift: Any, axis: Any = None) -> Names | None:
    if (named := names.of(a)) is None or (axis is None and len(shape) > 1):
        return None
    own = 0 if named.axis is None else named.axis % len(shape)
    moves = np.broadcast(np.asarray(shift, object), np.asarray(0 if axis is None else axis, object))
    at = -sum(count for count, each in moves if each % len(shape) == own) % max(shape[own], 1)
    return Names(named.labels[at:] + named.labels[:at], named.axis)


def _taken(
    shape: Shape, a: Any, indices: Any, axis: Any = None, out: None = None, mode: Any = "raise"
) -> Names | None:
    named, ndim = names.of(a), len(a.shape)
    if named is None or len(shape) != ndim or (axis is None and ndim > 1):
        return None
    if not names.lie_along(named, (axis or 0) % ndim, ndim):
        return named
    labels = np.take(np.array(named.labels, object), np.asarray(indices, int), mode=mode)
    return Names(tuple(labels), named.axis)


def _dot(shape: Shape, a: Any, b: Any, out: None = None) -> Names | None:
    return None if np.ndim(a) and np.ndim(b) else names.elementwise(shape, a, b)


def _check_diff(
    a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None
) -> None:
    check_joined([prepend, a, append], axis)


def _check_average(a: Any, axis: Any = None, weights: Any = None, *_: Any, **__: Any) -> None:
    if axis in (0, -2) and np.ndim(weights) < np.ndim(a):
        checks.check_product(a, weights, trans_a=True)
    else:
        checks.check_elementwise(a, weights)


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
    **_each("sort argsort", Rule(names=names.along)),
    **_each("cumsum cumprod nancumsum nancumprod", Rule(names=_cumulative)),
    **_each("cov corrcoef", Rule(_check_variables)),
    np.average: Rule(_check_average, _reduced),
    np.linalg.norm: Rule(names=lambda s, x, ord=0, axis=None, keepdims=0: _reduced(s, x, axis)),
    np.isin: Rule(names=lambda shape, element, *_, **__: names.elementwise(shape, element)),
    np.digitize: Rule(names=lambda shape, x, *_, **__: names.elementwise(shape, x)),
    np.diff: Rule(_check_diff, lambda s, a, n=1, axis=-1, *_, **__: names.along(s, a, axis)),
    np.take_along_axis: Rule(names=_taken_along),
    np.where: Rule(checks.check_elementwise, _where),
    np.dot: Rule(lambda a, b, out=None: checks.check_product(a, b), _dot),
    np.transpose: Rule(names=_transpose),
    np.roll: Rule(names=_rolled),
    np.take: Rule(names=_taken),
    np.concatenate: JOIN,
    np.hstack: _joining(-1, False, names.after_join),
    np.stack: Rule(partial(check_joined, stacks=True), _stacked),
    np.vstack: _joining(0, True, _stacked),
    np.column_stack: _joining(1, True, _stacked),
}
