"""Missing values, filled in from their columns."""

from __future__ import annotations

from dataclasses import KW_ONLY
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.impute import MissingIndicator
from sklearn.utils.validation import check_is_fitted

from mgdense.arrays.array import Array
from mgdense.arrays.functions import compute, concatenate
from mgdense.callers import warn
from mgdense.context import DeviceChoice
from mgdense.estimators.base import SkipsNan, is_null, refuse_infinite, with_parameters
from mgdense.linalg.inputs import load_if_fits, require_finite
from mgdense.linalg.triangle import Small
from mgdense.ops.arguments import check_choice


@with_parameters
class SimpleImputer(SkipsNan):
    """Replaces each `missing_values` by a statistic of its column.

    `strategy` is "mean", which takes one pass, "median", which is exact and takes six in float32,
    "most_frequent", which counts each column in turn, or "constant", for `fill_value` or 0.
    `add_indicator` appends a column of 0 and 1 for each that had a gap in the fit. A column with no
    value is dropped, unless `keep_empty_features`. `copy` has no effect. Transforming an Array is
    lazy and copies nothing.

    `device` is where NumPy input is processed: "auto", "cuda" or "cpu". An Array uses its context.

    >>> X = ctx.asarray([[1.0], [np.nan], [2.0], [9.0]])
    >>> print(mg.estimators.SimpleImputer(strategy="median").fit_transform(X).ravel())
    [1. 2. 2. 9.]
    """

    _: KW_ONLY
    missing_values: Any = np.nan
    strategy: str = "mean"
    fill_value: float | None = None
    copy: bool = True
    add_indicator: bool = False
    keep_empty_features: bool = False
    device: DeviceChoice = "auto"

    def fit(self, X: Any, y: Any = None) -> Self:
        """Finds each column's `statistics_` now, in the passes of `strategy`. Returns self."""
        self._check()
        with self._fitting(X) as given:
            x = given if self.strategy in ("mean", "constant") else load_if_fits(given)
            gaps = self._gaps(x)
            values: Any = np.where(gaps, np.nan, x)
            mean = np.nanmean(values.astype(np.float64), axis=0)
            mean, missing, is_valid = compute(mean, gaps.sum(axis=0), (np.isfinite(x) | gaps).all())
            if not is_valid:
                self._check_values(x)
            statistics = mean if self.strategy == "mean" else self._statistics(values)
        fill = self.fill_value or 0 if self.strategy == "constant" else 0
        if_empty = fill if self.keep_empty_features else np.nan
        self.statistics_ = np.where(missing == len(x), if_empty, statistics)
        self._kept = np.flatnonzero((missing < len(x)) | self.keep_empty_features)
        self.indicator_ = None
        if self.add_indicator:
            row = np.where(missing, self._missing_value, 1 if self._missing_value == 0 else 0)
            indicator = MissingIndicator(missing_values=self._missing_value, error_on_new=False)
            self.indicator_ = indicator.fit(row[None])
        return self

    def _check(self) -> None:
        check_choice(self.strategy, "strategy", ("mean", "median", "most_frequent", "constant"))
        if not (isinstance(self.missing_values, Real) or is_null(self.missing_values)):
            raise ValueError(
                f"missing_values must be a number, NaN, None or pd.NA, got {self.missing_values!r}"
            )
        if self.strategy == "constant" and not isinstance(self.fill_value, Real | None):
            raise ValueError(f"fill_value must be a number or None, got {self.fill_value!r}")

    @property
    def _missing_value(self) -> float:
        """`missing_values` as a matrix holds it: None and `pd.NA` are NaN there."""
        return np.nan if is_null(self.missing_values) else float(self.missing_values)

    def _gaps(self, x: Array) -> Any:
        return np.isnan(x) if np.isnan(self._missing_value) else x == self._missing_value

    def _check_values(self, x: Array) -> None:
        if np.isnan(self._missing_value):
            refuse_infinite(x)
        else:
            require_finite(np.where(self._gaps(x), 0, x), "X")  # type: ignore[arg-type]

    def _statistics(self, values: Array) -> Small:
        if self.strategy == "constant":
            return np.full(values.shape[1], self.fill_value or 0, np.float64)
        if self.strategy == "median":
            return np.asarray(np.nanmedian(values, axis=0), np.float64)
        return np.array([_most_frequent(values[:, j]) for j in range(values.shape[1])])

    def _flagged(self) -> Any:
        """The columns that have an indicator."""
        return np.zeros(0, int) if self.indicator_ is None else self.indicator_.features_

    def transform(self, X: Any) -> Any:
        """`X` with its gaps filled, followed by any indicator columns.

        An Array gives a lazy Array, and other input gives NumPy.
        """

        def filled(x: Array) -> Any:
            gaps = self._gaps(x := x.with_columns(None))
            z: Any = np.where(gaps, self.statistics_.astype(x.dtype), x)
            if len(self._kept) < x.shape[1]:
                empty = np.delete(SkipsNan.get_feature_names_out(self), self._kept).tolist()
                warn(f"Skipping features without any observed values: {empty}")
                z = z[:, self._kept]
            if len(flagged := self._flagged()):
                z = concatenate([z, gaps[:, flagged].astype(x.dtype)], axis=1)
            return z

        return self._apply(filled, X)

    def inverse_transform(self, X: Any) -> Any:
        """The transformed `X` with its gaps put back, which needs `add_indicator=True`.

        An Array gives a lazy Array, and other input gives NumPy.
        """
        check_is_fitted(self)
        if not self.add_indicator:
            raise ValueError("inverse_transform needs a fit with add_indicator=True")
        flagged, kept, width = self._flagged(), self._kept, self.n_features_in_

        def restored(z: Array) -> Any:
            values, flags = np.zeros((2, width), int)
            values[kept], flags[flagged] = range(len(kept)), len(kept) + np.arange(len(flagged))
            is_gap = (z[:, flags] != 0) & np.isin(range(width), flagged)
            is_gap |= ~np.isin(range(width), kept)
            return np.where(is_gap, self._missing_value, z[:, values])

        return self._apply_inverse(restored, X, len(kept) + len(flagged))

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """The kept columns' names, and then "missingindicator_<name>" for each indicator."""
        names = super().get_feature_names_out(input_features)
        flags = [f"missingindicator_{name}" for name in names[self._flagged()]]
        return np.array([*names[self._kept], *flags], object)


def _most_frequent(column: Array) -> float:
    """The most frequent value, or the least of several that tie."""
    if not len(present := column[~np.isnan(column)]):
        return np.nan
    found: Any = np.unique(present, return_counts=True)
    return float(found[0][int(found[1].argmax())])
