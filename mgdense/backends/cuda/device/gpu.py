"""One GPU's stream, allocator, cuBLAS handle and kernels, which every block function is handed."""

from __future__ import annotations

import copy
import math
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import cupy
import numpy as np
import rmm
from cuda.bindings import driver
from rmm.pylibrmm.stream import Stream

from mgdense.backends.base import Allowance, Block
from mgdense.backends.cuda.device import pools
from mgdense.backends.cuda.device.cublas import WORKSPACE_BYTES, Cublas
from mgdense.backends.cuda.device.pinned import PinnedPool
from mgdense.backends.cuda.jit.codegen import Kernel
from mgdense.backends.cuda.jit.compiler import cached_kernel
from mgdense.backends.loading import PIECE_BYTES, readers
from mgdense.expr.dtypes import DType, HostArray
from mgdense.layout import Order, Shape

_LEAST_PINNED = 1 << 20
_SCRATCH_SHARE = 1 / 16
_MOST_SHARED = int(driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)

# Loaded kernels stay for the life of the process: unloading one waits for the whole device.
_functions: dict[tuple[int, Kernel], Any] = {}
_loading = threading.Lock()


def words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def _gpu_of(stream: Any) -> int:
    """The GPU that a stream of any library runs on."""
    # The default stream belongs to the current context, and a new thread has none yet.
    cupy.cuda.runtime.setDevice(cupy.cuda.runtime.getDevice())
    status, context = driver.cuStreamGetCtx(cupy.cuda.Stream.from_external(stream).ptr)
    if status or (status := driver.cuCtxPushCurrent(context)[0]):
        raise RuntimeError(f"stream= is not a live CUDA stream ({status.name})")
    try:
        return int(driver.cuCtxGetDevice()[1])
    finally:
        driver.cuCtxPopCurrent()


