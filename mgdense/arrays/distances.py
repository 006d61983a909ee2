"""The public functions of distances between rows."""

from __future__ import annotations

from typing import Any

from mgdense.arrays.array import Array
from mgdense.arrays.columns import checks
from mgdense.arrays.handle import call, runtime_of
from mgdense.eager.distances import distance_matrix, nearest
from mgdense.eager.distances.radius import find_duplicates, find_pairs
from mgdense.expr.distances import Metric


def neighbors(
    X: Any, Q: Any = None, *, k: int, metric: Metric = "euclidean"
) -> tuple[Array, Array]:
    """`distances, indices` of the `k` rows of `X` that are nearest to each row of `Q`.

    Both have shape `(len(Q), k)`, nearest first. With no `Q`, they are each row's neighbours among
    the other rows. `metric` is "euclidean", "cosine" (one minus the cosine) or "inner" (minus the
    dot product). The rows are those that float64 brute force finds, with ties to the lower index.

    It runs at the call, and stores no matrix of distances. Only the smaller side moves. `k` can be
    up to 100,000.

    >>> X = ctx.asarray([[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]])
    >>> distances, rows = mg.neighbors(X, k=1)
    >>> print(distances.ravel(), rows.ravel())
    [5. 1. 1.] [1 2 1]
    """
    checks.check_product(X, Q, trans_b=True)
    return call(nearest.neighbors, runtime_of(X, Q, k, metric), X, Q, k, metric)


def pairs_within(
    X: Any, radius: float, *, metric: Metric = "euclidean", Q: Any = None
) -> tuple[Array, Array, Array]:
    """Vectors `i, j, distance` of every pair of rows with `i < j` and `distance <= radius`.

    They are exact, and ordered by `i` and then `j`. With `Q`, `i` is a row of that and `j` any row
    of `X`. It runs at the call, and counts the pairs first: too many are an `OutOfMemoryError`.

    `metric` is as for `neighbors`.

    >>> X = ctx.asarray([[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]])
    >>> print(*mg.pairs_within(X, 5))
    [0 1] [1 2] [5. 1.]
    """
    checks.check_product(X, Q, trans_b=True)
    return call(find_pairs, runtime_of(X, Q, radius, metric), X, Q, radius, metric)


def duplicated(X: Array, radius: float = 0.0, *, metric: Metric = "euclidean") -> Array:
    """For each row, whether an earlier one lies within `radius`, exactly.

    It runs at the call. It lists no pairs, so any number of copies is safe.

    `metric` is as for `neighbors`.

    >>> X = ctx.asarray([[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]])
    >>> len(X[~mg.duplicated(X, 1.5)])
    2
    """
    return call(find_duplicates, runtime_of(X, radius, metric), X, radius, metric)


def cdist(A: Any, B: Any, *, metric: Metric = "euclidean") -> Array:
    """The distance from each row of `A` to each row of `B`, as a lazy matrix.

    The call checks both, in a pass or two. A reduction or a thin product that reads the result
    makes it in tiles, and never stores it.

    `metric` is as for `neighbors`. A Euclidean or cosine distance is within 1e-5 of its true value,
    relatively, in float32 and within 1e-10 in float64, however close the rows are.

    >>> X = ctx.asarray([[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]])
    >>> print(mg.cdist(X[:2], X[:2]).round(6).ravel())
    [0. 5. 5. 0.]
    """
    checks.check_product(A, B, trans_b=True)
    return call(distance_matrix.cdist, runtime_of(A, B, metric), A, B, metric)
