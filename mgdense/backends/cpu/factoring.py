"""A block's triangular factor by Householder reflections, a slab at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mgdense.backends.cpu.products import HasThreads, blas_threads
from mgdense.backends.cpu.tiles import Tiled
from mgdense.expr.dtypes import HostArray
from mgdense.expr.work import Factor
from mgdense.layout import spans

_SLAB = 1 << 18


def factor(backend: HasThreads, work: Factor, inputs: Sequence[HostArray]) -> HostArray:
    with blas_threads(backend.threads):
        if work.axis == 0:
            return triangle_of((Tiled(x, "C").new(inputs) for x in work.groups), work.width)
        slabs = (
            np.hstack(
                [Tiled(x.part((rows, range(x.shape[1]))), "C").new(inputs) for x in work.groups]
            )
            for rows in spans(work.groups[0].shape[0], max(4 * work.width, _SLAB // work.width))
        )
        return triangle_of(slabs, work.width)


def triangle_of(slabs: Iterable[HostArray], width: int) -> HostArray:
    """The square R of the slabs on top of each other."""
    r: Any = np.zeros((0, width))
    for slab in slabs:
        r = np.linalg.qr(np.vstack((r, slab)), mode="r")
    return np.vstack((r, np.zeros((width - len(r), width))))
