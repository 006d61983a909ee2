"""A matrix with its largest singular triplets projected out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mgdense.arrays.array import Array
from mgdense.arrays.functions import compute, concatenate, nrm2, squared_norm
from mgdense.expr.dtypes import DType
from mgdense.linalg.triangle import Small


@dataclass(frozen=True, eq=False)
class Deflated:
    """Both sides are projected, which leaves only a squared rounding error of those values."""

    matrix: Array
    left: Array | None = None
    right: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    @property
    def dtype(self) -> DType:
        return self.matrix.dtype

    @property
    def T(self) -> Deflated:
        return Deflated(self.matrix.T, self.right, self.left)

    def __matmul__(self, block: Array) -> Array:
        return _without(self.left, self.matrix @ _without(self.right, block))

    def without(self, left: Array, values: Small) -> Deflated:
        """This matrix with the triplets of these values and left vectors projected out too."""
        # A product gives each entry to all its digits, where the iteration may not.
        right = (self.T @ left.persist()) / values
        left, right = self.with_vectors((self @ right) / values, right)
        return Deflated(self.matrix, left.persist(), right.persist())

    def rounding_size(self) -> float:
        """The size of the values whose rounding in a product the projections do not remove."""
        assert self.left is not None and self.right is not None
        sizes = []
        for axis, vectors in enumerate((self.right, self.left)):
            outside: Any = np.sqrt(np.maximum(1 - squared_norm(vectors, axis=1), 1e-16))
            sizes.append(nrm2(nrm2(self.matrix, axis=axis) * outside))
        return float(min(compute(*sizes)))

    def with_vectors(self, left: Array, right: Array) -> tuple[Array, Array]:
        """The known vectors of each side, followed by these."""
        pairs = (self.left, left), (self.right, right)
        u, v = (
            new if known is None else concatenate([known, _without(known, new)], axis=1)
            for known, new in pairs
        )
        return u, v


def whole(x: Array | Deflated) -> Array:
    return x if isinstance(x, Array) else x.matrix


def _without(vectors: Array | None, block: Array) -> Array:
    block = block.persist()
    if vectors is not None:
        for _ in range(2):  # the second round removes the first one's rounding
            block = (block - vectors @ (vectors.T @ block)).persist()
    return block
