"""Matrix products through NumPy's BLAS."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import numpy as np
from threadpoolctl import ThreadpoolController

from mgdense.backends.block_primitives.distance_blocks import distance_block
from mgdense.backends.cpu.tiles import evaluate, strided
from mgdense.backends.slabbing import product_slabs
from mgdense.backends.space import natural_order
from mgdense.backends.tiling import with_epilogue, with_products
from mgdense.expr import work
from mgdense.expr.dtypes import FLOAT32, TYPES, HostArray
from mgdense.expr.formula import Fused
from mgdense.layout import as_slice, spans

_SLAB = 1 << 20
_FLOAT32_RUN = 1 << 13
"""The longest run of the inner dimension that is added up in float32."""

# BLAS has one thread count per process, so two contexts take turns to set it.
_blas_lock = threading.RLock()


class HasThreads(Protocol):
    threads: int | None


@cache
def _controller(has_scipy: bool) -> Any:
    """It knows the libraries that are loaded when it is made. SciPy brings its own BLAS."""
    return ThreadpoolController()


@contextmanager
def blas_threads(threads: int | None) -> Iterator[None]:
    if threads is None:
        yield
        return
    with (
        _blas_lock,
        _controller("scipy.linalg" in sys.modules).limit(limits=threads, user_api="blas"),
    ):
        yield


def multiply(backend: HasThreads, spec: work.Multiply, inputs: Sequence[HostArray]) -> HostArray:
    if spec.distance:
        with blas_threads(backend.threads):
            return np.asarray(distance_block(backend, np.empty, spec, inputs))
    if spec.epilogue is not None:
        finished: HostArray = with_epilogue(backend, spec, inputs)
        return finished
    (m, k), (_, n) = spec.a.shape, spec.b.shape
    out = np.zeros((m, n), spec.dtype, spec.order)
    if not (m and n and k):
        return out
    lazy = [_view(operand, inputs) is None for operand in (spec.a, spec.b)]
    run = _FLOAT32_RUN if spec.a.dtype == FLOAT32 else k
    direct = k <= run and spec.dtype == spec.a.dtype and not any(lazy)

    def pieces(
        rows: range, cols: range, inners: Sequence[range]
    ) -> Iterator[tuple[HostArray, ...]]:
        for inner in inners:
            b = for_blas(backend, spec.b.part((inner, cols)), inputs)
            mirrored = spec.symmetric and rows == cols
            a = b.T if mirrored else for_blas(backend, spec.a.part((rows, inner)), inputs)
            for part in map(as_slice, spans(len(inner), run)):
                yield a[:, part], b[part]

    with blas_threads(backend.threads):
        for rows, cols, inners in product_slabs((m, n, k), lazy, _SLAB, None if direct else _SLAB):
            if spec.symmetric and rows.start >= cols.stop:
                continue
            tile = out[as_slice(rows), as_slice(cols)]
            if direct:
                ((a, b),) = pieces(rows, cols, inners)
                np.matmul(a, b, out=tile)
                continue
            total = np.zeros(tile.shape, TYPES[spec.dtype].accumulator)
            for a, b in pieces(rows, cols, inners):
                total += a @ b
            tile[...] = total
    if spec.start is not None:
        out += inputs[spec.start]
    if spec.symmetric:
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


def for_blas(backend: Any, operand: Fused, inputs: Sequence[HostArray]) -> HostArray:
    (operand,), inputs = with_products(backend, [operand], inputs, "C")
    view = _view(operand, inputs)
    return evaluate(operand, inputs, natural_order(operand, inputs)) if view is None else view
