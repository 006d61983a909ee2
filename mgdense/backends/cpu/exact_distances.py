"""The float64 distances of listed pairs, with the bits of `exact_distance.cuh`."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgdense.backends.block_primitives.pair_kernels import check_finite
from mgdense.expr.distances import Metric
from mgdense.expr.dtypes import FLOAT64, HostArray
from mgdense.layout import as_slice, power_at_least, spans

_LANES, _PACK, _GATHERED = 8, 4, 1 << 16
_LEAST_SUM, _RESCALE = 2.0**-900, 2.0**600
_SMALL_ANGLE = 2.0**-10
"""Below this cosine distance, one minus the cosine has lost too many digits."""


def of_pairs(metric: Metric, a: HostArray, b: HostArray, ours: HostArray, theirs: HostArray) -> Any:
    """From each listed row of `a` to the one of `b` that is listed beside it."""
    found = np.empty(len(ours))
    for own in map(as_slice, spans(len(ours), _GATHERED // a.shape[1])):
        sides = a[ours[own]], b[theirs[own]]
        found[own] = _METRICS[metric](*(x.astype(FLOAT64, copy=False) for x in sides))
    return found


def _total(terms: HostArray) -> Any:
    """Each row's sum, in the order in which a GPU adds."""
    count, width = terms.shape
    sums = np.zeros((count, min(_LANES * _PACK, max(_PACK, power_at_least(width)))))
    for first in range(0, width, _LANES * _PACK):
        piece = terms[:, first : first + _LANES * _PACK]
        sums[:, : piece.shape[1]] += piece
    sums = (sums[:, 0::4] + sums[:, 1::4]) + (sums[:, 2::4] + sums[:, 3::4])
    while half := sums.shape[1] // 2:
        sums = sums[:, :half] + sums[:, half:]
    return sums[:, 0]


def _euclidean(a: HostArray, b: HostArray) -> Any:
    differences = a - b
    found = np.sqrt(sums := _total(np.square(differences)))
    again = np.flatnonzero((sums < _LEAST_SUM) | (sums == np.inf))
    if (own := differences[again]).any():  # their squares may have left float64's range
        scales = np.where(sums[again] < 1, _RESCALE, 1 / _RESCALE)
        found[again] = np.sqrt(_total(np.square(own * scales[:, None]))) / scales
    return found


def _inner(a: HostArray, b: HostArray) -> Any:
    return 0 - _total(a * b)


def _cosine(a: HostArray, b: HostArray) -> Any:
    ours, theirs = _total(a * a), _total(b * b)
    check_finite(np.isfinite(ours).all() and np.isfinite(theirs).all())
    both = ours * theirs
    lengths = np.where(
        (both > 1e-300) & (both < np.inf), np.sqrt(both), np.sqrt(ours) * np.sqrt(theirs)
    )
    cosines = np.where((ours == 0) | (theirs == 0), 0, _total(a * b) / lengths)
    found = np.clip(1 - cosines, 0, 2)
    close = np.flatnonzero(found < _SMALL_ANGLE)
    close = close[(a[close] != b[close]).any(axis=1)]  # equal rows are exactly 0 apart already
    if close.size:
        sines = _squared_sines(*(x[close] for x in (a, b, ours, theirs, lengths)))
        found[close] = sines / (1 + cosines[close])
    return found


def _squared_sines(a: Any, b: Any, ours: Any, theirs: Any, lengths: Any) -> Any:
    """Of small angles, from `r = a[p] * b - b[p] * a` with exact products.

    The part of `r` across `a` has the length `|a[p]| |b| sin`, and that across `b` likewise. Since
    `p` is where both rows are large, and `r[p]` is 0, those parts do not cancel.
    """
    pivots = np.argmax(a * b, axis=1)[:, None]
    a_p, b_p = (np.take_along_axis(x, pivots, 1) for x in (a, b))
    (plus, plus_error), (minus, minus_error) = _exact_product(a_p, b), _exact_product(b_p, a)
    r = ((plus - minus) + (plus_error - minus_error)) * (1 / lengths[:, None])
    squares = _total(r * r)
    across = (squares - _total(r * a) ** 2 / ours) + (squares - _total(r * b) ** 2 / theirs)
    return np.maximum(across, 0) / (a_p[:, 0] ** 2 / ours + b_p[:, 0] ** 2 / theirs)


def _exact_product(x: HostArray, y: HostArray) -> tuple[Any, Any]:
    """The rounded product and its error, by Dekker's method, as NumPy has no fused multiply-add."""
    product, (x_high, x_low), (y_high, y_low) = x * y, _halves(x), _halves(y)
    return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low


def _halves(x: HostArray) -> tuple[Any, Any]:
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high


_METRICS = {"euclidean": _euclidean, "cosine": _cosine, "inner": _inner}
