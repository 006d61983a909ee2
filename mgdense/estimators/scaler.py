"""Scaled columns. A fit skips NaN, and a transform passes it on."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
import scipy.stats

from mgdense.arrays.array import Array
from mgdense.arrays.functions import compute
from mgdense.context import DeviceChoice
from mgdense.errors import InvalidDataError
from mgdense.estimators.base import (
    TOO_LARGE,
    Moments,
    SkipsNan,
    lazy_moments,
    refuse_infinite,
    row_weights,
    with_parameters,
)
from mgdense.linalg.inputs import load_if_fits, round_to
from mgdense.linalg.triangle import Small

_ROUNDING, _TINY = 10 * np.finfo(np.float64).eps, np.finfo(np.float64).tiny


class _Centring(SkipsNan):
    """Subtracts a centre and divides by a scale, either of which may be None."""

    scale_: Small | None

    def _centre(self) -> Small | None:
        raise NotImplementedError

    def transform(self, X: Any, copy: bool | None = None) -> Any:
        """`X` with each column centred and scaled. `copy` has no effect.

        An Array gives a lazy Array, and other input gives NumPy.
        """

        def scaled(x: Array) -> Array:
            z = x.with_columns(None)  # as for NumPy, or a pipeline's next step would ask for names
            if (centre := self._centre()) is not None:
                z -= (rounded := np.asarray(centre, x.dtype))
                # float32 may not hold the centre of values that lie far from the origin.
                negligible = 0 if self.scale_ is None else 1e-6 * self.scale_
                if (np.abs(centre - rounded) > negligible).any():
                    z -= np.asarray(centre - rounded, x.dtype)
            if self.scale_ is not None:
                z /= np.asarray(self.scale_, x.dtype)
            return z

        return self._apply(scaled, X)

    def inverse_transform(self, X: Any, copy: bool | None = None) -> Any:
        """The scaled `X` in its original units. `copy` has no effect.

        An Array gives a lazy Array, and other input gives NumPy.
        """

        def restored(z: Array) -> Array:
            x = z.copy()
            if self.scale_ is not None:
                x *= np.asarray(self.scale_, z.dtype)
            if (centre := self._centre()) is not None:
                x += np.asarray(centre, z.dtype)
            return x

        return self._apply_inverse(restored, X, getattr(self, "n_features_in_", 0))


@with_parameters
class StandardScaler(_Centring):
    """Centres each column and scales it to variance 1. A constant column becomes zeros.

    `with_mean` and `with_std` switch either step off, and `copy` has no effect. A fit takes one
    pass, or three if there is a NaN. Transforming an Array is lazy and copies nothing.

    `device` is where NumPy input is processed: "auto", "cuda" or "cpu". An Array uses its context.

    >>> X = ctx.asarray([[1.0], [np.nan], [3.0]])
    >>> print(mg.estimators.StandardScaler().fit_transform(X).ravel())
    [-1. nan  1.]
    """

    _: KW_ONLY
    copy: bool = True
    with_mean: bool = True
    with_std: bool = True
    device: DeviceChoice = "auto"

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Finds each column's mean and variance now, with any `sample_weight`. Returns self."""
        return self._add_rows(X, sample_weight, None)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """As `fit`, but adds the rows of `X` to those already seen."""
        return self._add_rows(X, sample_weight, getattr(self, "n_samples_seen_", None))

    def _add_rows(self, X: Any, sample_weight: Any, seen: Any) -> Self:
        with self._fitting(X, sample_weight, reset=seen is None) as x:
            weights = row_weights(x, sample_weight)
            mean, variance, count = _moments_without_nan(x, weights)
            # The mean of equal values, added up and divided, may miss them by a rounding.
            if (variance <= (_ROUNDING * count * mean) ** 2).any():
                least, most = compute(np.nanmin(x, axis=0), np.nanmax(x, axis=0))
                mean[least == most], variance[least == most] = least[least == most], 0
                if weights is None and (is_lost := (least < most) & (variance < _TINY)).any():
                    raise InvalidDataError(
                        f"the values of column {is_lost.argmax()} are too small to square in "
                        "float64; scale them up"
                    )
        if seen is not None:
            mean, variance = _pool_moments(self._moments, seen, Moments(mean, variance), count)
            count = seen + count
        self._moments: Moments = Moments(mean, variance)
        self.n_samples_seen_ = count if np.ptp(count) else np.ravel(count)[0].item()
        self.mean_ = mean if self.with_mean or self.with_std else None
        self.var_ = variance if self.with_std else None
        self.scale_ = _safe_scale(np.sqrt(variance), mean) if self.with_std else None
        return self

    def _centre(self) -> Small | None:
        return self.mean_ if self.with_mean else None


def _moments_without_nan(x: Array, weights: Array | None) -> tuple[Small, Small, Any]:
    """The means, the variances, and the rows' count or weight: by column if any value is NaN."""
    mean, variance = compute(*lazy_moments(x, weights))
    if np.isfinite([mean, variance]).all():
        return mean, variance, len(x) if weights is None else float(weights.sum())
    refuse_infinite(x)
    is_present: Any = ~np.isnan(x)
    shares = is_present if weights is None else is_present * weights[:, None]
    count = shares.sum(axis=0)

    def average(values: Array) -> Any:
        return (np.where(is_present, values, 0) * shares).sum(axis=0) / count

    mean = average(wide := x.astype(np.float64))
    mean, variance, count = compute(mean, average((wide - mean) ** 2), count)
    if not np.isfinite([mean, variance])[:, count > 0].all():
        raise InvalidDataError(TOO_LARGE)
    return mean, variance, count


