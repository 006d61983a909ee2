"""Rows that sort, count, scan, or search for neighbours."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.spatial import distance

import mgdense as mg
from mgdense.cli.selftest.operands import Operands
from mgdense.cli.selftest.operations.row import (
    EXACT,
    ROUNDED,
    Operation,
    timed,
)


def _medians(d: Operands) -> Any:
    return (*(np.median(d.x, axis) for axis in (None, 0, 1)), np.nanquantile(d.holes, [0.1, 0.7]))


def _top(x: Any, k: int, axis: int) -> Any:
    if isinstance(x, mg.Array):
        return mg.topk(x, k, axis=axis)
    order = np.argsort(-x, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


def _sorts(d: Operands) -> Any:
    return np.sort(d.x, axis=0), np.sort(d.x, axis=1), np.argsort(np.floor(d.v), kind="stable")


def _counts(d: Operands) -> Any:
    distinct = np.unique(np.floor(d.x), return_counts=True)
    return *distinct, np.histogram(d.x, 64, (-4, 4))[0], np.bincount(np.digitize(d.v, [0, 1]))


def _groups(d: Operands) -> Any:
    labels = np.digitize(d.v, [0, 1, 2])
    if isinstance(d.x, mg.Array):
        return mg.group_reduce(d.x, labels, "var")
    return np.stack([d.x[labels == label].var(axis=0) for label in range(4)])


def _nearest(d: Operands, count: int, k: int) -> Any:
    if isinstance(d.x, mg.Array):
        return mg.neighbors(d.x, d.y[:count], k=k)
    distances = distance.cdist(d.y[:count], d.x)
    return np.sort(distances)[:, :k], np.argsort(distances)[:, :k]


def _close_pairs(d: Operands) -> Any:
    radius = 0.9 * len(d.w) ** 0.5
    if isinstance(d.x, mg.Array):
        return *mg.pairs_within(d.x[::16], radius)[:2], mg.duplicated(d.x[::16], radius)
    inside = np.triu(distance.cdist(d.x[::16], d.x[::16]) <= radius, 1)
    return *np.nonzero(inside), inside.any(axis=0)


def _numpy_close(d: Operands) -> Any:
    return np.triu(distance.cdist(d.twins, d.twins) <= 0.5, 1)


# fmt: off
FAMILIES: dict[str, list[Operation]] = {
    "order and counts": [
        Operation("quantiles", ROUNDED, _medians),
        Operation("topk", EXACT, lambda d: (*_top(d.x, 9, 0), *_top(d.x, 9, 1))),
        Operation("sorts", EXACT, _sorts),
        Operation("counts", EXACT, _counts),
        Operation("group_reduce", ROUNDED, _groups),
        Operation("cumsum", ROUNDED, lambda d: (d.x.cumsum(axis=0), d.x.cumsum(axis=1))),
        timed("np.median", ROUNDED, lambda d: np.median(d.x, axis=0), detail="axis 0"),
        timed("np.median", ROUNDED, lambda d: np.median(d.x, axis=1), detail="axis 1"),
        timed("np.nanmedian", ROUNDED, lambda d: np.nanmedian(d.gaps, axis=0)),
        timed("np.quantile np.percentile", ROUNDED, lambda d: np.quantile(d.x, [0.1, 0.7])),
        timed("np.nanquantile np.nanpercentile", ROUNDED, lambda d: np.nanquantile(d.gaps, 0.7)),
        timed("mg.topk", EXACT, lambda d: _top(d.x, d.k, 0)),
        timed("np.sort", EXACT, lambda d: np.sort(d.v), detail="vector"),
        timed("np.sort", EXACT, lambda d: np.sort(d.x, axis=0), detail="axis 0"),
        timed("np.sort", EXACT, lambda d: np.sort(d.x, axis=1), detail="axis 1"),
        timed("np.argsort Array.argsort", EXACT, lambda d: np.argsort(d.v, kind="stable")),
        timed("np.take_along_axis", EXACT, lambda d: np.take_along_axis(d.x, d.index[:, None], 0)),
        timed("np.searchsorted Array.searchsorted", EXACT, lambda d: np.searchsorted(d.edges, d.v)),
        timed("np.digitize", EXACT, lambda d: np.digitize(d.v, d.edges)),
        timed("np.isin", EXACT, lambda d: np.isin(d.index, d.index[:999])),
        timed("np.unique", EXACT, lambda d: np.unique(d.index, return_counts=True)),
        timed("np.bincount", EXACT, lambda d: np.bincount(d.labels)),
        timed("np.histogram", EXACT, lambda d: np.histogram(d.x, 64, (-4, 4))[0]),
        timed("mg.group_reduce", ROUNDED, lambda d: mg.group_reduce(d.x, d.labels),
              lambda d: np.stack([d.x[d.labels == label].sum(axis=0) for label in range(d.k)])),
        timed("np.cumsum Array.cumsum", ROUNDED, lambda d: d.x.cumsum(axis=0), detail="axis 0"),
        timed("np.cumsum Array.cumsum", ROUNDED, lambda d: d.x.cumsum(axis=1), detail="axis 1"),
        timed("np.nancumsum", ROUNDED, lambda d: np.nancumsum(d.gaps, axis=1)),
        timed("np.cumprod Array.cumprod", ROUNDED, lambda d: d.near_one.cumprod(axis=1)),
        timed("np.nancumprod", ROUNDED, lambda d: np.nancumprod(d.near_one, axis=1)),
        timed("np.diff", ROUNDED, lambda d: np.diff(d.x, axis=0)),
    ],
    "distances": [
        Operation("neighbors", EXACT, lambda d: (_nearest(d, 5, 3)[1], _nearest(d, 99, 3)[1])),
        Operation("pairs_within", EXACT, _close_pairs),
        Operation("cdist", ROUNDED, lambda d: mg.cdist(d.x, d.y[:9]),
                  lambda d: distance.cdist(d.x, d.y[:9])),
        timed("mg.neighbors", ROUNDED, lambda d: _nearest(d, d.k, 5)),
        timed("mg.pairs_within", EXACT, lambda d: mg.pairs_within(d.twins, 0.5)[:2],
              lambda d: np.nonzero(_numpy_close(d))),
        timed("mg.duplicated", EXACT, lambda d: mg.duplicated(d.twins, 0.5),
              lambda d: _numpy_close(d).any(axis=0)),
        timed("mg.cdist", ROUNDED, lambda d: mg.cdist(d.x, d.y[:999]),
              lambda d: distance.cdist(d.x, d.y[:999])),
    ],
}
# fmt: on
