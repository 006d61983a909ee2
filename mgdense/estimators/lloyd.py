"""The steps of k-means. Only the centres last from one to the next, and they are on the client."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.array import Array
from mgdense.evaluation import evaluator
from mgdense.functions import compute, topk
from mgdense.handle import eagerly, lazily
from mgdense.linalg.triangle import Small
from mgdense.ops import groups
from mgdense.ops.nearest import nearest_centres


def centre_type(x: Array) -> Any:
    return np.float64 if x.dtype == np.float64 else np.float32


def nearest(x: Array, centres: Small) -> tuple[Array, Array]:
    """Lazily, each row's float64 distance to its nearest centre, and that centre's number."""
    found: tuple[Array, Array] = lazily(nearest_centres, x, centres, True)
    return found


def labels_of(x: Array, centres: Small) -> Array:
    """The same numbers, sooner."""
    (labels,) = lazily(nearest_centres, x, centres, False)
    return labels  # type: ignore[no-any-return]


def assigned(x: Array, weights: Array | None, centres: Small) -> tuple[Array, float]:
    """The stored labels, and the inertia."""
    distances, labels = nearest(x, centres)
    total = (distances**2 if weights is None else weights * distances**2).sum()
    labels, total = eagerly(evaluator.persist_all, [labels, total])
    return labels, float(total)


def moved(x: Array, weights: Array | None, centres: Small, labels: Array) -> Small:
    """The mean of each centre's rows."""
    count, rows = len(centres), x.astype(np.float64)
    if weights is None:
        sizes = eagerly(groups.sizes, labels, count)
    else:
        sizes = eagerly(groups.reduced, weights, labels, "sum", count)
        rows = rows * weights[:, None]
    sums, sizes = compute(eagerly(groups.reduced, rows, labels, "sum", count), sizes)
    if not sizes.all():
        sizes = sizes.astype(np.float64)
        _fill_empty(x, weights, centres, sums, sizes)
        # As in scikit-learn, a cluster that is still empty joins the largest.
        sums[sizes <= 0], sizes[sizes <= 0] = sums[sizes.argmax()], sizes.max()
    means = np.empty_like(centres)
    np.divide(sums, sizes[:, None], out=means)
    return means


def _fill_empty(x: Array, weights: Array | None, centres: Small, sums: Small, sizes: Small) -> None:
    """Each empty cluster takes one of the rows that are farthest from their centres."""
    empty = np.flatnonzero(sizes == 0)
    farthest, picks = compute(*topk(nearest(x, centres)[0], len(empty)))
    # The mean of equal rows may miss them by the rounding of their sum.
    if farthest[0] <= np.finfo(np.float64).eps * len(x) ** 0.5 * np.abs(centres).sum(axis=1).max():
        return
    rows = x[picks].persist()
    values, old = compute(rows.astype(np.float64), labels_of(rows, centres))
    shares = np.ones(len(picks)) if weights is None else weights[picks].compute()
    sums[empty], sizes[empty] = values * shares[:, None], shares
    np.subtract.at(sums, old, sums[empty])
    np.subtract.at(sizes, old, shares)
