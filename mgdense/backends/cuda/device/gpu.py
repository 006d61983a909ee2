"""One GPU's stream, allocator, cuBLAS handle and loaded kernels. Every handler is given it."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import cupy
import numpy as np
import rmm
from cuda.bindings import driver
from rmm.pylibrmm.stream import Stream

from mgdense.backends.base import Allowance, Block
from mgdense.backends.cuda.device import pools, recording
from mgdense.backends.cuda.device.cublas import WORKSPACE_BYTES, Cublas
from mgdense.backends.cuda.device.pinned import PinnedPool
from mgdense.backends.cuda.jit.codegen import Kernel
from mgdense.backends.cuda.jit.compiler import cached_kernel
from mgdense.backends.cuda.jit.parameters import Pointer, packed
from mgdense.backends.loading import readers
from mgdense.expr.dtypes import DType, HostArray
from mgdense.layout import Order, Shape
from mgdense.tuning import DEFAULT

MAPPED_BYTES = 4096
"""Of the host memory that kernels write small results to."""
_LEAST_PINNED = 1 << 20
_SCRATCH_SHARE = 1 / 16
_MOST_SHARED = int(driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)

# Loaded kernels stay for the life of the process: unloading one waits for the whole device.
_functions: dict[tuple[int, Kernel, str], Any] = {}
_loading = threading.Lock()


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
    queue: list[Callable[[], None]] | None = None
    """If there is one, `launch` compiles each kernel and leaves its launch here."""

    def __init__(self, stream: Any, on_worker: bool, allowance: Allowance) -> None:
        self.card = cupy.cuda.Device(None if stream is None else _gpu_of(stream))
        self.tuning = DEFAULT
        with self.selected():
            self._acquire(stream, on_worker, allowance)

    def _acquire(self, stream: Any, on_worker: bool, allowance: Allowance) -> None:
        attributes = self.card.attributes
        self.multiprocessors: int = attributes["MultiProcessorCount"]
        self.shared_bytes: int = attributes["MaxSharedMemoryPerBlockOptin"]
        self.architecture = int(self.card.compute_capability)
        self._stream = (
            cupy.cuda.Stream(non_blocking=True)
            if stream is None
            else cupy.cuda.Stream.from_external(stream)
        )
        self._rmm_stream = Stream(self._stream)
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
        self.mapped, self.mapped_lock = (
            cupy.cuda.alloc_pinned_memory(MAPPED_BYTES),
            threading.Lock(),
        )
        other = cupy.cuda.Stream(non_blocking=True)
        self.host = PinnedPool(self.card.id, (self.stream, other), allowance.host)
        background = copy.copy(self)
        background._stream, background._rmm_stream = other, Stream(other)
        self.background: Gpu = background
        """The same resources with a second stream, for transfers that overlap the work."""
        streams = self.stream, self._rmm_stream, other, background._rmm_stream
        pools.keep_for_buffers(self, self.pool, *streams)

    @property
    def stream(self) -> Any:
        """A step that takes it is never replayed, since it may wait or make unrecorded calls."""
        recording.forbid_replay()
        return self._stream

    @property
    def in_use(self) -> int:
        recording.forbid_replay()  # what a step decides from it may not hold the next time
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
        with self.selected(), self.stream, cupy.cuda.using_allocator(self._for_cupy):
            yield

    def _for_cupy(self, nbytes: int) -> Any:
        return self.pointer_to(self.allocate(nbytes), nbytes)

    def allocate(self, nbytes: int) -> Any:
        """The owner of new memory at its `ptr`: on the GPU, or on the host if the GPU is full."""
        try:
            return self._device_buffer(nbytes)
        except MemoryError:
            self.overflows += 1
        return self.host.allocate(nbytes)

    def pointer_to(self, owner: Any, nbytes: int) -> Any:
        memory = cupy.cuda.UnownedMemory(owner.ptr, nbytes, owner, self.card.id)
        return cupy.cuda.MemoryPointer(memory, 0)

    def if_room(self, nbytes: int, spare: int) -> Any:
        """Optional device memory: None unless `spare` bytes and room for scratch stay free."""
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
        return self.pointer_to(self._device_buffer(nbytes), nbytes)

    def _device_buffer(self, nbytes: int) -> Any:
        resource = self.pool
        if self._found_resource is not None:
            # A layer that was put on the worker's resource since, such as a counter, sees ours too.
            current = rmm.mr.get_current_device_resource()
            resource = self.pool if current is self._found_resource else current
        try:
            return rmm.DeviceBuffer(size=nbytes, stream=self._rmm_stream, mr=resource)
        except MemoryError:
            raise MemoryError(f"one array needs {nbytes:,} bytes") from None

    @cached_property
    def cublas(self) -> Cublas:
        return Cublas(self.stream.ptr, self.on_card(WORKSPACE_BYTES))

    def empty(self, shape: Shape, dtype: DType, order: Order = "C") -> Block:
        owner = self.allocate(nbytes := math.prod(shape) * dtype.itemsize)
        if recorder := recording.active.get():
            owner = recorder.allocated(owner, nbytes)
        return cupy.ndarray(shape, dtype, self.pointer_to(owner, nbytes), order=order)

    def zero(self, block: Block) -> Block:
        """Fills a contiguous block with zeros, and returns it."""
        memset = cupy.cuda.runtime.memsetAsync
        recording.call(memset, Pointer(block), 0, block.nbytes, self._stream.ptr)
        return block

    def staging(self, shape: Shape, dtype: DType, order: Order) -> HostArray:
        """A host array to fill and send. It is pinned if it is worth a buffer and fits in one."""
        most = self.tuning.piece_bytes
        if not _LEAST_PINNED <= math.prod(shape) * dtype.itemsize <= most:
            return np.empty(shape, dtype, order)
        # All of one size, so that CuPy's pool of them holds one for each reading thread.
        return np.ndarray(shape, dtype, cupy.cuda.alloc_pinned_memory(most), order=order)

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

    def copy_block(self, destination: Pointer, block: Block) -> None:
        """Copies a contiguous block. Unlike `copy`, this can be replayed."""
        if block.size:
            runtime = cupy.cuda.runtime
            how = block.nbytes, runtime.memcpyDefault, self._stream.ptr
            recording.call(runtime.memcpyAsync, destination, Pointer(block), *how)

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

    def on_host(self, result: Any) -> Any:
        """A step's result, or tuple of them, in NumPy."""
        if type(result) is tuple:
            return tuple(map(self.on_host, result))
        if type(result) is not cupy.ndarray:
            return result
        return self.download(result, "C" if result.flags.c_contiguous else "F")

    def wait(self) -> None:
        recording.forbid_replay()
        self._stream.synchronize()

    def launch(self, kernel: Kernel, blocks: int | tuple[int, int], /, **fields: Any) -> None:
        """Starts a kernel on a grid of thread blocks, with the fields of its `Params`."""
        layout, data, variables = packed(fields)
        key = (self.card.id, kernel, layout.assertions)
        if (function := _functions.get(key)) is None:
            with _loading:
                if key not in _functions:
                    _functions[key] = self._load(kernel, layout.assertions)
                function = _functions[key]
        argument = np.frombuffer(memory := bytearray(data), f"V{len(data)}")
        arguments = blocks if type(blocks) is tuple else (blocks,), (kernel.threads,), (argument,)
        start = partial(function, shared_mem=kernel.shared_bytes, stream=self._stream)
        if recorder := recording.active.get():
            by_word = [(layout.offsets[number] // 8, x) for number, x in variables.items()]
            recorder.called(start, arguments, memoryview(memory).cast("Q"), by_word)
        if self.queue is None:
            start(*arguments)
        else:
            self.queue.append(partial(start, *arguments))

    def _load(self, kernel: Kernel, assertions: str) -> Any:
        module = cupy.cuda.Module()
        module.load(cached_kernel(kernel, self.card.compute_capability, assertions))
        function = module.get_function(kernel.template)
        if kernel.shared_bytes:
            cupy.cuda.driver.funcSetAttribute(function.ptr, _MOST_SHARED, kernel.shared_bytes)
        return function
