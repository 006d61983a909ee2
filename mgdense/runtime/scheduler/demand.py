"""Tells the scheduler that a context is busy, and how many workers it uses.

Dask judges by its tasks alone, and direct calls have none. An adaptive cluster would retire their
workers, and a scheduler with an idle timeout would close.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import Any

_RENEWAL_SECONDS, _LEASE_SECONDS = 0.5, 5.0
_BRIEF_SECONDS = 1.0
"""Work that ends sooner keeps the workers that are there, but would be over before others came."""


class Demand:
    """The client's end. It reports in the background, so a call pays for no round trip."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._workers, self._next_report = 1, 0.0

    def renew(self, workers: int = 1) -> None:
        """For each call, and each time that one polls. The most workers ever named are wanted."""
        self._workers = max(self._workers, workers)
        if (now := time.monotonic()) > self._next_report and self._client.status == "running":
            self._next_report, loop = now + _RENEWAL_SECONDS, self._client.loop
            loop.add_callback(loop.call_later, _RENEWAL_SECONDS, self._report)

    async def _report(self) -> None:
        if self._client.status == "running":
            with suppress(OSError, RuntimeError):  # the call itself reports a failed cluster
                async with asyncio.timeout(_LEASE_SECONDS):
                    await self._client.scheduler.mgdense_demand(workers=self._workers)


class Leases:
    """The scheduler's end. It raises the adaptive target, to which a cluster applies its limits."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._dasks_target = scheduler, scheduler.adaptive_target
        self._reports: dict[int, tuple[float, float]] = {}
        """For each number of workers, the first and last of a run of reports."""
        # Most clusters ask over the network, but Dask Gateway calls the method.
        scheduler.adaptive_target = self._target
        scheduler.handlers.update(adaptive_target=self._target, mgdense_demand=self._renew)

    def _renew(self, workers: int) -> None:
        now = time.monotonic()
        first, last = self._reports.get(workers, (now, now))
        self._reports[workers] = first if now - last < _LEASE_SECONDS else now, now
        self._scheduler.idle_since = None

    def _target(self, target_duration: Any = None) -> int:
        now, present = time.monotonic(), max(1, len(self._scheduler.workers))
        wanted = [
            workers if last - first > _BRIEF_SECONDS else min(workers, present)
            for workers, (first, last) in self._reports.items()
            if now - last < _LEASE_SECONDS
        ]
        return max([int(self._dasks_target(target_duration)), *wanted])
