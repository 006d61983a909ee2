"""A block's triangular factor by Householder reflections, a slab at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mgdense.backends.cpu.products import HasThreads, blas_threads
from mgdense.backends.cpu.tiles import evaluate
from mgdense.expr import work
from mgdense.expr.dtypes import HostArray
from mgdense.layout import spans

_SLAB = 1 << 18


def factor(backend: HasThreads, spec: work.Factor, inputs: Sequence[HostArray]) -> HostArray:
    with blas_threads(backend.threads):
        if spec.axis == 0:
            return triangle_of((evaluate(x, inputs, "C") for x in spec.groups), spec.width)
        slabs = (
            np.hstack(
                [evaluate(x.part((rows, range(x.shape[1]))), inputs, "C") for x in spec.groups]
            )
            for rows in spans(spec.groups[0].shape[0], max(4 * spec.width, _SLAB // spec.width))
        )
        return triangle_of(slabs, spec.width)


def triangle_of(slabs: Iterable[HostArray], width: int) -> HostArray:
    """The square R of the slabs on top of each other."""
    r: Any = np.zeros((0, width))
    for slab in slabs:
        r = np.linalg.qr(np.vstack((r, slab)), mode="r")
    return np.vstack((r, np.zeros((width - len(r), width))))
