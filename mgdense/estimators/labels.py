"""Class labels and their weights, without bringing a partitioned vector to the client."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from mgdense.arrays.array import Array
from mgdense.arrays.functions import compute
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.estimators.base import is_null
from mgdense.linalg.inputs import align_rows, require_finite
from mgdense.linalg.triangle import Small
from mgdense.ops.interop.frames import warn_of_gather

MOST_CLASSES = 10_000


class Labels(NamedTuple):
    classes: Small
    values: Array
    codes: Small
    """What `values` holds for each class."""
    totals: Small
    """The weight of each class's rows."""

    def one_hot(self) -> Array:
        return self.values[:, None] == self.codes


def labels_of(x: Array, y: Any) -> Labels:
    if not isinstance(y, Array):
        classes, codes = encode(y)
        _check_count(len(classes))
        places = np.arange(len(classes), dtype=np.int32)
        return Labels(classes, align_rows(x, codes, "y"), places, np.bincount(codes))
    values = label_vector(x, y).persist()
    classes, counts = _unique_labels(values)
    return Labels(classes, values, classes, counts)


def label_vector(x: Array, y: Array) -> Array:
    if y.shape[1:] not in ((), (1,)):
        raise ShapeError(f"y must be a vector of labels, got shape {y.shape}")
    return align_rows(x, y[:, 0] if y.ndim == 2 else y, "y")


def encode(y: Any) -> tuple[Small, Small]:
    """The classes of labels that are not an Array, and the number of each row's class."""
    warn_of_gather(y=y)
    labels = column_or_1d(y, warn=True)
    missing = ~np.isfinite(labels) if labels.dtype.kind == "f" else np.zeros(len(labels), bool)
    if labels.dtype == object:
        missing = np.array([is_null(label) for label in labels])
    if missing.any():
        raise InvalidDataError(
            f"y holds {missing.sum()} NaN, infinite or missing labels, the first at row "
            f"{missing.argmax()}; drop those rows"
        )
    check_classification_targets(labels)
    classes, codes = np.unique(labels, return_inverse=True)
    return classes, codes.astype(np.int32)


def _unique_labels(y: Array) -> tuple[Small, Small]:
    """The classes and their counts."""
    found: Any = np.unique(y, return_counts=True)
    classes, counts = compute(*found) if len(found[0]) <= MOST_CLASSES else found
    if y.dtype.kind == "f" and not (np.isfinite(classes) & (classes == classes.round())).all():
        require_finite(y, "y")
        row = int((y != y.round()).argmax())
        raise InvalidDataError(
            f"Unknown label type: continuous. y is {float(y[row]):g} at row {row}; "
            "labels must be whole numbers"
        )
    _check_count(len(classes))
    return classes, counts


def _check_count(count: int) -> None:
    if count > MOST_CLASSES:
        raise InvalidDataError(
            f"y has {count:,} classes, and a fit takes at most {MOST_CLASSES:,}; merge the rare "
            "ones, or fit a regression if y is a quantity"
        )


def apply_weights(
    labels: Labels, weights: Array | None, class_weight: Any
) -> tuple[Labels, Array | None]:
    """The labels with their new totals, and the rows' weights times their classes'."""
    totals = labels.totals
    if weights is not None:
        totals = (labels.one_hot() * weights[:, None]).sum(axis=0).compute()
    if class_weight is not None:
        factors = _class_factors(labels.classes.tolist(), totals, class_weight)
        by_row, totals = (labels.one_hot() * factors).sum(axis=1), totals * factors
        weights = by_row if weights is None else by_row * weights
    if not totals.any():
        raise InvalidDataError("the sample and class weights are zero in every row")
    return labels._replace(totals=totals), weights


def _class_factors(classes: list[Any], totals: Small, class_weight: Any) -> Small:
    if isinstance(class_weight, str) and class_weight == "balanced":
        even: Small = totals.sum() / (len(totals) * np.where(totals > 0, totals, np.inf))
        return even
    if not isinstance(class_weight, dict):
        raise ValueError(f"class_weight must be a dict, 'balanced' or None, got {class_weight!r}")
    unknown = [label for label in class_weight if label not in classes]
    if unknown and set(classes) - set(class_weight):
        raise ValueError(f"class_weight names {unknown[0]!r}, but the classes are {classes}")
    factors = np.array([class_weight.get(label, 1) for label in classes], np.float64)
    if not (np.isfinite(factors) & (factors >= 0)).all():
        raise ValueError(f"class weights must be finite and not negative, got {class_weight}")
    return factors
