"""Brings an estimator's inputs into one context, and checks them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from mgdense.arrays.array import Array
from mgdense.arrays.functions import compute
from mgdense.arrays.handle import call
from mgdense.context import Context, DeviceChoice
from mgdense.eager.distances.points import exact_reals
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.expr.rounding import EXACT
from mgdense.linalg.inputs import align_rows, real_matrix, require_finite
from mgdense.linalg.triangle import Small
from mgdense.ops.interop.frames import labelled, warn_of_gather

TOO_LARGE = "X's values are too large to add up in float64; scale them down"
_FLOATS = [np.float64, np.float32]
_Class = TypeVar("_Class", bound=type)


@dataclass_transform(eq_default=False)
def with_parameters(cls: _Class) -> _Class:
    """Gives an estimator an `__init__` that stores the annotated fields, as a dataclass has."""
    dataclass(repr=False, eq=False, match_args=False)(cls)
    # Dask hashes a dataclass by its fields alone, and would confuse differently fitted models.
    delattr(cls, "__dataclass_fields__")
    return cls


class Estimator(BaseEstimator):  # type: ignore[misc]
    device: DeviceChoice

    @contextmanager
    def _fitting(self, X: Any, *others: Any, reset: bool = True) -> Iterator[Array]:
        """Yields X in the context of any Array among the inputs. A failed fit changes nothing."""
        before = dict(self.__dict__)
        if not isinstance(X, Array) and (ours := [x for x in others if isinstance(x, Array)]):
            values, labels = labelled(X)
            named = labels is not None and all(isinstance(label, str) for label in labels)
            X = Context.of(ours[0]).asarray(values)
            X = X.with_columns(labels if named else None)  # as in scikit-learn, only text is a name
        try:
            with self._matrix(X, reset=reset) as x:
                self._refuse_rounding(X, x)
                yield x
        except BaseException:
            self.__dict__ = before
            raise

    @contextmanager
    def _matrix(self, X: Any, *, reset: bool) -> Iterator[Array]:
        """Yields X as a real Array. Its features are recorded, or compared with the fit's."""
        if not isinstance(X, Array):
            warn_of_gather(X=X)
            X = validate_data(self, X, reset=reset, dtype=_FLOATS, ensure_all_finite=False)
            with self._embedded(X) as x:
                names = getattr(self, "feature_names_in_", None)
                yield x if names is None else x.with_columns(names)
            return
        x = real_matrix(X, type(self).__name__)
        if reset:
            self._record_features(x)
        else:
            self._compare_features(x)
        yield x

    def _refuse_rounding(self, X: Any, x: Array) -> None:
        """Refuses integers in the input `X` that were rounded to make the reals `x`."""
        if x.dtype != np.int64 and (given := exact_values(X, x)) is not x:
            call(exact_reals, x._runtime, type(self).__name__, [given], False)

    @contextmanager
    def _embedded(self, values: Small) -> Iterator[Array]:
        with Context(device=self.device) as ctx:
            borrows = ctx.device == "cpu" and values.flags.aligned
            yield ctx.asarray(values, copy=not borrows)

    def _apply(self, function: Callable[[Array], Any], X: Any) -> Any:
        """`function(X)`: lazy for an Array, and otherwise checked and evaluated."""
        check_is_fitted(self)
        with self._matrix(X, reset=False) as x:
            if isinstance(X, Array):
                return function(x)
            self._check_values(x)
            return function(x).compute()

    def _apply_inverse(self, function: Callable[[Array], Array], X: Any, width: int) -> Any:
        """As `_apply`, for a transform's output, which has no feature names to compare."""
        check_is_fitted(self)
        if not isinstance(X, Array):
            warn_of_gather(X=X)
            with self._embedded(check_array(X, dtype=_FLOATS, ensure_all_finite=False)) as x:
                self._check_values(x)
                return self._apply_inverse(function, x, width).compute()
        self._check_width(x := real_matrix(X, "inverse_transform"), width)
        return function(x)

    def _check_values(self, x: Array) -> None:
        require_finite(x, "X")

    def _record_features(self, x: Array) -> None:
        if not x.size:
            raise ShapeError(f"{type(self).__name__} needs a row and a column, got shape {x.shape}")
        self.n_features_in_ = x.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        if x.columns is not None:
            self.feature_names_in_ = np.array(x.columns, object)

    def _compare_features(self, x: Array) -> None:
        self._check_width(x, self.n_features_in_)
        names = getattr(self, "feature_names_in_", ())
        for found, fitted in zip(x.columns or (), names, strict=False):
            if found != fitted:
                raise InvalidDataError(
                    f"X has the column {found!r} where the fit had {fitted!r}; "
                    "give the same columns in the same order"
                )

    def _check_width(self, x: Array, width: int) -> None:
        if x.shape[1] != width:
            raise ShapeError(
                f"X has {x.shape[1]} features, but {type(self).__name__} is expecting {width} "
                "features as input"
            )

    def _require_target(self, y: Any) -> None:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )


