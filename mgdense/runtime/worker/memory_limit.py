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
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import dask
import numpy as np
from dask.sizeof import sizeof

from mgdense.backends.base import Block
from mgdense.backends.machine import host
from mgdense.plan.costs import Footprint
from mgdense.runtime.execution.host_memory import resident_bytes, step_refusal
from mgdense.runtime.protocol.keys import Key

NAME = "mgdense-headroom"
_SPILL_SHARE = 0.7
"""Of the limit. It is Dask's default, and leaves the rest to transfers."""
_NEGLIGIBLE_BYTES = 1 << 20
_WAIT_SECONDS, _POLL_SECONDS = 2.0, 0.25
"""For transfers and other threads' steps to give their memory back."""
_THROTTLE_SECONDS = 5.0
"""After the last step that had to spill, all of a worker's threads run tasks again."""
# glibc keeps the memory of freed pieces, which after an exchange can be a third of the limit.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


class MemoryLimiter:
    def __init__(self, worker: Any) -> None:
        self._worker, self._lock = worker, threading.Lock()
        self._reserved = 0
        """For the steps that other threads are running."""
        self._store: Any = getattr(worker.data, "fast", None)
        self._fatal_share = dask.config.get("distributed.worker.memory.terminate") or 1
        self._dasks_target = getattr(self._store, "n", 0)
        self._threads = worker.state.nthreads
        self._unthrottling: asyncio.TimerHandle | None = None
        worker.extensions[NAME] = self
        if self._store is not None and self._dasks_target:
            # Dask's target leaves out the interpreter's own memory, and knows of no ulimit.
            most = self._store.total_weight + self._free(_SPILL_SHARE)
            self._store.n = max(0, min(self._store.n, most))
        if hasattr(worker.data, "slow_to_fast"):
            worker.data.slow_to_fast = partial(self._unspill, worker.data.slow_to_fast)

    def room(self) -> int:
        """What one step could hold, with all else on disk and no other step running."""
        idle = min([resident := resident_bytes(), *self._worker.monitor.quantities["memory"]])
        return resident - idle + self._free(self._fatal_share)

    def fits(self, needed: int) -> bool:
        """Whether this much could be allocated with no spilling."""
        if needed < _NEGLIGIBLE_BYTES or not self._is_short(needed):
            return True
        return needed <= self._free(self._fatal_share)

    @contextmanager
    def reserved(self, footprint: Footprint, inputs: Sequence[Block]) -> Iterator[None]:
        """Spills until a job fits beside its inputs, or raises if it cannot."""
        # What comes from disk or from a peer may start at any byte, and the job then copies it.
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
                loop = self._worker.loop.asyncio_loop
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
        """On the event loop, as Dask does it."""
        self._throttle(step_bytes)
        while self._spilled_one(self._reserved):
            await asyncio.sleep(0)

    def _throttle(self, step_bytes: int) -> None:
        """Running tasks' inputs cannot spill, so only as many run as fit above the spill share."""
        state, spare = self._worker.state, self._free(1) - self._free(_SPILL_SHARE)
        state.nthreads = max(1, min(state.nthreads, spare // step_bytes))
        if self._unthrottling:
            self._unthrottling.cancel()
        self._unthrottling = asyncio.get_running_loop().call_later(
            _THROTTLE_SECONDS, setattr, state, "nthreads", self._threads
        )

    def _unspill(self, read: Callable[[Key], Block], key: Key) -> Block:
        """Dask would spill only after it has read the block."""
        task = self._worker.state.tasks.get(key)
        while task and self._spilled_one(task.get_nbytes()):
            pass
        return read(key)

    def _spilled_one(self, needed: int) -> bool:
        """False if there is room already, nothing is left to spill, or the disk is full."""
        return self._is_short(needed) and bool(self._store) and self._worker.data.evict() >= 0

    def _is_short(self, needed: int) -> bool:
        """Of room below the share at which to spill, even with freed memory given back."""
        if needed > (free := self._free(_SPILL_SHARE)):
            _malloc_trim(0)
            free = self._free(_SPILL_SHARE)
        if self._dasks_target:  # what other work held when the target was lowered may be free again
            self._store.n = max(self._store.n, min(self._dasks_target, free))
        return needed > free

    def _free(self, share: float) -> int:
        """The bytes until the process has this share of what it may have."""
        resident = resident_bytes()
        # Only a nanny enforces the limit, and a worker with none may share the client's process.
        limit = self._worker.nanny and self._worker.memory_manager.memory_limit
        return int(share * min(limit or sys.maxsize, resident + host.allowed_bytes())) - resident
