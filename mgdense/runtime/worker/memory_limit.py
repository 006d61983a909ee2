"""Keeps a CPU worker below its memory limit, where its nanny or the kernel would kill it.

Dask counts stored results only, and looks at the process ten times a second. A step can allocate
much more than the rest of the limit in that time, so room is made before it starts.
"""

from __future__ import annotations

import asyncio
import ctypes
import gc
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import dask
import numpy as np
from dask.sizeof import sizeof

from mgdense.backends.base import Block
from mgdense.backends.machine import host
from mgdense.plan.costs import Footprint
from mgdense.runtime.dask_internals import servers, workers
from mgdense.runtime.execution.host_memory import resident_bytes, step_refusal

NAME = "mgdense-memory-limiter"
_SPILL_SHARE = 0.7
"""The share of the limit at which to spill. It is Dask's default; transfers need the rest."""
_NEGLIGIBLE_BYTES = 1 << 20
_WAIT_SECONDS, _POLL_SECONDS = 2.0, 0.25
"""How long transfers and other threads' steps get to free their memory."""
_THROTTLE_SECONDS = 5.0
"""This long after the last step that had to spill, all of a worker's threads run tasks again."""
# glibc keeps the memory of freed pieces, which after an exchange can be a third of the limit.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


class MemoryLimiter:
    def __init__(self, worker: Any) -> None:
        self._worker, self._lock = worker, threading.Lock()
        self._reserved = 0
        """The bytes that running steps may allocate."""
        self._disk = disk = workers.DiskSpilling(worker)
        self._fatal_share = dask.config.get("distributed.worker.memory.terminate") or 1
        self._dasks_target, self._threads = disk.target, workers.task_threads(worker)
        self._unthrottling: asyncio.TimerHandle | None = None
        workers.extensions(worker)[NAME] = self
        if disk.target:
            # Dask's target leaves out the interpreter's own memory, and knows of no ulimit.
            disk.target = max(0, min(disk.target, disk.stored_bytes() + self._free(_SPILL_SHARE)))
        disk.before_reading_back(self._make_room)

    def room(self) -> int:
        """What one step could hold, with all else on disk and no other step running."""
        idle = min([resident := resident_bytes(), *workers.recent_resident_bytes(self._worker)])
        return resident - idle + self._free(self._fatal_share)

    def fits(self, needed: int) -> bool:
        """Whether this much could be allocated with no spilling."""
        if needed < _NEGLIGIBLE_BYTES or not self._is_short(needed):
            return True
        return needed <= self._free(self._fatal_share)

    @contextmanager
    def reserved(self, footprint: Footprint, inputs: Sequence[Block]) -> Iterator[None]:
        """Spills until a program fits beside its inputs, or raises if it cannot."""
        # What comes from disk or from a peer may start at any byte, and a step then copies it.
        inputs = [*{id(x): x for x in inputs}.values()]  # a block is given for each of its crops
        copied = sum(x.nbytes for x in inputs if isinstance(x, np.ndarray) and not x.flags.aligned)
        least, most = (copied + nbytes for nbytes in footprint)
        if most < _NEGLIGIBLE_BYTES:
            yield
            return
        held = sum(map(sizeof, inputs))
        with self._lock:
            self._reserved += most
        try:
            if self._is_short(self._reserved):
                loop = servers.event_loop(self._worker)
                asyncio.run_coroutine_threadsafe(self._spill(held + most), loop).result()
            deadline = time.monotonic() + _WAIT_SECONDS
            while least > (free := self._free(self._fatal_share)):
                if time.monotonic() > deadline:
                    raise step_refusal(held + least, held + max(free, 0))
                gc.collect()  # the traceback of a task that failed holds its inputs in a cycle
                time.sleep(_POLL_SECONDS)
                _malloc_trim(0)
            yield
        finally:
            with self._lock:
                self._reserved -= most

    async def _spill(self, step_bytes: int) -> None:
        """Runs on the event loop, like Dask's own spilling."""
        self._throttle(step_bytes)
        while self._is_short(self._reserved) and self._disk.spill_one():
            await asyncio.sleep(0)

    def _throttle(self, step_bytes: int) -> None:
        """Running tasks' inputs cannot spill, so only as many run as fit above the spill share."""
        worker, spare = self._worker, self._free(1) - self._free(_SPILL_SHARE)
        fitting = max(1, min(workers.task_threads(worker), spare // step_bytes))
        workers.set_task_threads(worker, fitting)
        if self._unthrottling:
            self._unthrottling.cancel()
        self._unthrottling = asyncio.get_running_loop().call_later(
            _THROTTLE_SECONDS, workers.set_task_threads, worker, self._threads
        )

    def _make_room(self, nbytes: int) -> None:
        """Dask would spill only after it has read a block back from disk."""
        while self._is_short(nbytes) and self._disk.spill_one():
            pass

    def _is_short(self, needed: int) -> bool:
        """Whether `needed` more bytes would pass the spill share, even after a malloc_trim."""
        if needed > (free := self._free(_SPILL_SHARE)):
            _malloc_trim(0)
            free = self._free(_SPILL_SHARE)
        if self._dasks_target:  # what other work held when the target was lowered may be free again
            self._disk.target = max(self._disk.target, min(self._dasks_target, free))
        return needed > free

    def _free(self, share: float) -> int:
        """The bytes until the process has this share of what it may have."""
        resident = resident_bytes()
        # Only a nanny enforces the limit, and a worker with none may share the client's process.
        limit = workers.has_nanny(self._worker) and workers.memory_limit(self._worker)
        return int(share * min(limit or sys.maxsize, resident + host.allowed_bytes())) - resident
