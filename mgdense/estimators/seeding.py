"""First centres for k-means. A row's draw follows from its position, whatever its block."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.cluster import kmeans_plusplus

from mgdense.array import Array
from mgdense.context import Context
from mgdense.estimators.lloyd import centre_type, labels_of, nearest
from mgdense.functions import compute, topk
from mgdense.linalg.triangle import Small

_ROUNDS, _LEAST_DRAWN = 5, 200
"""Of k-means||, each of which draws as many candidates as there are centres, or this many."""


def _drawn(x: Array, odds: Array | None, count: int, random: np.random.RandomState) -> Small:
    """Rows without repeats, by a race in which each runs at its odds. Those at 0 stay out."""
    seed, blocks = random.randint(2**31), x.parts if x.partition == "rows" else None
    times: Any = -np.log1p(-Context.of(x).random(len(x), seed=seed, dist="uniform", parts=blocks))
    times = times if odds is None else np.where(odds > 0, times / odds, np.inf)
    first, rows = compute(*topk(times, min(count, len(x)), largest=False))
    return np.asarray(x[rows[first < np.inf]].compute(), centre_type(x))


def _repeated(centres: Small, count: int) -> Small:
    """For data with too few distinct rows."""
    return centres[np.arange(count) % len(centres)]


def at_random(x: Array, weights: Array | None, count: int, random: np.random.RandomState) -> Small:
    return _repeated(_drawn(x, weights, count, random), count)


def plus_plus(x: Array, weights: Array | None, count: int, random: np.random.RandomState) -> Small:
    """k-means++ on candidates, each weighted by the rows that it stands for."""
    if len(x) <= _ROUNDS * (each := max(count, _LEAST_DRAWN)):
        candidates = np.asarray(x.compute(), centre_type(x))
        shares = np.ones(len(x)) if weights is None else weights.compute()
    else:
        candidates, shares = _candidates(x, weights, each, random)
    # In one order, so that neither the rows' order nor weights in place of repeats matter.
    candidates, places = np.unique(candidates[shares > 0], axis=0, return_inverse=True)
    if len(candidates) <= count:
        return _repeated(candidates, count)
    shares, moved = np.bincount(places.ravel(), shares[shares > 0]), candidates.astype(np.float64)
    moved -= moved.mean(axis=0)  # scikit-learn's distances cancel far from the origin
    _, chosen = kmeans_plusplus(moved, count, sample_weight=shares, random_state=random)
    return np.asarray(candidates[chosen])


def _candidates(
    x: Array, weights: Array | None, each: int, random: np.random.RandomState
) -> tuple[Small, Small]:
    """Each round favours the rows that are far from all the candidates so far."""
    candidates = _drawn(x, weights, 1, random)
    distances: Any = nearest(x, candidates)[0].persist()
    for _ in range(_ROUNDS):
        odds = distances**2 if weights is None else weights * distances**2
        if not len(more := _drawn(x, odds, each, random)):
            break
        candidates = np.concatenate([candidates, more])
        distances = np.minimum(distances, nearest(x, more)[0]).persist()
    shares: Any = np.bincount(labels_of(x, candidates), weights, len(candidates))
    return candidates, shares.compute()
