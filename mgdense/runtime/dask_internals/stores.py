"""A worker's store: what it has spilled, and how dask-cuda's is taught about pinned host memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from mgdense.backends.base import Block, Device
from mgdense.expr.dtypes import HostArray
from mgdense.expr.work import Upload
from mgdense.runtime.dask_internals.servers import event_loop

if TYPE_CHECKING:
    from mgdense.backends.cuda.backend import CudaBackend


class _Pinned:
    """A bare CuPy array would count as device memory. It comes back from disk as NumPy's."""

    def __init__(self, block: Block, values: HostArray) -> None:
        self.block, self._values = block, values

    def __sizeof__(self) -> int:
        return self._values.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self._values,)


def is_readable_in_place(worker: Any, key: Any, device: Device) -> bool:
    """Whether the store has a key, and would move nothing to return its value."""
    data = worker.data
    if device == "cpu" or not hasattr(data, "device"):
        return key in getattr(data, "fast", data)
    return key in data.device or key in data.others or type(data.host.get(key)) is _Pinned


def room_before_spilling(worker: Any, device: Device) -> float:
    name = "device_buffer" if device == "cuda" else "host_buffer"
    if not hasattr(buffer := getattr(worker.data, name, worker.data), "n"):
        return math.inf
    return float(buffer.n - buffer.fast.total_weight - buffer.fast.offset)


def keys_in_host_memory(worker: Any) -> list[Any]:
    """Those of a GPU worker."""
    return [*getattr(worker.data, "host", ())]


def keys_on_disk(worker: Any) -> list[Any]:
    return [*(getattr(worker.data, "disk", None) or ())]


def bytes_on_disk(worker: Any) -> int:
    tasks = worker.state.tasks
    return sum(tasks[key].nbytes or 0 for key in keys_on_disk(worker) if key in tasks)


class CudaStore:
    """dask-cuda's store, as the memory manager's list of blocks.

    By itself it evicts a block to pageable memory and brings it back when it is read, so a scan of
    more than fits evicts each block just before its turn. Here an evicted block of ours is pinned,
    and stays so when it is read. It counts as host memory, from which Dask may spill it to disk.
    """

    def __init__(self, worker: Any, gpu: CudaBackend, is_ours: Callable[[Any], bool]) -> None:
        from dask_cuda.is_spillable_object import is_spillable_object

        self._data, self._gpu, self._is_ours = worker.data, gpu, is_ours
        self._loop = event_loop(worker)
        self._buffer = buffer = worker.data.device_buffer
        self._plain_weight, buffer.weight = buffer.weight, self._weight
        self._plain_dump, buffer.slow.dump = buffer.slow.dump, self._dump
        self._plain_load, buffer.slow.load = buffer.slow.load, self._load
        self._plain_add, buffer.fast.set_noevict = buffer.fast.set_noevict, self._add
        self._plain_read, buffer.slow_to_fast = buffer.slow_to_fast, self._read
        buffer.fast.weight, buffer.fast.on_evict = self._weight, [self._pin]
        with gpu.library() as cupy:  # the store never evicts what says that it spills by itself
            is_spillable_object.register(cupy.ndarray, gpu.is_anchored)

    @staticmethod
    def suits(worker: Any) -> bool:
        """Whether a worker's store is dask-cuda's, and has a limit."""
        return hasattr(getattr(worker.data, "device_buffer", None), "fast")

    def usage(self) -> tuple[float, float]:
        return self._buffer.fast.total_weight + self._gpu.anchored_bytes(), self._buffer.n

    def lower_limit(self, nbytes: float) -> None:
        self._buffer.n = min(self._buffer.n, nbytes)

    def oldest_first(self) -> list[tuple[Any, Block]]:
        with (fast := self._buffer.fast).lock:
            return [(key, fast.d[key]) for key in fast.order]

    def evict(self, key: Any, block: Block) -> Block:
        with suppress(KeyError):  # another thread was quicker
            self._buffer.fast.evict(key)
        return stored.block if type(stored := self._data.host.get(key)) is _Pinned else block

    def replace(self, copies: Sequence[tuple[Block, Block]]) -> None:
        def swap() -> None:
            by_id = {id(block): copy for block, copy in copies}
            for key, stored in self._data.host.copy().items():
                if type(stored) is _Pinned and id(stored.block) in by_id:
                    self._data[key] = by_id[id(stored.block)]

        self._loop.call_soon_threadsafe(swap)  # the event loop must never find a key missing

    def _add(self, key: Any, value: Any) -> None:
        """Even a moment among the GPU's blocks would have another thread evict others for it."""
        if self._gpu.in_host(value):
            self._buffer.slow[key] = value
        else:
            self._plain_add(key, value)

    def _read(self, key: Any) -> Any:
        """The store's own way fails if two threads read one key at once."""
        stored = self._data.host.get(key)
        return stored.block if type(stored) is _Pinned else self._plain_read(key)

    def _weight(self, key: Any, value: Any) -> float:
        """What outweighs the limit stays in host memory when it is read."""
        self._buffer.offset = self._gpu.anchored_bytes()
        if self._gpu.in_host(value):
            return float(self._buffer.n + 1)
        return float(self._plain_weight(key, value))

    def _pin(self, key: Any, value: Any) -> None:
        if self._is_ours(key) and self._gpu.can_leave(value):
            with suppress(MemoryError):  # it then goes Dask's own way, towards the disk
                value = self._gpu.to_host(value)
        self._buffer.fast_to_slow(key, value)

    def _dump(self, value: Any) -> Any:
        if self._gpu.in_host(value):
            return _Pinned(value, self._gpu.as_host_array(value))
        return self._plain_dump(value)

    def _load(self, stored: Any) -> Any:
        if type(stored) is _Pinned:
            return stored.block
        if type(stored) is not np.ndarray:
            return self._plain_load(stored)
        with self._gpu.active():
            return self._gpu.run(Upload("C" if stored.flags.c_contiguous else "F"), [stored])
