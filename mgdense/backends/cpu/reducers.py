"""Each reduction as three NumPy functions. `kernels/reducers.cuh` keeps the same state words."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mgdense.expr.dtypes import FLOAT64, INT64, DType, HostArray, accumulator
from mgdense.expr.reducers import Reducer

State = tuple[HostArray, ...]


class Definition(NamedTuple):
    identity: tuple[np.generic, ...]
    """The state of no elements. Its types are the types of the state's words."""
    tile: Callable[..., State]
    """`(values, [positions,] axis)` of a matrix."""
    merge: Callable[[State, State], State]
    finish: Callable[[State, float], Any] = lambda state, parameter: state[0]


def _folding(ufunc: np.ufunc, identity: np.generic) -> Definition:
    """A state of one word that a ufunc folds."""
    return Definition(
        (identity,),
        lambda x, axis: (ufunc.reduce(x.astype(identity.dtype, copy=False), axis=axis),),
        lambda a, b: (ufunc(a[0], b[0]),),
    )


def _exact(ufunc: np.ufunc, identity: np.generic) -> Definition:
    """The same for a ufunc that never rounds, so that a tile need not be widened first."""
    return _folding(ufunc, identity)._replace(
        tile=lambda x, axis: (ufunc.reduce(x, axis=axis).astype(identity.dtype),)
    )


def _extreme(wide: DType, largest: bool) -> np.generic:
    limits = (-np.inf, np.inf) if wide.kind == "f" else (np.iinfo(wide).min, np.iinfo(wide).max)
    return wide.type(limits[largest])  # type: ignore[no-any-return]


# Blue's thresholds and scales: no square overflows or underflows in its own class.
_TINY, _HUGE, _SCALE_UP, _SCALE_DOWN = 2.0**-511, 2.0**486, 2.0**537, 2.0**-538


def _scaled_squares(x: HostArray, axis: int) -> State:
    ordinary = np.einsum("ij,ij->i" if axis else "ij,ij->j", x, x)
    # In this range nothing overflowed, and whatever underflowed is too small to count.
    if ordinary.min() > 2.0**-900 and ordinary.max() < _HUGE**2:
        return np.zeros_like(ordinary), ordinary, np.zeros_like(ordinary)
    size = np.abs(x)
    tiny, huge = size < _TINY, size > _HUGE
    classes = ((tiny, _SCALE_UP), (~(tiny | huge), 1.0), (huge, _SCALE_DOWN))
    return tuple(np.square(np.where(members, size, 0) * by).sum(axis) for members, by in classes)


def _scaled_norm(state: State, parameter: float) -> Any:
    tiny, ordinary, huge = state
    large = np.sqrt(huge + ordinary * _SCALE_DOWN * _SCALE_DOWN) / _SCALE_DOWN
    return np.where(huge > 0, large, np.hypot(np.sqrt(ordinary), np.sqrt(tiny) / _SCALE_UP))


def _dot(x: HostArray, y: HostArray, axis: int) -> State:
    """Through BLAS, where `y` is one vector repeated, as it is in a matrix-vector product."""
    if y.strides[1 - axis]:
        return (np.einsum("ij,ij->i" if axis else "ij,ij->j", x, y, dtype=FLOAT64),)
    return ((x @ y[0] if axis else y[:, 0] @ x).astype(FLOAT64, copy=False),)


def _arg_best(wide: DType, largest: bool, skip_nan: bool) -> Definition:
    fold = ((np.minimum, np.maximum), (np.fmin, np.fmax))[skip_nan][largest]
    beats = np.greater if largest else np.less
    none = np.iinfo(np.int64).max

    def tile(x: HostArray, positions: HostArray, axis: int) -> State:
        best = fold.reduce(x, axis=axis, keepdims=True)
        hits = x == best if skip_nan else (x == best) | (x != x)
        first = np.where(hits, positions, none).min(axis)
        return best.squeeze(axis).astype(wide), np.where(first == none, -1, first)

    def merge(a: State, b: State) -> State:
        a_nan, b_nan = a[0] != a[0], b[0] != b[0]
        tie = (a[0] == b[0]) | (a_nan & b_nan)
        better = np.where(tie, b[1] < a[1], beats(b[0], a[0]) | b_nan)
        takes_b = (b[1] >= 0) & ((a[1] < 0) | better)
        return np.where(takes_b, b[0], a[0]), np.where(takes_b, b[1], a[1])

    return Definition((wide.type(0), np.int64(-1)), tile, merge, lambda state, _: state[1])


def _moments(skip_nan: bool, root: bool) -> Definition:
    def tile(values: HostArray, axis: int) -> State:
        x = values.astype(FLOAT64)
        present = ~np.isnan(x) if skip_nan else True
        count = np.broadcast_to(present, x.shape).sum(axis, FLOAT64) if skip_nan else x.shape[axis]
        shift = np.fmax.reduce(x, axis=axis, keepdims=True) if skip_nan else x.take([0], axis)
        x -= shift
        offset = x.sum(axis, where=present) / count
        x -= np.expand_dims(offset, axis)
        squares = np.square(x, out=x).sum(axis, where=present)
        return np.full(offset.shape, count, FLOAT64), shift.squeeze(axis), offset, squares

    def merge(a: State, b: State) -> State:
        # Chan's update. The mean stays split in two, so a large one costs no digits.
        count = a[0] + b[0]
        share, gap = b[0] / count, (b[1] - a[1]) + (b[2] - a[2])
        both = count, a[1], a[2] + gap * share, a[3] + b[3] + gap * gap * a[0] * share
        return tuple(
            np.where(b[0] == 0, ours, np.where(a[0] == 0, theirs, merged))
            for ours, theirs, merged in zip(a, b, both, strict=True)
        )

    def finish(state: State, ddof: float) -> Any:
        freedom = state[0] - ddof
        variance = state[3] / np.maximum(freedom, 0)
        if skip_nan:
            variance = np.where(freedom > 0, variance, np.nan)
        return np.sqrt(variance) if root else variance

    return Definition((np.float64(0),) * 4, tile, merge, finish)


@cache
def definition(reducer: Reducer) -> Definition:
    kind, wide = reducer.kind, accumulator(reducer.argument)
    skip_nan = kind.startswith("nan")
    total = _folding(np.add, np.float64(0))
    match kind:
        case "sum":
            return _folding(np.add, wide.type(0))
        case "mean":
            return total._replace(finish=lambda state, count: state[0] / count)
        case "root_of_sum":
            return total._replace(finish=lambda state, _: np.sqrt(state[0]))
        case "scaled_norm":
            zeros = (np.float64(0),) * 3
            return Definition(
                zeros, _scaled_squares, lambda a, b: tuple(map(np.add, a, b)), _scaled_norm
            )
        case "dot" | "row_dot":
            return total._replace(tile=_dot)
        case "prod":
            return _folding(np.multiply, wide.type(1))
        case "all":
            return _exact(np.minimum, INT64.type(1))
        case "any":
            return _exact(np.maximum, INT64.type(0))
        case "min":
            return _exact(np.minimum, _extreme(wide, largest=True))
        case "max":
            return _exact(np.maximum, _extreme(wide, largest=False))
        case "nanmin" | "nanmax":
            return _exact(np.fmax if kind == "nanmax" else np.fmin, np.float64(np.nan))
        case "argmin" | "argmax" | "nanargmin" | "nanargmax":
            return _arg_best(wide, kind.endswith("max"), skip_nan)
        case "var" | "std" | "nanvar" | "nanstd":
            return _moments(skip_nan, root=kind.endswith("std"))
    raise KeyError(kind)
