"""Pinned host memory that the GPU addresses, so that a block there is an ordinary CuPy array."""

from __future__ import annotations

import mmap
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import cupy
import numpy as np

from mgdense.backends.base import Block
from mgdense.backends.loading import reader_count
from mgdense.expr.dtypes import HostArray

_PORTABLE_AND_MAPPED = 3
_TOUCHED_BYTES = 32 << 20
_SPARE_SECONDS = 3.0
_MOST_SLACK = 1 / 8


class _Pages(NamedTuple):
    memory: HostArray
    address: int
    """As the GPU sees it."""


class Lease:
    """Owns pinned pages, which return to the pool when the last array that uses them is gone."""

    def __init__(self, pages: _Pages, nbytes: int) -> None:
        self.pages, self.nbytes = pages, nbytes
        self.__array_interface__ = pages.memory.__array_interface__  # a NumPy view keeps it alive
        self.is_requested = False
        """Whether the user asked for the host, so that the block never moves to the GPU."""


_leases: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()


def lease_of(block: Block) -> Lease | None:
    """The owner of the block's pages, or None if it is not in host memory."""
    return _leases.get(block.data.mem.ptr) if type(block) is cupy.ndarray else None


def as_host_array(block: Block) -> HostArray:
    """The NumPy view of a block in host memory."""
    lease = _leases[block.data.mem.ptr]
    offset = block.data.ptr - lease.pages.address
    return np.ndarray(block.shape, block.dtype, np.asarray(lease), offset, block.strides)


class PinnedPool:
    """Pinning is far slower than a copy, so freed pages are kept a few seconds for reuse."""

    def __init__(self, gpu: int, streams: Sequence[Any], room: Callable[[], int]) -> None:
        """`room` says how many more bytes the host can give."""
        self._gpu, self._streams, self._room = gpu, streams, room
        self.leases: dict[int, weakref.ref[Lease]] = {}
        self._spare: dict[int, tuple[float, _Pages]] = {}
        self._lock = threading.Lock()
        self._is_watched = False

    def in_use(self) -> list[Lease]:
        return [lease for held in self.leases.copy().values() if (lease := held())]

    def room(self) -> int:
        return max(0, self._room() + sum(x.memory.size for _, x in self._spare.copy().values()))

    def allocate(self, nbytes: int) -> Any:
        with self._lock:
            lease = Lease(pages := self._reused(nbytes) or self._pinned(nbytes), nbytes)
            _leases[pages.address] = lease
            self.leases[pages.address] = weakref.ref(lease)
            weakref.finalize(lease, self._release, pages).atexit = False
            if not self._is_watched:
                self._is_watched = True
                threading.Thread(target=self._watch, name="mgdense-pinned", daemon=True).start()
        memory = cupy.cuda.UnownedMemory(pages.address, nbytes, lease, self._gpu)
        return cupy.cuda.MemoryPointer(memory, 0)

    def trim(self, seconds: float = 0) -> None:
        """Gives back the pages that have been spare for this long."""
        for address, (since, _) in self._spare.copy().items():
            if time.monotonic() - since >= seconds and (spare := self._spare.pop(address, None)):
                self._unpin(spare[1])

    def _reused(self, nbytes: int) -> _Pages | None:
        for address, (_, pages) in self._spare.copy().items():
            suits = nbytes <= pages.memory.size <= nbytes * (1 + _MOST_SLACK) + mmap.PAGESIZE
            if suits and self._spare.pop(address, None) is not None:
                self._wait()
                return pages
        return None

    def _pinned(self, nbytes: int) -> _Pages:
        if nbytes > self._room():
            self.trim()
            if nbytes > (room := self._room()):
                raise MemoryError(
                    f"one array needs {nbytes:,} bytes, and the host can spare {max(room, 0):,}"
                )
        try:
            memory = _resident_pages(nbytes + nbytes // 1024 + 1)  # a longer block can reuse them
            with cupy.cuda.Device(self._gpu):
                runtime, address = cupy.cuda.runtime, memory.ctypes.data
                runtime.hostRegister(address, memory.size, _PORTABLE_AND_MAPPED)
                return _Pages(memory, runtime.pointerGetAttributes(address).devicePointer)
        except (OSError, cupy.cuda.runtime.CUDARuntimeError) as error:
            raise MemoryError(f"the host cannot pin {nbytes:,} bytes: {error}") from None

    def _release(self, pages: _Pages) -> None:
        """Takes no lock, since the garbage collector may call it anywhere."""
        del self.leases[pages.address]
        if self._room() > 0:
            self._spare[pages.address] = time.monotonic(), pages
        else:  # Dask spills to disk until it sees the process shrink
            self._unpin(pages)

    def _unpin(self, pages: _Pages) -> None:
        with cupy.cuda.Device(self._gpu), suppress(cupy.cuda.runtime.CUDARuntimeError):
            self._wait()
            cupy.cuda.runtime.hostUnregister(pages.memory.ctypes.data)

    def _wait(self) -> None:
        """An array may be dropped before the work that uses it has run."""
        for stream in self._streams:
            stream.synchronize()

    def _watch(self) -> None:
        idle = 0
        while True:
            time.sleep(_SPARE_SECONDS / 3)
            self.trim(_SPARE_SECONDS)
            with self._lock:
                # Twice in a row, since pages that are being released are in neither table.
                idle = 0 if self.leases or self._spare else idle + 1
                if idle > 1:
                    self._is_watched = False
                    return


def _resident_pages(nbytes: int) -> HostArray:
    """New pages, faulted in by several threads. The driver would do that one page at a time."""
    mapping = mmap.mmap(-1, -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # not every kernel has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)

    def touch(start: int) -> None:
        memory[start : start + _TOUCHED_BYTES : mmap.PAGESIZE] = 0

    with ThreadPoolExecutor(reader_count(None), "mgdense-pin") as pool:
        list(pool.map(touch, range(0, memory.size, _TOUCHED_BYTES)))
    return memory
