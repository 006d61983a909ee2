"""Nearest neighbours, behind scikit-learn's interface."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.utils.validation import check_is_fitted

from mgdense.arrays.array import Array
from mgdense.arrays.distances import neighbors, pairs_within
from mgdense.arrays.functions import compute
from mgdense.context import DeviceChoice
from mgdense.estimators.base import Estimator, check_number, exact_values, with_parameters
from mgdense.linalg.inputs import require_finite
from mgdense.ops.arguments import check_choice

_MODES = ("connectivity", "distance")
_METRICS = {"euclidean": "euclidean", "l2": "euclidean", "cosine": "cosine", "inner": "inner"}


@with_parameters
class NearestNeighbors(Estimator):
    """Exact neighbours among the rows that were fitted, which an Array keeps where they lie.

    `n_neighbors` and `radius` are the searches' defaults. `metric` is "euclidean" (or "minkowski"
    with `p=2`), "cosine" or "inner". `algorithm`, `leaf_size` and `n_jobs` have no effect. A search
    runs at the call, and costs what `mg.neighbors` or `mg.pairs_within` does. A pickle holds all
    the rows.

    `device` is where NumPy input is processed: "auto", "cuda" or "cpu". An Array uses its context.

    >>> model = mg.estimators.NearestNeighbors(n_neighbors=1).fit(ctx.asarray([[0.0], [10.0]]))
    >>> model.kneighbors([[8.0]])
    (array([[2.]]), array([[1]]))
    """

    _: KW_ONLY
    n_neighbors: int | None = 5
    radius: float = 1.0
    algorithm: str = "auto"
    leaf_size: int = 30
    metric: str = "minkowski"
    p: float = 2
    metric_params: Any = None
    n_jobs: int | None = None
    device: DeviceChoice = "auto"

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keeps the rows of `X`, after one pass to check that they are finite. Returns self."""
        with self._fitting(X) as x:
            if self.n_neighbors is not None:
                check_number("n_neighbors", self.n_neighbors, 1, whole=True)
            name = "euclidean" if self.metric == "minkowski" and self.p == 2 else self.metric
            if not isinstance(name, str) or name not in _METRICS or self.metric_params:
                raise ValueError(
                    "metric must be 'euclidean', 'cosine', 'inner', or 'minkowski' with p=2, and "
                    f"takes no metric_params; got {self.metric!r}, p={self.p!r} and "
                    f"{self.metric_params!r}"
                )
            require_finite(x, "X")
            self._rows = x.copy() if isinstance(X, Array) else x.compute()
        self.effective_metric_: Any = _METRICS[name]
        self.effective_metric_params_: dict[str, Any] = {}
        self.n_samples_fit_ = len(self._rows)
        return self

    @contextmanager
    def _matrix(self, X: Any, *, reset: bool) -> Iterator[Array]:
        with super()._matrix(X, reset=reset) as x:
            yield exact_values(X, x)

    @contextmanager
    def _sides(self, X: Any) -> Iterator[tuple[Any, Array | None]]:
        """Yields the fitted rows and any queries. At least one of the two is an Array."""
        check_is_fitted(self)
        if X is not None:
            with self._fitting(X, self._rows, reset=False) as queries:
                yield self._rows, queries
        elif isinstance(self._rows, Array):
            yield self._rows, None
        else:
            with self._embedded(self._rows) as rows:
                yield rows, None

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """`distances, indices` of the `n_neighbors` fitted rows nearest to each row of `X`.

        With no `X`, each fitted row is a query, and is not its own neighbour. The results are
        Arrays if the queries are, and otherwise NumPy. `return_distance=False` gives the indices
        alone.
        """
        k: Any = self.n_neighbors if n_neighbors is None else n_neighbors
        with self._sides(X) as (rows, queries):
            found: Any = neighbors(rows, queries, k=k, metric=self.effective_metric_)
            if not isinstance(self._rows if X is None else X, Array):
                found = compute(*found)
        return found if return_distance else found[1]

    def _pairs(self, X: Any, radius: float | None, by_distance: bool) -> tuple[Any, Any, Any]:
        """The pairs within `radius` in CSR form: distances, fitted rows and each query's start."""
        radius = self.radius if radius is None else radius
        with self._sides(X) as (rows, queries):
            pairs = pairs_within(rows, radius, metric=self.effective_metric_, Q=queries)
            i, j, distances = compute(*pairs)
            count = len(rows if queries is None else queries)
        if X is None:
            i, j, distances = np.append(i, j), np.append(j, i), np.tile(distances, 2)
        order = np.lexsort((j, distances, i) if by_distance else (j, i))
        return distances[order], j[order], np.searchsorted(i[order], np.arange(count + 1))

    def radius_neighbors(
        self,
        X: Any = None,
        radius: float | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """`distances, indices` of the fitted rows within `radius` of each row of `X`.

        Each is a NumPy array that holds a vector for each query, ordered by row, or by distance
        with `sort_results`. `X` and `return_distance` are as for `kneighbors`.
        """
        *columns, starts = self._pairs(X, radius, sort_results)
        found = [np.fromiter(np.split(x, starts[1:-1]), object, len(starts) - 1) for x in columns]
        return tuple(found) if return_distance else found[1]

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """`kneighbors` as a SciPy CSR matrix of queries by fitted rows.

        Its entries are ones for `mode="connectivity"`, and distances for "distance".
        """
        check_choice(mode, "mode", _MODES)
        distances, rows = compute(*self.kneighbors(X, n_neighbors))
        starts = np.arange(len(rows) + 1) * rows.shape[1]
        return self._graph(mode, distances.ravel(), rows.ravel(), starts)

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: float | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """`radius_neighbors` as a SciPy CSR matrix of queries by fitted rows.

        Its entries are ones for `mode="connectivity"`, and distances for "distance".
        """
        check_choice(mode, "mode", _MODES)
        return self._graph(mode, *self._pairs(X, radius, sort_results))

    def _graph(self, mode: str, distances: Any, rows: Any, starts: Any) -> Any:
        values = distances if mode == "distance" else np.ones(len(rows))
        shape = len(starts) - 1, self.n_samples_fit_
        return scipy.sparse.csr_matrix((values, rows, starts), shape)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = dict(super().__getstate__())
        return state | ({"_rows": compute(state["_rows"])[0]} if "_rows" in state else {})
