"""First centres for k-means. A row's random draw depends on its position, and not on its block."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.arrays.array import Array
from mgdense.arrays.functions import compute, topk
from mgdense.backends.block_primitives.pair_kernels import Centred, cutoff_for
from mgdense.backends.cpu.distances import CpuPairs
from mgdense.context import Context
from mgdense.eager.distances.distance_matrix import column_medians
from mgdense.estimators.lloyd import labels_of, nearest
from mgdense.expr.dtypes import FLOAT32
from mgdense.linalg.triangle import Small

_ROUNDS, _LEAST_DRAWN = 5, 200
"""Each round of k-means|| draws as many candidates as there are centres, or at least this many."""
_BATCH = 1024

Random = np.random.RandomState


class _Candidates:
    """Rows on the client. scikit-learn's distances between them would cancel for close pairs."""

    def __init__(self, rows: Small) -> None:
        centre = column_medians(rows[:: len(rows) // 100 + 1], "euclidean")
        with np.errstate(all="ignore"):
            self._rows = CpuPairs().centred("euclidean", rows, centre)
        self._cutoff = cutoff_for("euclidean", rows.shape[1], FLOAT32)

    def distances_from(self, picks: Any) -> Small:
        rows, out = self._rows, np.empty((len(picks), len(self._rows.values)))
        with np.errstate(all="ignore"):
            picked = Centred(*(x[picks] for x in rows))
            CpuPairs().measure("euclidean", picked, rows, self._cutoff, out)
        return out


def _draw_rows(
    x: Array, weights: Array | None, distances: Any, count: int, random: Random
) -> Small:
    """Row numbers without repeats, with odds of the weight times any squared distance.

    Each row gets an exponential random time with its odds as the rate, and the earliest are taken.
    """
    seed, blocks = random.randint(2**31), x.parts if x.partition == "rows" else None
    times: Any = -np.log1p(-Context.of(x).random(len(x), seed=seed, dist="uniform", parts=blocks))
    if weights is not None:
        times = np.where(weights > 0, times / weights, np.inf)
    if distances is not None:  # by roots, since a squared distance may underflow
        times = np.where(distances > 0, np.sqrt(times) / distances, np.inf)
    first, rows = compute(*topk(times, min(count, len(x)), largest=False))
    return np.asarray(rows[first < np.inf])


def _repeat(centres: Small, count: int) -> Small:
    """Repeats centres up to `count`, for data with too few distinct rows."""
    return centres[np.arange(count) % len(centres)]


def at_random(x: Array, weights: Array | None, count: int, random: Random) -> Small:
    return _repeat(x[_draw_rows(x, weights, None, count, random)].compute(), count)


def plus_plus(x: Array, weights: Array | None, count: int, random: Random) -> Small:
    """Greedy k-means++ on candidates, each weighted by the rows that it stands for."""
    if count > x._runtime.tuning.greedy_centres:
        return _repeat(_in_batches(x, weights, count, random), count)
    if len(x) <= _ROUNDS * (each := max(count, _LEAST_DRAWN)):
        candidates = x.compute()
        shares = np.ones(len(x)) if weights is None else weights.compute()
    else:
        candidates, shares = _candidates(x, weights, each, random)
    # In one order, so that neither the rows' order nor weights in place of repeats matter.
    candidates, places = np.unique(candidates[shares > 0], axis=0, return_inverse=True)
    if len(candidates) <= count:
        return _repeat(candidates, count)
    shares = np.bincount(places.ravel(), shares[shares > 0])
    return np.asarray(candidates[_greedy(_Candidates(candidates), shares, count, random)])


def _candidates(x: Array, weights: Array | None, each: int, random: Random) -> tuple[Small, Small]:
    """Each round favours the rows that are far from all the candidates so far."""
    candidates = at_random(x, weights, 1, random)
    distances: Any = nearest(x, candidates)[0].persist()
    for _ in range(_ROUNDS):
        if not len(more := x[_draw_rows(x, weights, distances, each, random)].compute()):
            break
        candidates = np.concatenate([candidates, more])
        distances = np.minimum(distances, nearest(x, more)[0]).persist()
    shares: Any = np.bincount(labels_of(x, candidates), weights, len(candidates))
    return candidates, shares.compute()


def _greedy(candidates: _Candidates, shares: Small, count: int, random: Random) -> list[int]:
    """Each pick is the best of a few draws, which are those that scikit-learn would make."""
    chosen = [random.choice(len(shares), p=shares / shares.sum())]
    (closest,) = candidates.distances_from(chosen)
    while len(chosen) < count:
        unit = closest.max()  # in which no square overflows
        odds = np.cumsum(shares * (closest / unit) ** 2)
        draws = np.searchsorted(odds, random.uniform(size=2 + int(np.log(count))) * odds[-1])
        after = np.minimum(candidates.distances_from(draws), closest)
        best = np.argmin(np.square(after / unit) @ shares)
        chosen.append(draws[best])
        closest = after[best]
    return chosen


def _in_batches(x: Array, weights: Array | None, count: int, random: Random) -> Small:
    """Plain k-means++ on all the rows, with a pass for each batch of draws.

    A draw's odds ignore the centres of its own batch, so it is kept with the share of its odds that
    those leave.
    """
    chosen, left = [at_random(x, weights, 1, random)], count - 1
    distances: Any = np.inf
    while left:
        distances = np.minimum(distances, nearest(x, chosen[-1])[0]).persist()
        if not len(picks := _draw_rows(x, weights, distances, _BATCH, random)):
            break
        rows, is_kept = x[picks].compute(), np.ones(len(picks), bool)
        least = distances[picks].compute() * np.sqrt(random.uniform(size=len(picks)))
        for number, apart in enumerate(_Candidates(rows).distances_from(np.arange(len(picks)))):
            if is_kept[number]:
                is_kept[number + 1 :] &= (apart > least)[number + 1 :]
        chosen.append(rows[is_kept][:left])
        left -= len(chosen[-1])
    return np.concatenate(chosen)
