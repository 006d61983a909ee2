"""Counts direct calls as work when Dask sizes an adaptive cluster, or closes an idle scheduler.

Dask judges by its tasks alone, and direct calls have none. So a busy client reports how many
workers it uses, and each report holds for the time of a lease.
"""

from __future__ import annotations

import time

from mgdense.runtime.dask_internals.scheduler_state import SchedulerView

LEASE_SECONDS = 5.0
_BRIEF_SECONDS = 1.0
"""Work that ends sooner keeps the workers that are there, but would be over before others came."""


class Leases:
    def __init__(self, view: SchedulerView) -> None:
        self._view = view
        self._reports: dict[int, tuple[float, float]] = {}
        """For each number of workers, the times of the first and last of a run of reports."""
        view.raise_adaptive_target(self._wanted)

    def renew(self, workers: int) -> None:
        now = time.monotonic()
        first, last = self._reports.get(workers, (now, now))
        self._reports[workers] = first if now - last < LEASE_SECONDS else now, now
        self._view.postpone_idle_timeout()

    def _wanted(self) -> int:
        now, present = time.monotonic(), max(1, len(self._view.workers))
        wanted = (
            workers if last - first > _BRIEF_SECONDS else min(workers, present)
            for workers, (first, last) in self._reports.items()
            if now - last < LEASE_SECONDS
        )
        return max(wanted, default=0)
