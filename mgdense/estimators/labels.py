"""Class labels and their weights, without bringing a partitioned vector to the client."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from mgdense.array import Array
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.functions import compute
from mgdense.linalg.inputs import beside_rows, require_finite
from mgdense.linalg.triangle import Small
from mgdense.ops.frames import warn_of_gather

MOST_CLASSES = 1000


class Labels(NamedTuple):
    classes: Small
    values: Array
    codes: Small
    """What `values` holds for each class."""

    def one_hot(self) -> Array:
        flags: Array = self.values[:, None] == self.codes
        return flags


def labels_of(x: Array, y: Any) -> Labels:
    if not isinstance(y, Array):
        classes, codes = encoded(y)
        return Labels(classes, beside_rows(x, codes, "y"), np.arange(len(classes), dtype=np.int32))
    values = label_vector(x, y).persist()
    classes = _distinct(values)
    return Labels(classes, values, classes)


def label_vector(x: Array, y: Array) -> Array:
    if y.shape[1:] not in ((), (1,)):
        raise ShapeError(f"y must be a vector of labels, got shape {y.shape}")
    return beside_rows(x, y[:, 0] if y.ndim == 2 else y, "y")


def encoded(y: Any) -> tuple[Small, Small]:
    warn_of_gather(y=y)
    labels = column_or_1d(y, warn=True)
    missing = ~np.isfinite(labels) if labels.dtype.kind == "f" else np.zeros(len(labels), bool)
    if labels.dtype == object:
        missing = np.array([repr(label) in ("None", "nan", "<NA>") for label in labels])
    if missing.any():
        raise InvalidDataError(
            f"y holds {missing.sum()} NaN, infinite or missing labels, the first at row "
            f"{missing.argmax()}; drop those rows"
        )
    check_classification_targets(labels)
    classes, codes = np.unique(labels, return_inverse=True)
    return classes, codes.astype(np.int32)


def _distinct(y: Array) -> Small:
    """One cheap pass over `y` for each class."""
    whole = (y == y.round()).all() if y.dtype.kind == "f" else True
    least, most, whole = compute(y.min(), y.max(), whole)
    if not np.isfinite([least, most]).all():
        require_finite(y, "y")
    if not whole:
        row = int((y != y.round()).argmax())
        raise InvalidDataError(
            f"Unknown label type: continuous. y is {float(y[row]):g} at row {row}; "
            "labels must be whole numbers"
        )
    found = [least]
    while found[-1] != most:
        if len(found) == MOST_CLASSES:
            raise InvalidDataError(
                f"y has over {MOST_CLASSES:,} classes; is it a regression's target?"
            )
        later: Any = np.where(y > found[-1], y, most)
        found.append(later.min().compute())
    return np.array(found)


def class_weighted(labels: Labels, weights: Array | None, class_weight: Any) -> Array | None:
    """The rows' weights times their classes'."""
    if class_weight is None:
        return weights
    if isinstance(class_weight, dict):
        classes = labels.classes.tolist()
        if (unknown := [x for x in class_weight if x not in classes]) and set(classes) - set(
            class_weight
        ):
            raise ValueError(f"class_weight names {unknown[0]!r}, but the classes are {classes}")
        factors = np.array([class_weight.get(label, 1) for label in classes], np.float64)
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError(f"class weights must be finite and not negative, got {class_weight}")
    elif isinstance(class_weight, str) and class_weight == "balanced":
        shares = labels.one_hot() * (1.0 if weights is None else weights[:, None])
        totals = shares.sum(axis=0).compute()
        factors = totals.sum() / (len(totals) * np.where(totals > 0, totals, np.inf))
    else:
        raise ValueError(f"class_weight must be a dict, 'balanced' or None, got {class_weight!r}")
    by_row = (labels.one_hot() * factors).sum(axis=1)
    return by_row if weights is None else by_row * weights
