"""Teaches dask-cuda's store about blocks in pinned host memory.

By itself it evicts a block to pageable memory and brings it back when it is read, so a scan of more
than fits evicts each block just before its turn. Here an evicted block of ours is pinned and is
read where it lies. It counts in the store's host tier, from which Dask may spill it to disk.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from mgdense.backends.base import HELD_SHARE, Block
from mgdense.backends.factory import spill_when_full
from mgdense.expr.dtypes import HostArray
from mgdense.expr.work import Upload
from mgdense.runtime.protocol.keys import Key, slot_of

if TYPE_CHECKING:
    from mgdense.backends.cuda.backend import CudaBackend


class _InHost:
    """A bare CuPy array would count as device memory. It comes back from disk as NumPy's."""

    def __init__(self, block: Block, values: HostArray) -> None:
        self.block, self._values = block, values

    def __sizeof__(self) -> int:
        return self._values.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self._values,)


class Tiers:
    def __init__(self, worker: Any, gpu: CudaBackend) -> None:
        from dask_cuda.is_spillable_object import is_spillable_object

        self._data, self._gpu, self._loop = worker.data, gpu, worker.loop.asyncio_loop
        self._buffer = buffer = worker.data.device_buffer
        self._thread = threading.local()
        worker.extensions["mgdense-tiers"] = self
        self._weight, self._dump, self._load = buffer.weight, buffer.slow.dump, buffer.slow.load
        buffer.weight = buffer.fast.weight = self._weighed
        buffer.slow.dump, buffer.slow.load = self._dumped, self._loaded
        buffer.fast.on_evict = [self._evict]
        self._admit, self._restore = buffer.fast.set_noevict, buffer.slow_to_fast
        buffer.fast.set_noevict, buffer.slow_to_fast = self._admitted, self._restored
        with gpu.library() as cupy:  # the store never evicts what says that it spills by itself
            is_spillable_object.register(cupy.ndarray, gpu.is_anchored)
        spill_when_full(self._spill)

    @staticmethod
    def suit(data: Any) -> bool:
        """Whether a worker's store is dask-cuda's, and has a limit."""
        return hasattr(getattr(data, "device_buffer", None), "fast")

    def is_at_hand(self, key: Key) -> bool:
        """Whether reading a block moves nothing."""
        data = self._data
        return key in data.device or key in data.others or type(data.host.get(key)) is _InHost

    def protect(self, keys: Collection[Key]) -> None:
        """Says which blocks this thread holds. To evict those would free nothing."""
        self._thread.keys = keys

    def recalled(self, blocks: Mapping[Key, Block], needed: int, whole: bool) -> dict[Key, Block]:
        """Brings back to the GPU what there is room for again, beside `needed` bytes."""
        fast, keys = self._buffer.fast, [*blocks]
        held = fast.total_weight + self._gpu.anchored_bytes() + needed
        found = self._gpu.recalled([*blocks.values()], fast.n, held, whole)
        copies = {keys[number]: block for number, block in found.items()}
        if copies:
            self._loop.call_soon_threadsafe(self._replace, copies)
        return copies

    def _replace(self, copies: Mapping[Key, Block]) -> None:
        """On the event loop, which must never find a key missing."""
        for key, block in copies.items():
            if type(self._data.host.get(key)) is _InHost:
                self._data[key] = block

    def _admitted(self, key: Any, value: Any) -> None:
        """Even a moment in the device tier would have another thread evict blocks for it."""
        if self._gpu.in_host(value):
            self._buffer.slow[key] = value
        else:
            self._admit(key, value)

    def _restored(self, key: Any) -> Any:
        """The store's own way fails if two threads read one key at once."""
        stored = self._data.host.get(key)
        return stored.block if type(stored) is _InHost else self._restore(key)

    def _weighed(self, key: Any, value: Any) -> float:
        """What outweighs the limit stays in the host tier when it is read."""
        self._buffer.offset = self._gpu.anchored_bytes()
        return float(self._buffer.n + 1 if self._gpu.in_host(value) else self._weight(key, value))

    def _evict(self, key: Any, value: Any) -> None:
        if slot_of(key) is not None and self._gpu.can_leave(value):
            with suppress(MemoryError):  # it then goes Dask's own way, towards the disk
                value = self._gpu.to_host(value)
        self._buffer.fast_to_slow(key, value)

    def _dumped(self, value: Any) -> Any:
        if self._gpu.in_host(value):
            return _InHost(value, self._gpu.as_host_array(value))
        return self._dump(value)

    def _loaded(self, stored: Any) -> Any:
        if type(stored) is _InHost:
            return stored.block
        if type(stored) is not np.ndarray:
            return self._load(stored)
        with self._gpu.active():
            return self._gpu.run(Upload("C" if stored.flags.c_contiguous else "F"), [stored])

    def _spill(self, nbytes: int) -> bool:
        fast, limit = self._buffer.fast, self._gpu.limit
        with fast.lock:
            oldest = next(iter(fast.order), None)
        if nbytes > limit:
            return False
        # dask-cuda's own limit is a share of the whole device, which a smaller pool never reaches.
        fast.n = min(fast.n, HELD_SHARE * limit)
        if oldest is None or oldest in getattr(self._thread, "keys", ()):
            return False
        with suppress(KeyError):  # another thread was quicker
            fast.evict(oldest)
        return True
