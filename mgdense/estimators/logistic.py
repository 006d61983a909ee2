"""Logistic regression."""

from __future__ import annotations

from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning

from mgdense.arrays.array import Array
from mgdense.arrays.functions import sigmoid
from mgdense.callers import warn
from mgdense.context import Context, DeviceChoice
from mgdense.errors import InvalidDataError
from mgdense.estimators.base import (
    Estimator,
    Moments,
    check_number,
    checked_statistics,
    counted_rows,
    lazy_moments,
    row_weights,
    weighted_mean,
    with_parameters,
)
from mgdense.estimators.fitting.coordinates import far_means
from mgdense.estimators.fitting.newton import StepLog
from mgdense.estimators.fitting.objective import Objective, log_softmax, scores_of
from mgdense.estimators.fitting.optimum import optimum, round_model
from mgdense.estimators.labels import Labels, apply_weights, encode, label_vector, labels_of
from mgdense.linalg.inputs import align_rows, load_if_fits, require_finite
from mgdense.linalg.outliers import MOST_DIRECTIONS, refuse_outlying
from mgdense.linalg.triangle import Small
from mgdense.ops.interop.frames import warn_of_gather
from mgdense.progress import step_counter


@with_parameters
class LogisticRegression(ClassifierMixin, Estimator):  # type: ignore[misc]
    """Binary or multinomial logistic regression, with scikit-learn's objective.

    `alpha` is the penalty's strength, or `C` its inverse. `l1_ratio` moves the penalty from L2 at 0
    to L1 at 1, unless `penalty` is "l2" or "l1". `penalty=None` or `alpha=0` means no penalty. The
    intercept has none, but for `solver="liblinear"`, and `fit_intercept=False` fixes it at 0.
    `class_weight` is a dict from label to weight, or "balanced" to give each class the same total.

    It takes steps of L-BFGS, each about one pass over X. Newton's method finishes the fit where
    outliers or nearly equal columns could mislead those. It stops within `tol` of the optimum, by a
    measure that has no units, or after `max_iter` steps with a `ConvergenceWarning`. `warm_start`
    starts from the last fit's coefficients, and `verbose` shows progress. Other parameters that
    steer scikit-learn's solvers have no effect.

    `device` is where NumPy input is processed: "auto", "cuda" or "cpu". An Array uses its context.

    >>> X, y = ctx.asarray([[0.0], [1.0], [2.0], [3.0]]), np.array([1.0, 3.0, 5.0, 7.0])
    >>> mg.estimators.LogisticRegression().fit(X, y > 4).score(X, y > 4)
    1.0
    """

    penalty: str | None = "deprecated"
    _: KW_ONLY
    alpha: float = 1.0
    C: float | str = 1.0
    l1_ratio: float | None = 0.0
    tol: float = 1e-4
    fit_intercept: bool = True
    class_weight: Any = None
    random_state: Any = None
    solver: str = "lbfgs"
    max_iter: int = 100
    verbose: int = 0
    warm_start: bool = False
    n_jobs: int | None = None
    dual: bool = False
    intercept_scaling: float | str = 1
    multi_class: str = "deprecated"
    device: DeviceChoice = "auto"

    _needs_float64 = False  # for a stored model that lacks it

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fits the labels `y` of the rows of `X` now, with any `sample_weight`. Returns self."""
        self._check_parameters()
        self._require_target(y)
        with self._fitting(X, y, sample_weight) as given:
            x = load_if_fits(given)
            labels = labels_of(x, y)
            if len(labels.classes) < 2:
                raise InvalidDataError(
                    f"y has only one class, {labels.classes.tolist()[0]!r}; a fit needs at least 2"
                )
            self._check_multi_class(len(labels.classes))
            weights = row_weights(x, sample_weight)
            labels, weights = apply_weights(labels, weights, self.class_weight)
            model = self._minimize(self._objective(x, labels, weights), weights)
        self.classes_ = labels.classes
        self.coef_: Small = model[:-1].T.copy()
        self.intercept_: Small = model[-1]
        self._needs_float64 = model.dtype != x.dtype
        return self

    def _check_parameters(self) -> None:
        if self.penalty not in ("l2", "l1", "elasticnet", None, "deprecated"):
            raise ValueError(
                f"penalty must be 'l2', 'l1', 'elasticnet' or None, got {self.penalty!r}"
            )
        check_number("alpha", self.alpha, 0, 1e300)
        if self.C not in (1, "deprecated"):
            check_number("C", self.C, 1e-300)
            if self.alpha != 1:
                raise ValueError(
                    f"alpha is the inverse of C; give one, not alpha={self.alpha} and C={self.C}"
                )
        if self.solver == "liblinear" and self.intercept_scaling != "deprecated":
            check_number("intercept_scaling", self.intercept_scaling, 1e-100, 1e100)
        check_number("tol", self.tol, 0)
        check_number("max_iter", self.max_iter, 1, whole=True)
        if self.l1_ratio is not None or self.penalty == "elasticnet":
            check_number("l1_ratio", self.l1_ratio, 0, 1)
        if self.l1_ratio and self.l1_ratio != self._l1_share():
            warn(
                f"l1_ratio={self.l1_ratio} has no effect with penalty={self.penalty!r}; "
                "leave one out"
            )

    def _check_multi_class(self, count: int) -> None:
        if self.multi_class not in ("deprecated", "auto", "ovr" if count == 2 else "multinomial"):
            raise ValueError(
                f"multi_class={self.multi_class!r} is not supported for {count} classes; leave it "
                "out, or use sklearn.multiclass.OneVsRestClassifier for one model a class"
            )
        if self.solver == "liblinear" and count > 2:
            raise ValueError(
                f"solver='liblinear' fits two classes, and y has {count}; leave it out, or use "
                "sklearn.multiclass.OneVsRestClassifier for one model a class"
            )

    def _l1_share(self) -> float:
        return {"l2": 0.0, "l1": 1.0}.get(self.penalty or "", self.l1_ratio or 0.0)

    def _penalties(self, columns: int, total_weight: float) -> tuple[Small, Small]:
        """The L2 and L1 strengths of each coefficient and of the intercept."""
        alpha = self.alpha if isinstance(self.C, str) else self.alpha / self.C
        strength, ratio = 0 if self.penalty is None else alpha / total_weight, self._l1_share()
        shares = np.append(np.ones(columns), 0)[:, None]
        if self.solver == "liblinear":  # its intercept is the coefficient of a constant column
            shares[-1] = (
                1 if isinstance(self.intercept_scaling, str) else 1 / self.intercept_scaling
            )
        return strength * (1 - ratio) * shares**2, strength * ratio * shares

    def _objective(self, x: Array, labels: Labels, weights: Array | None) -> Objective:
        total = labels.totals.sum()
        chosen = labels.values == labels.codes[1] if len(labels.codes) == 2 else labels.one_hot()
        if weights is not None:
            weights = (weights * (len(x) / total)).astype(x.dtype).persist()
        shares, (l2, l1) = labels.totals / total, self._penalties(x.shape[1], total)
        return Objective(x, chosen, weights, shares, l2, l1, bool(self.fit_intercept))

    def _minimize(self, objective: Objective, weights: Array | None) -> Small:
        x, shape = objective.x, (objective.width, objective.x.shape[1])
        is_warm = self.warm_start and np.shape(getattr(self, "coef_", ())) == shape
        statistics = [*lazy_moments(x, weights)]
        if objective.width == 1 and objective.can_centre and objective.shares.all() and not is_warm:
            statistics.append(objective.constant_gradient())  # which saves the fit's first pass
        mean, variance, *more = checked_statistics(x, *statistics)
        shift, moments = np.zeros(x.shape[1], x.dtype), Moments(mean, variance)
        if objective.can_centre:
            shift, moments = far_means(x, moments)
        start, gradient = None, more[0] if more else None
        if shift.any():  # those means have cancelled the gradient's digits
            objective, gradient = replace(objective, x=x - shift), None
        if is_warm:
            w = self.coef_.T.astype(np.float64)
            start = np.vstack((w, (self.intercept_ + shift @ w) * objective.has_intercept))
        with step_counter("Fitting", Context.of(x).progress, bool(self.verbose)) as bar:
            curve = StepLog(bar)
            found = optimum(objective, moments, start, gradient, self.tol, self.max_iter, curve)
        self.n_iter_, self.loss_curve_ = np.array([len(curve)], np.int32), np.array(curve)
        if not found.converged:
            advice = "rounding allows no less"
            if len(curve) >= self.max_iter:
                widest = np.argsort(-moments.variance)[:MOST_DIRECTIONS]
                refuse_outlying(counted_rows(x, weights), np.arange(x.shape[1])[:, None] == widest)
                advice = "raise max_iter"
            warn(
                f"the fit has not converged: after {len(curve)} steps a log-probability still "
                f"changes by {found.change:.2g}, and tol is {self.tol:g}; {advice}",
                ConvergenceWarning,
            )
        return round_model(objective, found, shift)

    def decision_function(self, X: Any) -> Any:
        """The scores of the rows of `X`: a vector for two classes, or else a column for each.

        An Array gives a lazy Array, and other input gives NumPy.
        """
        return self._apply(self._scores, X)

    def predict_proba(self, X: Any) -> Any:
        """The probabilities for each row of `X`, with a column for each of `classes_`.

        An Array gives a lazy Array, and other input gives NumPy.
        """

        def probabilities(x: Array) -> Any:
            scores = self._scores(x)
            return np.exp(log_softmax(scores)) if scores.ndim == 2 else sigmoid(_both_ways(scores))

        return self._apply(probabilities, X)

    def predict_log_proba(self, X: Any) -> Any:
        """The logarithms of `predict_proba(X)`, computed so that small ones do not underflow.

        An Array gives a lazy Array, and other input gives NumPy.
        """

        def logarithms(x: Array) -> Any:
            scores = self._scores(x)
            if scores.ndim == 2:
                return log_softmax(scores)
            return -np.logaddexp(0, -_both_ways(scores))

        return self._apply(logarithms, X)

    def predict(self, X: Any) -> Any:
        """The label of each row of `X`. It runs at the call, and refuses NaN and infinity.

        An Array gives an Array, unless the labels are text. Otherwise the result is NumPy.
        """
        codes = self._apply(self._codes, X)
        if not isinstance(codes, Array) or self.classes_.dtype.kind not in "biuf":
            return self.classes_[np.asarray(codes)]
        labels = np.where(codes[:, None] == np.arange(len(self.classes_)), self.classes_, False)
        return labels.sum(axis=1).astype(labels.dtype)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows of `X` whose predicted label is that in `y`. It runs at the call."""
        if not isinstance(X, Array):
            warn_of_gather(y=y, sample_weight=sample_weight)
            return float(super().score(X, y, sample_weight))
        if isinstance(y, Array):
            require_finite(y, "y")
            self._check_kind((labels := label_vector(X, y)).dtype)
            right = labels == self.predict(X)
        else:
            codes = self._apply(self._codes, X)
            classes, places = encode(y)
            self._check_kind(classes.dtype)
            matches = classes[:, None] == self.classes_
            known = np.where(matches.any(axis=1), matches.argmax(axis=1), -1)
            right = align_rows(X, known[places], "y") == codes
        share = weighted_mean(right, row_weights(X, sample_weight))
        return float(checked_statistics(X, share)[0])

    def _check_kind(self, dtype: np.dtype[Any]) -> None:
        if (dtype.kind in "biuf") != (self.classes_.dtype.kind in "biuf"):
            raise InvalidDataError(
                f"y holds {dtype} labels, but the classes are {self.classes_.tolist()}"
            )

    def _scores(self, x: Array) -> Array:
        wide = x.astype(np.float64) if self._needs_float64 else x
        return scores_of(wide, np.vstack((self.coef_.T, self.intercept_))).astype(x.dtype)

    def _codes(self, x: Array) -> Array:
        """The number of each row's class. It is evaluated at once, to refuse NaN and infinity."""
        scores = self._scores(x)
        codes = scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0).astype(np.int64)
        sound = _finite_rows(scores)
        if not self.coef_.astype(x.dtype).any(axis=0).all():  # BLAS may skip a column of weight 0
            sound &= _finite_rows(x)
        marked: Any = np.where(sound, codes, -1)
        checked: Array = marked.persist()
        if (checked < 0).any():
            require_finite(x, "X")
            raise InvalidDataError(
                f"the score of row {int(checked.argmin())} overflows {x.dtype}; scale X down"
            )
        return checked


def _finite_rows(values: Array) -> Array:
    finite: Any = np.isfinite(values)
    rows: Array = finite.all(axis=1) if values.ndim == 2 else finite
    return rows


def _both_ways(scores: Array) -> Array:
    return scores[:, None] * np.array([-1, 1], scores.dtype)
