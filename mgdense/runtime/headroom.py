"""Keeps a CPU worker below its memory limit, where its nanny or the kernel would kill it.

Dask counts stored results only, and looks at the process ten times a second. A step can allocate
much more than the rest of the limit in that time, so room is made before it starts.
"""

from __future__ import annotations

import asyncio
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask

from mgdense.backends import host
from mgdense.plan.costs import Footprint
from mgdense.runtime.host_memory import resident_bytes, step_refusal

NAME = "mgdense-headroom"
_SPILL_SHARE = 0.7
"""Of the limit. It is Dask's default, and leaves the rest to transfers."""
_NEGLIGIBLE_BYTES = 1 << 20
_PATIENCE_SECONDS, _POLL_SECONDS = 2.0, 0.05
"""For transfers and other threads' steps to give their memory back."""


class Headroom:
    def __init__(self, worker: Any) -> None:
        self._worker, self._lock = worker, threading.Lock()
        self._reserved = 0
        """For the steps that other threads are running."""
        self._store: Any = getattr(worker.data, "fast", None)
        self._fatal_share = dask.config.get("distributed.worker.memory.terminate") or 1
        worker.extensions[NAME] = self
        if hasattr(self._store, "n"):
            # Dask's target leaves out the interpreter's own memory, and knows of no ulimit.
            most = self._weight() + self._free(_SPILL_SHARE)
            self._store.n = max(0, min(self._store.n, most))

    def room(self) -> int:
        """What one step could hold, with all else on disk."""
        return self._weight() + self._free(self._fatal_share)

    @contextmanager
    def made_for(self, footprint: Footprint, inputs: int) -> Iterator[None]:
        """Spills until a job fits beside its `inputs` bytes, or raises if it cannot."""
        if footprint.most < _NEGLIGIBLE_BYTES:
            yield
            return
        with self._lock:
            self._reserved += footprint.most
        try:
            if self._store is not None and self._reserved > self._free(_SPILL_SHARE):
                loop = self._worker.loop.asyncio_loop
                asyncio.run_coroutine_threadsafe(self._spill(inputs), loop).result()
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while footprint.least > (free := self._free(self._fatal_share)):
                if time.monotonic() > deadline:
                    raise step_refusal(inputs + footprint.least, inputs + max(free, 0))
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            with self._lock:
                self._reserved -= footprint.most

    async def _spill(self, inputs: int) -> None:
        """On the event loop, as Dask does it. The inputs were used last, and so stay."""
        while self._weight() > inputs and self._reserved > self._free(_SPILL_SHARE):
            if self._worker.data.evict() < 0:  # the disk is full
                return
            await asyncio.sleep(0)

    def _weight(self) -> int:
        return int(getattr(self._store, "total_weight", 0))

    def _free(self, share: float) -> int:
        """The bytes until the process has this share of what it may have."""
        resident = resident_bytes()
        # Only a nanny enforces the limit, and a worker with none may share the client's process.
        limit = self._worker.nanny and self._worker.memory_manager.memory_limit
        return int(share * min(limit or sys.maxsize, resident + host.allowed_bytes())) - resident
