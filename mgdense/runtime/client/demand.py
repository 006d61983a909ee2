"""Tells the scheduler that a context is busy, and how many workers it uses."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import Any

from mgdense.runtime.dask_internals import clients, servers
from mgdense.runtime.scheduler.demand import LEASE_SECONDS

_RENEWAL_SECONDS = 0.5


class Demand:
    """It reports in the background, so a call pays for no round trip."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._workers, self._next_report = 1, 0.0

    def renew(self, workers: int = 1) -> None:
        """Each call does this, and again when it polls. The most workers ever named are wanted."""
        self._workers = max(self._workers, workers)
        if (now := time.monotonic()) > self._next_report and clients.is_running(self._client):
            self._next_report = now + _RENEWAL_SECONDS
            servers.call_later(self._client, _RENEWAL_SECONDS, self._report)

    async def _report(self) -> None:
        if clients.is_running(self._client):
            with suppress(OSError, RuntimeError):  # the call itself reports a failed cluster
                async with asyncio.timeout(LEASE_SECONDS):
                    await servers.scheduler_rpc(self._client).mgdense_demand(workers=self._workers)