class Transformer(TransformerMixin):  # type: ignore[misc]
    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """The names of the transformed columns, from `input_features` or else the fit's names."""
        # A `ColumnTransformer` does not see an Array's names, and offers x0, x1, ... for them.
        made_up = input_features is not None and all(
            re.fullmatch(r"x\d+", str(name)) for name in input_features
        )
        if made_up and len(input_features) == len(getattr(self, "feature_names_in_", ())):
            input_features = None
        return super().get_feature_names_out(input_features)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class SkipsNan(Transformer, OneToOneFeatureMixin, Estimator):  # type: ignore[misc]
    """A transformer of columns, to which NaN is a missing value."""

    def _check_values(self, x: Array) -> None:
        refuse_infinite(x)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def exact_values(X: Any, reals: Array) -> Array:
    """The input `X` as int64 if converting it to `reals` may have rounded, or else `reals`."""
    if not isinstance(X, Array):
        is_real = isinstance(X, np.ndarray) and X.dtype.kind == "f"
        if is_real or not EXACT <= float(np.nanmax(abs(reals))) < np.inf:
            return reals
        X = Context.of(reals).asarray(X).with_columns(reals.columns)
    return X if X.dtype == np.int64 else reals


def refuse_infinite(x: Array) -> None:
    is_infinite: Any = np.isinf(x)
    count, first = compute(is_infinite.sum(), is_infinite.argmax()) if x.size else (0, 0)
    if count:
        row, column = divmod(int(first), x.shape[1])
        name = f" ({x.columns[column]!r})" if x.columns else ""
        raise InvalidDataError(
            f"X holds {count} infinite values, the first at row {row}, column {column}{name}; "
            "np.where(np.isinf(X), np.nan, X) marks them as missing"
        )


def is_null(value: Any) -> bool:
    """None, NaN or `pd.NA`, with no import of pandas."""
    return repr(value) in ("None", "nan", "<NA>")


def check_number(
    name: str, value: Any, low: float, high: float = np.inf, whole: bool = False
) -> None:
    if not isinstance(value, Integral if whole else Real) or not low <= float(value) <= high:
        span = f"{low:g} or more" if high == np.inf else f"from {low:g} to {high:g}"
        raise ValueError(
            f"{name} must be {'an integer' if whole else 'a number'} {span}, got {value!r}"
        )


def numeric_rows(x: Array, values: Any, name: str) -> Array:
    """Finite float64 values, one row of them for each row of `x`."""
    if not isinstance(values, Array):
        warn_of_gather(**{name: values})
        values = check_array(values, ensure_2d=False, dtype=np.float64, ensure_all_finite=False)
    rows = align_rows(x, values, name).persist()
    require_finite(rows, name)
    return rows.astype(np.float64)


def row_weights(x: Array, sample_weight: Any) -> Array | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.full(len(x), sample_weight)
    weights = numeric_rows(x, sample_weight, "sample_weight")
    if weights.ndim != 1:
        raise ShapeError(f"sample_weight must be a vector, got shape {weights.shape}")
    least, where, most = compute(weights.min(), weights.argmin(), weights.max())
    if least < 0:
        raise InvalidDataError(f"sample_weight is {least:g} at row {where}; it cannot be negative")
    if not most:
        raise InvalidDataError("sample_weight is zero in every row; one weight must be positive")
    return weights


def counted_rows(x: Array, weights: Array | None) -> Array:
    """`x` with zeros in the rows whose weight is 0."""
    return x if weights is None else x * (weights > 0)[:, None]


def weighted_mean(values: Array, weights: Array | None) -> Array:
    """The lazy float64 mean over the rows."""
    wide = values.astype(np.float64)
    if weights is None:
        return wide.mean(axis=0)
    return (wide * (weights[:, None] if wide.ndim == 2 else weights)).sum(axis=0) / weights.sum()


def centre_of(x: Array, weights: Array | None) -> Array:
    """The lazy mean of each column. For a constant column it is exactly that constant."""
    if not len(x) or (x.dtype == np.float32 and weights is None):  # equal values add up exactly
        return weighted_mean(x, weights)
    row = x[0 if weights is None else int(weights.argmax())].compute().astype(np.float64)
    centre: Array = weighted_mean(x - row, weights) + row
    return centre


class Moments(NamedTuple):
    mean: Small
    variance: Small


def lazy_moments(x: Array, weights: Array | None) -> tuple[Array, Array]:
    if weights is None:
        return weighted_mean(x, None), x.astype(np.float64).var(axis=0)
    mean = centre_of(x, weights)
    return mean, weighted_mean((x - mean) ** 2, weights)


def checked_statistics(x: Array, *statistics: Array) -> tuple[Any, ...]:
    """Computes statistics of `x`. NaN and infinity in `x` show in them, and are refused."""
    if not len(x):
        raise ShapeError(f"X needs at least one row, got shape {x.shape}")
    values = compute(*statistics)
    if not all(np.isfinite(value).all() for value in values):
        require_finite(x, "X")
        raise InvalidDataError(TOO_LARGE)
    return values
