"""A matrix with its largest singular triplets projected out."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from mgdense.arrays.array import Array
from mgdense.arrays.functions import compute, concatenate, nrm2, squared_norm
from mgdense.linalg.triangle import Small


class Deflated(NamedTuple):
    """The vectors are projected out of both sides, so their rounding error is left only squared."""

    matrix: Array
    left: Array | None = None
    right: Array | None = None

    @property
    def T(self) -> Deflated:
        return Deflated(self.matrix.T, self.right, self.left)

    def __matmul__(self, block: Array) -> Array:
        return _without(self.left, self.matrix @ _without(self.right, block))

    def without(self, left: Array, values: Small) -> Deflated:
        """This matrix with the triplets of these values and left vectors projected out too."""
        # The iteration may get the vectors' tiny entries wrong. A product gets them right.
        right = ((self.T @ left.persist()).persist() / values).persist()
        left, right = self.with_vectors((self @ right).persist() / values, right)
        return Deflated(self.matrix, left.persist(), right.persist())

    def rounding_size(self) -> float:
        """A product's rounding error, after the projections, is in proportion to this size."""
        assert self.left is not None and self.right is not None
        sizes = []
        for axis, vectors in enumerate((self.right, self.left)):
            outside: Any = np.sqrt(np.maximum(1 - squared_norm(vectors, axis=1), 1e-16))
            sizes.append(nrm2(nrm2(self.matrix, axis=axis) * outside))
        return float(min(compute(*sizes)))

    def with_vectors(self, left: Array, right: Array) -> tuple[Array, Array]:
        """The known vectors of each side, followed by these."""
        return _joined(self.left, left), _joined(self.right, right)


def _joined(known: Array | None, new: Array) -> Array:
    return new if known is None else concatenate([known, _without(known, new)], axis=1)


def _without(vectors: Array | None, block: Array) -> Array:
    if vectors is not None:
        block = block.persist()
        for _ in range(2):  # the second round removes the first one's rounding
            block = (block - vectors @ (vectors.T @ block)).persist()
    return block
