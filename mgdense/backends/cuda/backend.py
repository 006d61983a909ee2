"""The CUDA back end's table of handlers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

import cupy

from mgdense.backends.base import (
    SHARED_HANDLERS,
    Backend,
    Block,
    BoundWork,
    Handler,
    WorkerInfo,
    as_storable,
    is_contiguous,
)
from mgdense.backends.cuda.binding import on_device
from mgdense.backends.cuda.compaction import selection
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.distances.pair_kernels import CudaPairs
from mgdense.backends.cuda.elementwise import checksums, maps
from mgdense.backends.cuda.ordering.ordering_kernels import CudaFibers
from mgdense.backends.cuda.products import dispatch, factoring
from mgdense.backends.cuda.reductions import row_passes, two_stage
from mgdense.backends.cuda.tensor_cores import tensor_reductions
from mgdense.backends.cuda.transfers import copies, exports, spill
from mgdense.backends.machine import driver
from mgdense.errors import DeviceError
from mgdense.expr import rounding, work
from mgdense.expr.dtypes import FLOAT64, HALVES, TYPES, UINT64, DType, held
from mgdense.expr.elementwise import CAST
from mgdense.expr.formula import Fused
from mgdense.layout import Order, whole

_CUDA_ERRORS = (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)


def _converted(gpu: Gpu, array: Block, dtype: DType, order: Order) -> Block:
    """A copy. To and from the half types, CuPy would round twice or flush denormals."""
    if dtype not in HALVES and array.dtype not in HALVES:
        return array.astype(dtype, order=order)
    source = array if array.dtype in TYPES else array.astype(FLOAT64)
    out = gpu.empty(source.shape, dtype, order)
    values = Fused.reading(0, source.shape, source.dtype).then(CAST, dtype)
    maps.evaluate_into(gpu, out, whole(out.shape), values, [source], order)
    return out


def _call(gpu: Gpu, spec: work.UserFunction, inputs: Sequence[Block]) -> Block:
    with gpu.current():
        result = spec.function(*inputs)
        spec.check_returned(result, inputs[0])
        if result.dtype == spec.dtype and is_contiguous(result, spec.order):
            return result
        return _converted(gpu, result, spec.dtype, spec.order)


def _import_chunk(gpu: CudaBackend, spec: work.ImportChunk, inputs: Sequence[Block]) -> Block:
    spec.check_chunk(array := inputs[0])
    if not isinstance(array, cupy.ndarray):
        return copies.send(gpu, as_storable(array, spec.dtype), spec.dtype, spec.order)
    array = gpu.imported(array, spec.dtype)
    with gpu.current():
        return _converted(gpu, array, spec.dtype, spec.order)


class _Active:
    """Our own calls name their stream and allocator, so only the device has to be current."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def __enter__(self) -> None:
        self._outer = cupy.cuda.runtime.getDevice()
        cupy.cuda.runtime.setDevice(self._gpu.card.id)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._gpu.wait()
        except _CUDA_ERRORS as failure:
            error = failure
        if self._outer != self._gpu.card.id:
            cupy.cuda.runtime.setDevice(self._outer)
        if isinstance(error, _CUDA_ERRORS):
            raise DeviceError(f"the GPU failed: {error}") from error


class CudaBackend(spill.Residence, Backend):
    device = "cuda"
    handlers: ClassVar[Mapping[type[work.Work], Handler]] = {
        **SHARED_HANDLERS,
        work.Assemble: maps.assemble,
        work.Fetch: copies.fetch,
        work.Upload: copies.upload,
        work.ImportChunk: _import_chunk,
        work.Load: copies.load,
        work.SetMemorySpace: spill.house,
        work.UserFunction: _call,
        work.ReduceBlock: two_stage.reduce_block,
        work.RowPass: row_passes.row_pass,
        work.MergeStates: row_passes.merge_states,
        work.Select: selection.select,
        work.Gather: maps.gather,
        work.Multiply: dispatch.multiply,
        work.Factor: factoring.factor,
    }

    def _prepare(self, spec: work.Work) -> BoundWork:
        start, name = super()._prepare(spec), f"mgdense.{type(spec).__name__}"

        def in_range(inputs: Sequence[Block]) -> Any:
            cupy.cuda.nvtx.RangePush(name)
            try:
                return start(inputs)
            finally:
                cupy.cuda.nvtx.RangePop()

        return in_range

    def checksum(self, block: Block) -> int:
        return checksums.checksum(self, block)

    def resident(self, inputs: Sequence[Block]) -> Sequence[Block]:
        return on_device(self, inputs)

    def tile_reducer(self, spec: work.ReduceBlock) -> Handler | None:
        return tensor_reductions.reduce_block if tensor_reductions.suits(self, spec) else None

    def fuses_forward(self, spec: work.RowPass) -> bool:
        return row_passes.fuses_forward(self, spec)

    def active(self) -> _Active:
        return _Active(self)

    @contextmanager
    def library(self) -> Iterator[Any]:
        with self.current():
            yield cupy

    def line_kernels(self) -> CudaFibers:
        return CudaFibers(self)

    def pair_kernels(self) -> CudaPairs:
        return CudaPairs(self)

    def imported(self, array: Any, wanted: DType | None = None) -> Block:
        is_cupy = isinstance(array, cupy.ndarray)
        if not is_cupy:
            with self.current():
                dlpack = hasattr(array, "__dlpack__")
                if dlpack:
                    self._check_ours(array.__dlpack_device__()[1])
                array = cupy.from_dlpack(array) if dlpack else cupy.asarray(array)
        self._check_ours(array.device.id)
        if is_cupy:
            with self.selected():
                # CuPy arrays carry no stream; by convention the caller's current one fills them.
                self.stream.wait_event(cupy.cuda.get_current_stream().record())
        is_rounded = array.dtype == UINT64 and rounding.accepts_rounding(wanted)
        own = FLOAT64 if is_rounded else held(array.dtype)
        if rounding.can_fail(array.dtype, final := own if wanted is None else wanted, asked=True):
            with self.current():
                rounding.check_fits(array, final, "the array")
        if array.dtype != own:
            with self.current():
                converted = array.astype(own)
            self.wait()  # the caller may free or change the original
            return converted
        return array

    def _check_ours(self, gpu: int) -> None:
        if gpu != self.card.id:
            raise DeviceError(
                f"the array is on GPU {gpu} and the context on GPU {self.card.id}; "
                "copy it to that GPU or to the host first"
            )

    def exported(self, block: Block) -> Block:
        # Our pool reuses memory in our stream's order, and knows nothing of a reader's stream.
        order: Order = "C" if is_contiguous(block, "C") else "F"
        return exports.joined(self.card.id, [(whole(block.shape), block)], block.shape, order)

    @cached_property
    def _seen(self) -> driver.Seen:
        return driver.survey().gpus[int(self.card.id)]

    def info(self) -> WorkerInfo:
        pinned = sum(lease.nbytes for lease in self.host.in_use())
        seen = self._seen
        return WorkerInfo(seen.name, self.capacity, self.in_use, seen.uuid, in_host=pinned)

    def room(self, needed: int) -> int:
        free = self.capacity - self.in_use
        if free >= needed or self.is_bounded:
            return free
        with self.current():  # others may have freed memory since we started
            return max(free, int(cupy.cuda.runtime.memGetInfo()[0]))

    def close(self) -> None:
        with self.current():
            self.wait()
            self.host.trim()
            self.readers.shutdown()
            if (cublas := self.__dict__.pop("cublas", None)) is not None:
                cublas.close()
