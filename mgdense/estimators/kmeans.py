"""k-means clustering."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from mgdense.arrays.array import Array
from mgdense.arrays.distances import cdist, neighbors
from mgdense.arrays.functions import compute
from mgdense.callers import warn
from mgdense.context import Context, DeviceChoice
from mgdense.errors import ShapeError
from mgdense.estimators import lloyd, seeding
from mgdense.estimators.base import (
    Estimator,
    Transformer,
    check_number,
    checked_statistics,
    row_weights,
    with_parameters,
)
from mgdense.linalg.inputs import load_if_fits, require_finite
from mgdense.linalg.triangle import Small
from mgdense.ops.arguments import check_choice
from mgdense.progress import step_counter

_SEEDINGS = {"k-means++": seeding.plus_plus, "random": seeding.at_random}
_RANDOM_STARTS = 10
MOST_CLUSTERS = 100_000
_SAME_NORM = 1 - 1e-7
"""Runs that differ by rounding alone are the same clustering, so the first stays."""


class _Run(NamedTuple):
    found: lloyd.Assignment
    centres: Small
    has_settled: bool
    steps: int
    history: list[float]


@with_parameters
class KMeans(Transformer, ClassNamePrefixFeaturesOutMixin, ClusterMixin, Estimator):  # type: ignore[misc]
    """Lloyd's k-means with up to 100,000 centres. Every row goes to its nearest centre exactly.

    `init` gives the `n_clusters` first centres. It is "k-means++", "random", an array, or a
    function of `(X, n_clusters, random_state=)`. `random_state` seeds it. The best of `n_init` runs
    is kept: "auto" is one for "k-means++" and ten otherwise, and an array always gets one.

    A step takes two passes. A run has converged once the centres' squared shifts add up to at most
    `tol` times the columns' mean variance. Where that variance dwarfs the gap between two centres,
    they are judged by that gap. If `max_iter` steps end the best run first, that is a
    `ConvergenceWarning`. With `verbose`, it shows progress and records each step's inertia in
    `inertia_curve_`, which is slower. `copy_x` and `algorithm` have no effect. After a fit on an
    Array, `labels_` is an Array, which a pickle leaves out.

    `device` is where NumPy input is processed: "auto", "cuda" or "cpu". An Array uses its context.

    >>> X = ctx.asarray([[0.0], [1.0], [10.0], [11.0]])
    >>> mg.estimators.KMeans(2, random_state=0).fit(X).inertia_
    1.0
    """

    n_clusters: int = 8
    _: KW_ONLY
    init: Any = "k-means++"
    n_init: int | str = "auto"
    max_iter: int = 300
    tol: float = 1e-4
    verbose: int = 0
    random_state: Any = None
    copy_x: bool = True
    algorithm: str = "lloyd"
    device: DeviceChoice = "auto"

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Clusters the rows of `X` now, weighted by any `sample_weight`. Returns self."""
        with self._fitting(X, sample_weight) as given:
            self._check(given)
            x = load_if_fits(given)
            weights, random = row_weights(x, sample_weight), check_random_state(self.random_state)
            spread = [x.astype(np.float64).var(axis=0).mean()] if self.tol else []
            least, most, *variance = checked_statistics(x, x.min(axis=0), x.max(axis=0), *spread)
            origin, best = lloyd.origin_for(least, most), None
            for _ in range(self._starts()):
                first = self._first_centres(x, weights, random)
                run = self._run(x, weights, first, origin, sum(variance))
                if best is None or run.found.norm < _SAME_NORM * best.found.norm:
                    best = run
            assert best is not None
            labels, inertia, _ = best.found
            sizes: Any = np.bincount(labels, minlength=self.n_clusters)
            self.cluster_sizes_ = sizes.compute()
            self.labels_ = labels if isinstance(X, Array) else labels.compute()
        self.cluster_centers_, self.inertia_, self.n_iter_ = best.centres, inertia, best.steps
        self.inertia_curve_ = np.array([*best.history, inertia])
        if not best.has_settled:
            warn(
                f"KMeans did not converge in max_iter={self.max_iter} steps; raise max_iter or tol",
                ConvergenceWarning,
            )
        if (found := np.count_nonzero(self.cluster_sizes_)) < self.n_clusters:
            warn(
                f"Number of distinct clusters ({found}) found smaller than n_clusters "
                f"({self.n_clusters}); X may have too few distinct rows",
                ConvergenceWarning,
            )
        return self

    def _apply(self, function: Callable[[Array], Any], X: Any) -> Any:
        def exactly(x: Array) -> Any:
            self._refuse_rounding(X, x)
            return function(x)

        return super()._apply(exactly, X)

    def _check(self, x: Array) -> None:
        check_number("n_clusters", self.n_clusters, 1, whole=True)
        if self.n_clusters > MOST_CLUSTERS:
            raise ShapeError(
                f"n_clusters can be at most {MOST_CLUSTERS:,}, got {self.n_clusters:,}; use fewer, "
                "or find coarse clusters first and then cluster the rows of each"
            )
        check_number("max_iter", self.max_iter, 1, whole=True)
        check_number("tol", self.tol, 0)
        if not (isinstance(self.n_init, str) and self.n_init == "auto"):
            check_number("n_init, unless it is 'auto',", self.n_init, 1, whole=True)
        check_choice(self.algorithm, "algorithm", ("lloyd", "elkan"))
        if isinstance(self.init, str) and self.init not in _SEEDINGS:
            raise ValueError(
                f"init must be 'k-means++', 'random', an array or a function, got {self.init!r}"
            )
        if len(x) < self.n_clusters:
            raise ShapeError(f"n_samples={len(x)} should be >= n_clusters={self.n_clusters}")

    def _starts(self) -> int:
        if not (isinstance(self.init, str) or callable(self.init)):
            return 1
        if self.n_init == "auto":
            return 1 if self.init == "k-means++" else _RANDOM_STARTS
        return int(self.n_init)

    def _first_centres(self, x: Array, weights: Array | None, random: Any) -> Small:
        if isinstance(given := self.init, str):
            return _SEEDINGS[given](x, weights, self.n_clusters, random)
        if callable(given):
            given = given(x, self.n_clusters, random_state=random)
        centres: Small = check_array(*compute(given), dtype=x.dtype, input_name="init")
        if centres.shape != (self.n_clusters, x.shape[1]):
            raise ShapeError(
                f"init has shape {centres.shape}, and needs a row for each cluster and a column "
                f"for each feature: {self.n_clusters, x.shape[1]}"
            )
        return np.ascontiguousarray(centres)

    def _run(
        self, x: Array, weights: Array | None, centres: Small, origin: Small, variance: float
    ) -> _Run:
        steps, history, has_settled = 0, [], False
        loops, met_empty = not self.verbose and lloyd.can_loop(x, len(centres)), False
        bound, shown = np.sqrt(self.tol * variance), Context.of(x).progress and not loops
        with step_counter("Clustering", shown, bool(self.verbose)) as bar:
            while steps < self.max_iter and not has_settled:
                if loops and not met_empty:
                    left = self.max_iter - steps
                    found = lloyd.loop(x, weights, centres, origin, left, bound)
                    before, centres, taken, met_empty = found
                else:
                    if not self.verbose:
                        labels = lloyd.labels_of(x, centres)
                    else:
                        labels, inertia, _ = lloyd.assign(x, weights, centres)
                        history.append(inertia)
                        bar.set_postfix(inertia=inertia, refresh=False)
                    before, taken, met_empty = centres, 1, False
                    centres = lloyd.update_centres(x, weights, centres, labels, origin)
                    bar.update()
                steps += taken
                if not met_empty:
                    has_settled = lloyd.has_settled(x, before, centres, self.tol, variance)
        return _Run(lloyd.assign(x, weights, centres), centres, has_settled, steps, history)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fits, and returns `labels_`: each row's cluster, as an Array if `X` is one."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def predict(self, X: Any) -> Any:
        """The number of the nearest centre to each row of `X`.

        It runs at the call. An Array gives an Array, and other input gives NumPy.
        """
        return self._apply(lambda x: neighbors(self.cluster_centers_, x, k=1)[1][:, 0], X)

    def transform(self, X: Any) -> Any:
        """The distance from each row of `X` to each centre. The call checks `X` in a pass.

        An Array gives a lazy Array, and other input gives NumPy.
        """
        return self._apply(lambda x: cdist(x, self.cluster_centers_).astype(x.dtype), X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia of `X`, weighted by any `sample_weight`. It runs at the call."""
        check_is_fitted(self)
        with self._fitting(X, sample_weight, reset=False) as x:
            require_finite(x, "X")
            return -lloyd.assign(x, row_weights(x, sample_weight), self.cluster_centers_).inertia

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if isinstance(state.get("labels_"), Array):
            del state["labels_"]
        return state
