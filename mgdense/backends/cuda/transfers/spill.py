"""Moves blocks between the GPU and pinned host memory. Work goes on in one stream meanwhile."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import cupy

from mgdense.backends.base import Block, is_contiguous
from mgdense.backends.cuda.device import pinned
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.transfers import copies as transfer
from mgdense.expr.dtypes import HostArray
from mgdense.expr.work import Load, SetMemorySpace
from mgdense.layout import region_shape

Transfer = Callable[[], Block]
"""Returns a block that is on its way, for work that is started afterwards. It must be called."""


class _Anchor:
    def __init__(self, block: Block) -> None:
        self.block = block


_anchors: weakref.WeakValueDictionary[int, _Anchor] = weakref.WeakValueDictionary()
"""The memory of the blocks that the user wants on the GPU."""


def set_memory_space(gpu: SpillingGpu, work: SetMemorySpace, inputs: Sequence[Block]) -> Block:
    (block,) = inputs
    if not block.size:
        return block
    if work.where == "host":
        if (lease := pinned.lease_of(block)) is None:
            with gpu.current():
                block = block if _is_dense(block) else block.copy("K")  # a borrowed one may not be
            gpu.wait()
            lease = pinned.lease_of(block := gpu.to_host(block))
        assert lease is not None
        lease.is_requested = True
        return block
    if gpu.in_host(block):
        block, source = _like(block, gpu.on_card(block.nbytes)), block
        gpu.copy(block.data.ptr, source.data.ptr, block.nbytes)
    memory = block.data.mem
    anchor = _anchors.setdefault(memory.ptr, _Anchor(block))
    anchored = cupy.cuda.UnownedMemory(memory.ptr, memory.size, anchor, gpu.card.id)
    pointer = cupy.cuda.MemoryPointer(anchored, block.data.ptr - memory.ptr)
    return cupy.ndarray(block.shape, block.dtype, pointer, block.strides)


def _like(block: Block, pointer: Block) -> Block:
    order = "C" if is_contiguous(block, "C") else "F"
    return cupy.ndarray(block.shape, block.dtype, pointer, order=order)


def _is_dense(block: Block) -> bool:
    return type(block) is cupy.ndarray and (is_contiguous(block, "C") or is_contiguous(block, "F"))


class SpillingGpu(Gpu):
    @property
    def uses_host(self) -> bool:
        return bool(self.host.leases)

    @property
    def is_crowded(self) -> bool:
        """Whether any block is in host memory for lack of room."""
        return any(not lease.is_requested for lease in self.host.in_use())

    def in_host(self, block: Block) -> bool:
        return pinned.lease_of(block) is not None

    def was_spilled(self, block: Block) -> bool:
        """Whether a block is in host memory for lack of room, and not by the user's choice."""
        return (lease := pinned.lease_of(block)) is not None and not lease.is_requested

    def as_host_array(self, block: Block) -> HostArray:
        return pinned.as_host_array(block)

    def is_anchored(self, block: Block) -> bool:
        """Whether the user wants a block's memory on the GPU."""
        return block.data.mem.ptr in _anchors

    def anchored_bytes(self) -> int:
        return sum(anchor.block.nbytes for held in _anchors.valuerefs() if (anchor := held()))

    def can_leave(self, block: Block) -> bool:
        return _is_dense(block) and not (self.in_host(block) or self.is_anchored(block))

    def to_host(self, block: Block) -> Block:
        """A copy of a finished block. Waits for that, but not for the main stream."""
        with self.selected():
            copy = _like(block, self.host.allocate(block.nbytes))
            self.background.copy(copy.data.ptr, block.data.ptr, block.nbytes)
            self.background.wait()
        return copy

    def start_copy(self, block: Block, spare: int) -> Transfer | None:
        """Starts a block on its way to the GPU, if that leaves `spare` bytes there."""
        if not _is_dense(block) or (pointer := self.if_room(block.nbytes, spare)) is None:
            return None
        copy = _like(block, pointer)
        self.background.stream.wait_event(self.stream.record())
        self.background.copy(copy.data.ptr, block.data.ptr, block.nbytes)
        copied = self.background.stream.record()

        def finish() -> Block:
            self.stream.wait_event(copied)
            return copy

        return finish

    def start_load(self, work: Load, spare: int) -> Transfer | None:
        """Starts to read a block from its file, if that leaves `spare` bytes on the GPU."""
        shape = region_shape(work.region)
        if (pointer := self.if_room(math.prod(shape) * work.dtype.itemsize, spare)) is None:
            return None
        block = cupy.ndarray(shape, work.dtype, pointer, order=work.order)
        self.background.stream.wait_event(self.stream.record())
        reader = ThreadPoolExecutor(1, "mgdense-ahead")
        loading = reader.submit(transfer.fill, self.background, work, block)
        reader.shutdown(wait=False)
        return loading.result
