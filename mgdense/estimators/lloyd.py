"""The steps of k-means. Only the centres are kept between steps."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from mgdense.arrays.array import Array
from mgdense.arrays.distances import neighbors
from mgdense.arrays.functions import compute, nrm2, topk
from mgdense.arrays.handle import call
from mgdense.arrays.loops import titled_loop
from mgdense.eager.distances.nearest import nearest_centres
from mgdense.eager.ordering import groups
from mgdense.evaluation import evaluator
from mgdense.linalg.inputs import replicate
from mgdense.linalg.triangle import Small

# The variance is a fair measure of a step if its root is at most so many gaps between centres.
_MOST_GAPS = 10


def nearest(x: Array, centres: Small) -> tuple[Array, Array]:
    """Lazily, each row's float64 distance to its nearest centre, and that centre's number."""
    return call(nearest_centres, x, centres, True)


def labels_of(x: Array, centres: Small | Array) -> Array:
    """The number of each row's nearest centre. It is faster than `nearest`."""
    found: tuple[Array] = call(nearest_centres, x, centres, False)
    return found[0]


class Assignment(NamedTuple):
    labels: Array
    """Each row's cluster, persisted."""
    inertia: float
    norm: float
    """The inertia's square root, which does not underflow where that does."""


def assign(x: Array, weights: Array | None, centres: Small) -> Assignment:
    distances, labels = nearest(x, centres)
    total = (distances**2 if weights is None else weights * distances**2).sum()
    norm = nrm2(distances if weights is None else weights**0.5 * distances)
    stored: list[Array] = call(evaluator.persist_all, x._runtime, [labels, total, norm])
    return Assignment(stored[0], *map(float, compute(*stored[1:])))


def origin_for(least: Small, most: Small) -> Small:
    """For each column, an offset that subtracts exactly from all its values, or else 0.

    The mean of a column of timestamps would otherwise be off by more than other columns vary.
    """
    origin = np.clip(0, least, most)
    is_exact = (most - least <= abs(origin)) & (least.dtype == np.float64)
    return np.where(is_exact, origin, 0).astype(least.dtype)


def _totals(x: Array, weights: Array | None, labels: Array, count: int, origin: Small) -> Any:
    """The sum of each cluster's rows about the origin, and of their weights."""
    rows = x - origin if origin.any() else x.astype(np.float64)
    if weights is None:
        sizes: Array = call(groups.sizes, x._runtime, labels, count)
    else:
        sizes = call(groups.reduce_groups, x._runtime, weights, labels, "sum", count)
        rows = rows * weights[:, None]
    return call(groups.reduce_groups, x._runtime, rows, labels, "sum", count), sizes


def _means(sums: Any, sizes: Any, origin: Small) -> Any:
    """Of Arrays or NumPy's alike, in the type of `origin`."""
    means = (sums / sizes[:, None]).astype(origin.dtype)
    return means + origin if origin.any() else means


class Steps(NamedTuple):
    before: Small
    """The centres from which the last step started."""
    centres: Small
    taken: int
    met_empty: bool
    """Whether the next step would leave a cluster empty, which `update_centres` mends."""


def can_loop(x: Array, count: int) -> bool:
    return not groups.sorts_rows(x._runtime, x._node, count)


def loop(
    x: Array, weights: Array | None, centres: Small, origin: Small, most: int, bound: float
) -> Steps:
    """Steps on the workers, until the norm of the centres' shifts is at most `bound`."""

    def step(state: tuple[Array, ...]) -> tuple[Any, ...]:
        before, now, _ = state
        sums, sizes = _totals(x, weights, labels_of(x, now), len(centres), origin)
        means, is_full = _means(sums, sizes, origin), (sizes != 0).all()
        moved = (np.where(is_full, *pair) for pair in ((now, before), (means, now)))
        return *moved, np.where(is_full, nrm2(means - now).astype(np.float64), -1)

    first = (start := replicate(x, centres)), start, np.float64(np.nan)
    state, count = titled_loop("Clustering", step, first, most, lambda state: state[2] <= bound)
    before, last, shift = compute(*state)
    return Steps(before, last, count - bool(shift < 0), bool(shift < 0))


def update_centres(
    x: Array, weights: Array | None, centres: Small, labels: Array, origin: Small
) -> Small:
    """The mean of each centre's rows."""
    sums, sizes = compute(*_totals(x, weights, labels, len(centres), origin))
    if not sizes.all():
        sizes = sizes.astype(np.float64)
        _fill_empty(x, weights, centres, origin, sums, sizes)
        # As in scikit-learn, a cluster that is still empty joins the largest.
        sums[sizes <= 0], sizes[sizes <= 0] = sums[sizes.argmax()], sizes.max()
    return np.asarray(_means(sums, sizes, origin))


def _fill_empty(
    x: Array, weights: Array | None, centres: Small, origin: Small, sums: Small, sizes: Small
) -> None:
    """Each empty cluster takes one of the rows that are farthest from their centres."""
    empty = np.flatnonzero(sizes == 0)
    picks = topk(nearest(x, centres)[0], len(empty))[1].compute()
    rows = x[picks].persist()
    values, old = compute(rows.astype(np.float64), labels_of(rows, centres))
    # The mean of equal rows may miss them by the rounding of their sum.
    rounding = np.finfo(np.float64).eps * len(x) ** 0.5 * abs(values - origin)
    if (abs(values - centres[old]) <= rounding).all():
        return
    shares = np.ones(len(picks)) if weights is None else weights[picks].compute()
    sums[empty], sizes[empty] = (values - origin) * shares[:, None], shares
    np.subtract.at(sums, old, sums[empty])
    np.subtract.at(sizes, old, shares)


def has_settled(x: Array, before: Small, centres: Small, tol: float, variance: float) -> bool:
    """scikit-learn's test, and a stricter one for centres whose gaps are far below X's spread.

    One outlier can make the variance, and so what the first test allows, arbitrarily large.
    """
    shifts = centres - before
    if not scipy.linalg.norm(shifts.ravel(), check_finite=False) <= np.sqrt(tol * variance):
        return False
    if len(centres) == 1 or not (has_moved := shifts.any(axis=1)).any():
        return True
    gaps = neighbors(replicate(x, centres), centres[has_moved], k=2)[0].compute()[:, 1]
    lengths = np.hypot.reduce(abs(shifts[has_moved]), axis=1)
    is_spaced = np.sqrt(variance) <= _MOST_GAPS * gaps
    return bool((is_spaced | (lengths <= np.sqrt(tol) * gaps / 2)).all())
