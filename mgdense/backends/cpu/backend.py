"""The NumPy back end's resources and its table of handlers."""

from __future__ import annotations

import platform
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import numpy as np

from mgdense.backends.base import (
    SHARED_HANDLERS,
    Backend,
    Block,
    Handler,
    WorkerInfo,
    as_storable,
    check_adopted,
    check_returned,
    is_contiguous,
)
from mgdense.backends.cpu import compaction, factoring, products, reductions, row_pass, tiles
from mgdense.backends.cpu.distances import CpuPairs
from mgdense.backends.cpu.ordering import CpuFibers
from mgdense.backends.cpu.unread import Unread
from mgdense.backends.machine import host
from mgdense.expr import work
from mgdense.expr.dtypes import HostArray, as_type
from mgdense.layout import as_index

_BY_TILES = (
    work.Assemble,
    work.Fetch,
    work.Store,
    work.ReduceBlock,
    work.RowPass,
    work.RunRoutine,
    work.Factor,
)


def _assemble(backend: Backend, spec: work.Assemble, inputs: Sequence[HostArray]) -> HostArray:
    if spec.in_transit and len(spec.pieces) == 1 and (read := spec.pieces[0][0].plain) is not None:
        block = inputs[read.input]
        view = None if isinstance(block, Unread) else tiles.strided(read, block, spec.shape)
        if view is not None and is_contiguous(view, spec.order):
            return np.asarray(view)
    out = np.empty(spec.shape, spec.dtype, spec.order)
    for piece, region in spec.pieces:
        tiles.evaluate_into(out[as_index(region)], piece, inputs, spec.order)
    return out


def _fetch(backend: Backend, spec: work.Fetch, inputs: Sequence[HostArray]) -> HostArray:
    return tiles.evaluate(spec.values, inputs, spec.order)


def _upload(backend: Backend, spec: work.Upload, inputs: Sequence[HostArray]) -> HostArray:
    return np.array(inputs[0], order=spec.order)


def _adopt(backend: Backend, spec: work.Adopt, inputs: Sequence[HostArray]) -> HostArray:
    check_adopted(inputs[0], spec)
    return np.array(as_storable(inputs[0], spec.dtype), spec.dtype, order=spec.order)


def _load(backend: CpuBackend, spec: work.Load, inputs: Sequence[HostArray]) -> HostArray | Unread:
    block = Unread(spec, backend.threads)
    return block if block.can_wait else block.values


def _call(backend: CpuBackend, spec: work.UserFunction, inputs: Sequence[HostArray]) -> HostArray:
    blocks = [backend.exported(block) for block in inputs]
    with products.blas_threads(backend.threads):
        result = spec.function(*blocks)
    if isinstance(result, np.generic):
        result = np.asarray(result)
    check_returned(result, blocks[0], spec)
    return np.asarray(as_type(result, spec.dtype), order=spec.order)


class CpuBackend(Backend):
    device = "cpu"
    handlers: ClassVar[Mapping[type[work.Work], Handler]] = {
        **SHARED_HANDLERS,
        work.Assemble: _assemble,
        work.Fetch: _fetch,
        work.Upload: _upload,
        work.Adopt: _adopt,
        work.Load: _load,
        work.UserFunction: _call,
        work.ReduceBlock: reductions.reduce_block,
        work.RowPass: row_pass.row_pass,
        work.MergeStates: reductions.merge_states,
        work.Select: compaction.select,
        work.Gather: compaction.gather,
        work.Multiply: products.multiply,
        work.Factor: factoring.factor,
    }

    def __init__(self, threads: int | None) -> None:
        self.threads = threads

    def _handle(self, spec: work.Work, inputs: Sequence[Block]) -> Any:
        if not (unread := [block for block in inputs if isinstance(block, Unread)]):
            return super()._handle(spec, inputs)
        if not isinstance(spec, _BY_TILES):
            return super()._handle(spec, [x.values if isinstance(x, Unread) else x for x in inputs])
        for block in unread:
            block.check()
        try:
            return super()._handle(spec, inputs)
        finally:
            for block in unread:
                block.check()

    def active(self) -> AbstractContextManager[None]:
        # A GPU cannot warn of overflow or division by zero, and the back ends behave alike.
        return np.errstate(all="ignore")

    def library(self) -> AbstractContextManager[Any]:
        return nullcontext(np)

    def fiber_kernels(self) -> CpuFibers:
        return CpuFibers()

    def pair_kernels(self) -> CpuPairs:
        return CpuPairs()

    def info(self) -> WorkerInfo:
        return WorkerInfo(f"{platform.machine()} CPU", host.available_bytes())

    def room(self, needed: int) -> int:
        return host.available_bytes()

    def close(self) -> None:
        """There is nothing to release."""
