"""The NumPy back end's resources and its table of handlers."""

from __future__ import annotations

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import psutil

from mgdense.backends.base import (
    SHARED_HANDLERS,
    Backend,
    Block,
    Handler,
    WorkerInfo,
    check_adopted,
    check_returned,
    on_host,
)
from mgdense.backends.cpu import compaction, factoring, products, reductions, row_pass, tiles
from mgdense.backends.cpu.unread import Unread
from mgdense.expr import work
from mgdense.expr.dtypes import HostArray
from mgdense.layout import as_index

_BY_TILES = (work.Assemble, work.Fetch, work.Store, work.ReduceBlock, work.RowPass, work.Factor)


def _assemble(backend: Backend, job: work.Assemble, inputs: Sequence[HostArray]) -> HostArray:
    out = np.empty(job.shape, job.dtype, job.order)
    for piece, box in job.pieces:
        tiles.evaluate_into(out[as_index(box)], piece, inputs, job.order)
    return out


def _fetch(backend: Backend, job: work.Fetch, inputs: Sequence[HostArray]) -> HostArray:
    return tiles.evaluate(job.values, inputs, job.order)


def _upload(backend: Backend, job: work.Upload, inputs: Sequence[HostArray]) -> HostArray:
    return np.array(inputs[0], order=job.order)


def _adopt(backend: Backend, job: work.Adopt, inputs: Sequence[HostArray]) -> HostArray:
    check_adopted(inputs[0], job)
    return np.array(on_host(inputs[0]), job.dtype, order=job.order)


def _load(backend: CpuBackend, job: work.Load, inputs: Sequence[HostArray]) -> HostArray | Unread:
    block = Unread(job, backend.threads)
    return block if block.can_wait else block.values


def _call(backend: CpuBackend, job: work.Call, inputs: Sequence[HostArray]) -> HostArray:
    block = inputs[0].view()
    block.flags.writeable = False
    with products.blas_threads(backend.threads):
        result = job.function(block)
    if isinstance(result, np.generic):
        result = np.asarray(result)
    check_returned(result, block, job)
    return np.asarray(result, job.dtype, order=job.order)


class CpuBackend(Backend):
    device = "cpu"
    handlers: ClassVar[Mapping[type[work.Work], Handler]] = {
        **SHARED_HANDLERS,
        work.Assemble: _assemble,
        work.Fetch: _fetch,
        work.Upload: _upload,
        work.Adopt: _adopt,
        work.Load: _load,
        work.Call: _call,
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

    def _handle(self, job: work.Work, inputs: Sequence[Block]) -> Any:
        if not (unread := [block for block in inputs if isinstance(block, Unread)]):
            return super()._handle(job, inputs)
        if not isinstance(job, _BY_TILES):
            return super()._handle(job, [x.values if isinstance(x, Unread) else x for x in inputs])
        for block in unread:
            block.check()
        try:
            return super()._handle(job, inputs)
        finally:
            for block in unread:
                block.check()

    @contextmanager
    def active(self) -> Iterator[None]:
        # A GPU cannot warn of overflow or division by zero, and the back ends behave alike.
        with np.errstate(all="ignore"):
            yield

    def info(self) -> WorkerInfo:
        return WorkerInfo(f"{platform.machine()} CPU", psutil.virtual_memory().available)

    def room(self, needed: int) -> int:
        return int(psutil.virtual_memory().available)

    def close(self) -> None:
        """There is nothing to release."""