def _pool_moments(old: Moments, seen: Any, new: Moments, count: Any) -> Moments:
    """A column with no values on one side takes the other's moments."""
    old, new = Moments(*np.where(seen, old, new)), Moments(*np.where(count, new, old))
    share, shift = count / np.where(seen + count, seen + count, 1), new.mean - old.mean
    variance = (1 - share) * (old.variance + share * shift**2) + share * new.variance
    return Moments(old.mean + share * shift, variance)


def _safe_scale(widths: Small, values: Small) -> Small:
    """A column is not scaled if its width is no more than float64's rounding of its values."""
    return np.where(widths <= _ROUNDING * np.abs(values, dtype=np.float64), 1, widths)


def _checked_range(name: str, ends: Any, least: float, most: float) -> tuple[float, float]:
    if np.shape(ends) != (2,) or not least <= ends[0] <= ends[1] <= most:
        within = f" from {least:g} to {most:g}" * (most < np.inf)
        raise ValueError(f"{name} must be two numbers{within}, the lower first, got {ends!r}")
    return float(ends[0]), float(ends[1])


@with_parameters
class RobustScaler(_Centring):
    """Centres each column on its median, and scales it by the range between two percentiles.

    `quantile_range` gives those, and `unit_variance` rescales so that normal values get variance 1.
    `with_centering` and `with_scaling` switch either step off, and `copy` has no effect. The
    quantiles are exact, and take six passes in float32 with no sort. Transforming an Array is lazy.

    `device` is where NumPy input is processed: "auto", "cuda" or "cpu". An Array uses its context.

    >>> X = ctx.asarray([[1.0], [2.0], [3.0], [4.0], [900.0]])
    >>> print(mg.estimators.RobustScaler().fit_transform(X)[:4, 0])
    [-1.  -0.5  0.   0.5]
    """

    _: KW_ONLY
    with_centering: bool = True
    with_scaling: bool = True
    quantile_range: tuple[float, float] = (25.0, 75.0)
    copy: bool = True
    unit_variance: bool = False
    device: DeviceChoice = "auto"

    def fit(self, X: Any, y: Any = None) -> Self:
        """Finds the median and the percentiles of each column of `X` now. Returns self."""
        ends = _checked_range("quantile_range", self.quantile_range, 0, 100)
        with self._fitting(X) as given:
            refuse_infinite(x := load_if_fits(given))
            ((median, low, high),) = compute(np.nanpercentile(x, [50, *ends], axis=0))
        scale = _safe_scale(high - low, median)
        if self.unit_variance:
            scale = scale / np.diff(scipy.stats.norm.ppf(np.divide(ends, 100)))
        self.center_ = median.astype(x.dtype) if self.with_centering else None
        self.scale_ = scale if self.with_scaling else None
        return self

    def _centre(self) -> Small | None:
        return self.center_


@with_parameters
class MinMaxScaler(SkipsNan):
    """Maps each column's least and greatest value to the ends of `feature_range`.

    With `clip`, a transform stays within that range. `copy` has no effect. A fit takes one pass.
    Transforming an Array is lazy and copies nothing.

    `device` is where NumPy input is processed: "auto", "cuda" or "cpu". An Array uses its context.

    >>> X = ctx.asarray([[2.0], [3.0], [6.0]])
    >>> print(mg.estimators.MinMaxScaler().fit_transform(X).ravel())
    [0.   0.25 1.  ]
    """

    feature_range: tuple[float, float] = (0, 1)
    _: KW_ONLY
    copy: bool = True
    clip: bool = False
    device: DeviceChoice = "auto"

    def fit(self, X: Any, y: Any = None) -> Self:
        """Finds each column's least and greatest value now, in one pass. Returns self."""
        return self._add_rows(X, 0)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """As `fit`, but adds the rows of `X` to those already seen."""
        return self._add_rows(X, getattr(self, "n_samples_seen_", 0))

    def _add_rows(self, X: Any, seen: int) -> Self:
        low, high = _checked_range("feature_range", self.feature_range, -np.inf, np.inf)
        if low == high:
            raise ValueError(f"feature_range must have two ends, got {self.feature_range!r}")
        with self._fitting(X, reset=not seen) as x:
            least, most = compute(np.nanmin(x, axis=0), np.nanmax(x, axis=0))
            if np.isinf([least, most]).any():
                refuse_infinite(x)
            if seen:
                least, most = np.fmin(least, self.data_min_), np.fmax(most, self.data_max_)
            widths = round_to(most.astype(np.float64) - least, least.dtype, "column's range")
            scale = (high - low) / _safe_scale(widths, least).astype(np.float64)
            self.scale_ = round_to(scale, least.dtype, "column's scale")
        self.data_min_: Small = least
        self.data_max_: Small = most
        self.data_range_, self.n_samples_seen_ = widths, seen + len(x)
        self.min_ = low - self.data_min_ * self.scale_
        return self

    def transform(self, X: Any) -> Any:
        """`X` with each column's fitted range mapped to `feature_range`.

        An Array gives a lazy Array, and other input gives NumPy.
        """

        def scaled(x: Array) -> Any:
            # The least is taken off first, which keeps the digits of values far from the origin.
            moved = x.with_columns(None) - self.data_min_.astype(x.dtype)
            low, high = map(float, self.feature_range)
            z = moved * self.scale_.astype(x.dtype) + low
            return z.clip(low, high) if self.clip else z

        return self._apply(scaled, X)

    def inverse_transform(self, X: Any) -> Any:
        """The scaled `X` in its original units.

        An Array gives a lazy Array, and other input gives NumPy.
        """

        def restored(z: Array) -> Any:
            moved = (z - float(self.feature_range[0])) / self.scale_.astype(z.dtype)
            return moved + self.data_min_.astype(z.dtype)

        return self._apply_inverse(restored, X, getattr(self, "n_features_in_", 0))
