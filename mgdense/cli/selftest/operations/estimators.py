"""Rows that fit and apply estimators. The reference is scikit-learn."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from sklearn import cluster, linear_model
from sklearn.exceptions import ConvergenceWarning

from mgdense import estimators
from mgdense.cli.selftest.operands import Operands
from mgdense.cli.selftest.operations.row import (
    ITERATED,
    ROUNDED,
    SOLVED,
    Operation,
    timed,
)


class Model(NamedTuple):
    module: str
    """Of scikit-learn."""
    learned: str
    """The attribute that shows whether a fit is right."""
    methods: str
    x: str = "x"
    y: str | None = None
    options: Callable[[Operands], dict[str, Any]] = lambda d: {}
    tolerance: dict[str, float] = SOLVED


_TRANSFORMS = "transform fit_transform inverse_transform"
# fmt: off
MODELS = {
    "StandardScaler": Model("preprocessing", "scale_", f"{_TRANSFORMS} partial_fit"),
    "MinMaxScaler": Model("preprocessing", "scale_", f"{_TRANSFORMS} partial_fit"),
    "RobustScaler": Model("preprocessing", "scale_", _TRANSFORMS),
    "SimpleImputer": Model("impute", "statistics_", "transform fit_transform", "gaps"),
    "LinearRegression": Model("linear_model", "coef_", "predict score", y="v"),
    "Ridge": Model("linear_model", "coef_", "predict score", y="v"),
    "LogisticRegression": Model(
        "linear_model", "coef_", "predict predict_proba predict_log_proba decision_function score",
        y="classes", options=lambda d: {"tol": 1e-6}, tolerance=ITERATED),
    "PCA": Model(
        "decomposition", "explained_variance_", f"{_TRANSFORMS} score score_samples", "graded",
        options=lambda d: {"n_components": 3}),
    "KMeans": Model(
        "cluster", "cluster_centers_", "fit_predict fit_transform predict transform score",
        "clustered", options=lambda d: {"init": np.outer(np.arange(8) * 4, np.ones(len(d.w)))}),
    "NearestNeighbors": Model(
        "neighbors", "n_samples_fit_",
        "kneighbors kneighbors_graph radius_neighbors radius_neighbors_graph",
        options=lambda d: {"radius": 0.5, "algorithm": "brute"}),
}
# fmt: on


def _clusters(kind: Any, d: Operands) -> Any:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # one step is meant
        return kind(4, init=d.x[:4], n_init=1, max_iter=1).fit(d.x).cluster_centers_


def _logistic(kind: Any, d: Operands, **options: Any) -> Any:
    return kind(**options).fit(d.x, d.v > 1).coef_


def _call(library: str, kind: str, method: str, d: Operands) -> Any:
    model = MODELS[kind]
    data = (getattr(d, model.x), *([getattr(d, model.y)] if model.y else []))
    unfitted = getattr(import_module(library), kind)(**model.options(d))
    if method in ("fit", "partial_fit"):
        return getattr(getattr(unfitted, method)(*data), model.learned)
    if method.startswith("fit_"):
        return getattr(unfitted, method)(*data)
    fitted = d.once(kind, lambda: unfitted.fit(*data))
    if "neighbors" in method:
        return _distances(getattr(fitted, method), d.twins[-99:] + 0.02)
    if method == "inverse_transform":
        return fitted.inverse_transform(data[0][:, : getattr(fitted, "n_components_", None)])
    return getattr(fitted, method)(*(data if method == "score" else data[:1]))


def _distances(search: Any, queries: Any) -> Any:
    if search.__name__.endswith("graph"):
        return np.sort(search(queries, mode="distance").data)
    distances = search(queries)[0]
    return np.sort(np.concatenate(distances)) if distances.dtype == object else distances


# fmt: off
FAMILIES: dict[str, list[Operation]] = {
    "estimators": [
        Operation("StandardScaler", ROUNDED,
                  lambda d: estimators.StandardScaler().fit_transform(d.x),
                  lambda d: (d.x - d.x.mean(axis=0)) / d.x.std(axis=0)),
        Operation("Ridge", SOLVED, lambda d: estimators.Ridge().fit(d.x, d.v).coef_,
                  lambda d: linear_model.Ridge().fit(d.x, d.v).coef_),
        Operation("PCA", SOLVED, lambda d: estimators.PCA(3).fit(d.x).explained_variance_,
                  lambda d: np.linalg.eigvalsh(np.cov(d.x.T))[:-4:-1]),
        Operation("KMeans", ROUNDED, partial(_clusters, estimators.KMeans),
                  partial(_clusters, cluster.KMeans)),
        Operation("LogisticRegression", ITERATED,
                  partial(_logistic, estimators.LogisticRegression, tol=1e-6),
                  partial(_logistic, linear_model.LogisticRegression, tol=1e-9,
                          solver="newton-cholesky")),
        *(
            timed(f"{kind}.{method}", model.tolerance,
                  partial(_call, "mgdense.estimators", kind, method),
                  partial(_call, f"sklearn.{model.module}", kind, method))
            for kind, model in MODELS.items() for method in ("fit", *model.methods.split())
        ),
    ],
}
# fmt: on
