"""Matrix products through NumPy's BLAS."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import numpy as np
from threadpoolctl import ThreadpoolController

from mgdense.backends.cpu.tiles import evaluate, strided
from mgdense.backends.slabbing import product_slabs
from mgdense.backends.space import natural_order
from mgdense.expr import work
from mgdense.expr.dtypes import FLOAT32, HostArray, accumulator
from mgdense.expr.program import Fused
from mgdense.layout import as_slice, spans

_SLAB = 1 << 20
_FLOAT32_RUN = 1 << 13
"""The longest run of the inner dimension that is added up in float32."""

# BLAS has one thread count per process, so two contexts take turns to set it.
_blas_lock = threading.RLock()


class HasThreads(Protocol):
    threads: int | None


@cache
def _controller() -> Any:
    return ThreadpoolController()


@contextmanager
def blas_threads(threads: int | None) -> Iterator[None]:
    if threads is None:
        yield
        return
    with _blas_lock, _controller().limit(limits=threads, user_api="blas"):
        yield


def multiply(backend: HasThreads, job: work.Multiply, inputs: Sequence[HostArray]) -> HostArray:
    (m, k), (_, n) = job.a.shape, job.b.shape
    out = np.zeros((m, n), job.dtype, job.order)
    if not (m and n and k):
        return out
    lazy = [_view(operand, inputs) is None for operand in (job.a, job.b)]
    run = _FLOAT32_RUN if job.a.dtype == FLOAT32 else k
    direct = k <= run and job.dtype == job.a.dtype and not any(lazy)

    def pieces(rows: range, cols: range, inners: list[range]) -> Iterator[tuple[HostArray, ...]]:
        for inner in inners:
            b = _matrix(job.b.part((inner, cols)), inputs)
            mirrored = job.symmetric and rows == cols
            a = b.T if mirrored else _matrix(job.a.part((rows, inner)), inputs)
            for part in map(as_slice, spans(len(inner), run)):
                yield a[:, part], b[part]

    with blas_threads(backend.threads):
        for rows, cols, inners in product_slabs((m, n, k), lazy, _SLAB, None if direct else _SLAB):
            if job.symmetric and rows.start >= cols.stop:
                continue
            tile = out[as_slice(rows), as_slice(cols)]
            if direct:
                ((a, b),) = pieces(rows, cols, inners)
                np.matmul(a, b, out=tile)
                continue
            total = np.zeros(tile.shape, accumulator(job.dtype))
            for a, b in pieces(rows, cols, inners):
                total += a @ b
            tile[...] = total
    if job.start is not None:
        out += inputs[job.start]
    if job.symmetric:
        for row in range(1, m):
            out[row, :row] = out[:row, row]
    return out


def _view(operand: Fused, inputs: Sequence[HostArray]) -> HostArray | None:
    """The operand in place, if BLAS can read it there."""
    if operand.plain is None:
        return None
    view = strided(operand.plain, inputs[operand.plain.input], operand.shape)
    strides = [stride for stride, size in zip(view.strides, view.shape, strict=True) if size > 1]
    return view if len(strides) < 2 or min(strides) == view.itemsize else None


def _matrix(operand: Fused, inputs: Sequence[HostArray]) -> HostArray:
    view = _view(operand, inputs)
    return evaluate(operand, inputs, natural_order(operand, inputs)) if view is None else view
