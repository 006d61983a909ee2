"""Standardized columns."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin

from mgdense.array import Array
from mgdense.context import DeviceChoice
from mgdense.estimators.base import Estimator, Moments, Transformer, column_moments, row_weights
from mgdense.functions import compute

_ROUNDING = 10 * np.finfo(np.float64).eps


class StandardScaler(Transformer, OneToOneFeatureMixin, Estimator):  # type: ignore[misc]
    """Centres each column and scales it to variance 1. A constant column becomes zeros.

    Transforming an Array is lazy and copies nothing. `copy` is accepted and has no effect.
    """

    def __init__(
        self,
        *,
        copy: bool = True,
        with_mean: bool = True,
        with_std: bool = True,
        device: DeviceChoice = "auto",
    ) -> None:
        self.copy = copy
        self.with_mean = with_mean
        self.with_std = with_std
        self.device = device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        return self._with_rows(X, sample_weight, seen=0)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Adds these rows to those already seen."""
        return self._with_rows(X, sample_weight, getattr(self, "n_samples_seen_", 0))

    def _with_rows(self, X: Any, sample_weight: Any, seen: float) -> Self:
        with self._fitting(X, sample_weight, reset=not seen) as x:
            weights = row_weights(x, sample_weight)
            mean, variance = column_moments(x, weights)
            count = len(x) if weights is None else float(weights.sum())
            # The mean of equal values, added up and divided, may miss them by a rounding.
            if (variance <= (_ROUNDING * count * mean) ** 2).any():
                least, most = compute(x.min(axis=0), x.max(axis=0))
                mean[least == most], variance[least == most] = least[least == most], 0
        if seen:
            share, shift = count / (seen + count), mean - self._moments.mean
            variance = (1 - share) * (self._moments.variance + share * shift**2) + share * variance
            mean = self._moments.mean + share * shift
        self._moments: Moments = Moments(mean, variance)
        self.n_samples_seen_ = seen + count
        self.mean_ = mean if self.with_mean or self.with_std else None
        self.var_ = variance if self.with_std else None
        deviation = np.sqrt(variance)
        scale = np.where(deviation > _ROUNDING * np.abs(mean), deviation, 1.0)
        self.scale_ = scale if self.with_std else None
        return self

    def transform(self, X: Any, copy: bool | None = None) -> Any:
        def standardized(x: Array) -> Array:
            z = x.with_columns(None)  # as for NumPy, or a pipeline's next step would ask for names
            if self.with_mean:
                z -= np.asarray(self.mean_, x.dtype)
            if self.with_std:
                z /= np.asarray(self.scale_, x.dtype)
            return z

        return self._applied(standardized, X)

    def inverse_transform(self, X: Any, copy: bool | None = None) -> Any:
        def restored(z: Array) -> Array:
            x = z.copy()
            if self.with_std:
                x *= np.asarray(self.scale_, z.dtype)
            if self.with_mean:
                x += np.asarray(self.mean_, z.dtype)
            return x

        return self._inverted(restored, X, getattr(self, "n_features_in_", 0))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