class Gpu:
    def __init__(self, stream: Any, on_worker: bool, allowance: Allowance) -> None:
        self.card = cupy.cuda.Device(None if stream is None else _gpu_of(stream))
        with self.selected():
            self._acquire(stream, on_worker, allowance)

    def _acquire(self, stream: Any, on_worker: bool, allowance: Allowance) -> None:
        attributes = self.card.attributes
        self.multiprocessors: int = attributes["MultiProcessorCount"]
        self.shared_bytes: int = attributes["MaxSharedMemoryPerBlockOptin"]
        self.architecture = int(self.card.compute_capability)
        self.stream = (
            cupy.cuda.Stream(non_blocking=True)
            if stream is None
            else cupy.cuda.Stream.from_external(stream)
        )
        self._rmm_stream = Stream(self.stream)
        free, self.total = cupy.cuda.runtime.memGetInfo()
        most = allowance.device(self.total)
        self.pool = rmm.mr.StatisticsResourceAdaptor(
            pools.worker_pool() if on_worker else pools.private_pool(most)
        )
        self._found_resource = rmm.mr.get_current_device_resource() if on_worker else None
        reserved = pools.pool_bytes(self.pool)
        self.is_bounded = bool(reserved or most)
        # Read once, so that default parts and panels do not depend on what has run since.
        self.capacity: int = reserved or min(free, most or free)
        self.overflows = 0
        """How many allocations have gone to host memory."""
        self.readers = readers(None)
        """One queue for all loads, so that a block's last pieces overlap the next one's first."""
        other = cupy.cuda.Stream(non_blocking=True)
        self.host = PinnedPool(self.card.id, (self.stream, other), allowance.host)
        aside = copy.copy(self)
        aside.stream, aside._rmm_stream = other, Stream(other)
        self.aside: Gpu = aside
        """The same resources with a second stream, for transfers that overlap the work."""
        streams = self.stream, self._rmm_stream, other, aside._rmm_stream
        pools.keep_for_buffers(self, self.pool, *streams)

    @property
    def in_use(self) -> int:
        return int(self.pool.allocation_counts.current_bytes)

    @property
    def limit(self) -> int:
        """The capacity, or more if a worker's pool has grown."""
        return max(self.capacity, pools.pool_bytes(self.pool))

    def selected(self) -> Any:
        """Makes the device current in this thread, and leaves the caller's stream and allocator."""
        return cupy.cuda.Device(self.card.id)  # one object cannot be entered by two threads

    @contextmanager
    def current(self) -> Iterator[None]:
        """For calls into CuPy: makes the device, stream and allocator current in this thread."""
        with self.selected(), self.stream, cupy.cuda.using_allocator(self._allocate):
            yield

    def _allocate(self, nbytes: int) -> Any:
        try:
            return self.on_card(nbytes)
        except MemoryError:
            self.overflows += 1
        return self.host.allocate(nbytes)

    def if_room(self, nbytes: int, spare: int) -> Any:
        """Device memory that is merely useful: None if less than `spare` and scratch would stay."""
        if self.in_use + nbytes + spare > (1 - _SCRATCH_SHARE) * self.limit:
            return None
        before = pools.may_spill.set(False)
        try:
            return self.on_card(nbytes)
        except MemoryError:
            return None
        finally:
            pools.may_spill.reset(before)

    def on_card(self, nbytes: int) -> Any:
        resource = self.pool
        if self._found_resource is not None:
            # A layer that was put on the worker's resource since, such as a counter, sees ours too.
            current = rmm.mr.get_current_device_resource()
            resource = self.pool if current is self._found_resource else current
        try:
            buffer = rmm.DeviceBuffer(size=nbytes, stream=self._rmm_stream, mr=resource)
        except MemoryError:
            raise MemoryError(f"one array needs {nbytes:,} bytes") from None
        owned = cupy.cuda.UnownedMemory(buffer.ptr, nbytes, buffer, self.card.id)
        return cupy.cuda.MemoryPointer(owned, 0)

    @cached_property
    def cublas(self) -> Cublas:
        return Cublas(self.stream.ptr, self.on_card(WORKSPACE_BYTES))

    def empty(self, shape: Shape, dtype: DType, order: Order = "C") -> Block:
        pointer = self._allocate(math.prod(shape) * dtype.itemsize)
        return cupy.ndarray(shape, dtype, pointer, order=order)

    def staging(self, shape: Shape, dtype: DType, order: Order) -> HostArray:
        """A host array to fill and send. It is pinned if it is worth a buffer and fits in one."""
        if not _LEAST_PINNED <= math.prod(shape) * dtype.itemsize <= PIECE_BYTES:
            return np.empty(shape, dtype, order)
        # All of one size, so that CuPy's pool of them holds one for each reading thread.
        return np.ndarray(shape, dtype, cupy.cuda.alloc_pinned_memory(PIECE_BYTES), order=order)

    def view(self, block: Block, offset: int, shape: Shape, order: Order) -> Block:
        """Contiguous elements of a block, from element `offset` on."""
        return cupy.ndarray(
            shape, block.dtype, block.data + offset * block.dtype.itemsize, order=order
        )

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        """Copies between any two addresses, in stream order."""
        if nbytes:
            runtime = cupy.cuda.runtime
            runtime.memcpyAsync(destination, source, nbytes, runtime.memcpyDefault, self.stream.ptr)

    def upload(self, array: HostArray, order: Order) -> Block:
        host = np.asarray(array, order=order)
        block = self.empty(host.shape, host.dtype, order)
        # The driver stages pageable memory before it returns. Callers hold any other kind.
        self.copy(block.data.ptr, host.ctypes.data, host.nbytes)
        return block

    def download(self, block: Block, order: Order = "C") -> HostArray:
        """A contiguous block as a NumPy array. Waits for the stream."""
        host = np.empty(block.shape, block.dtype, order)
        self.copy(host.ctypes.data, block.data.ptr, host.nbytes)
        self.wait()
        return host

    def wait(self) -> None:
        self.stream.synchronize()

    def launch(self, kernel: Kernel, grid: tuple[int, ...], parameters: bytes) -> None:
        """Starts a kernel, whose one argument is a struct of these bytes."""
        key = (self.card.id, kernel)
        if (function := _functions.get(key)) is None:
            with _loading:
                if key not in _functions:
                    _functions[key] = self._loaded(kernel)
                function = _functions[key]
        argument = np.frombuffer(parameters, f"V{len(parameters)}")
        function(
            grid, (kernel.threads,), (argument,), shared_mem=kernel.shared_bytes, stream=self.stream
        )

    def _loaded(self, kernel: Kernel) -> Any:
        module = cupy.cuda.Module()
        module.load(cached_kernel(kernel, self.card.compute_capability))
        function = module.get_function(kernel.template)
        if kernel.shared_bytes:
            cupy.cuda.driver.funcSetAttribute(function.ptr, _MOST_SHARED, kernel.shared_bytes)
        return function
