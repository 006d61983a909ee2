"""The scheduler's judgement of workers that have stopped answering, or stopped working."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

from distributed import Status
from tornado.ioloop import PeriodicCallback

_TICK_SECONDS, _GAP_SECONDS = 0.5, 2.5


class Liveness:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._ticked = self._awake_since = time.time()
        self._paused_since: dict[str, float] = {}
        scheduler.periodic_callbacks["mgdense"] = ticking = PeriodicCallback(
            self._tick, 1e3 * _TICK_SECONDS
        )
        ticking.start()

    def _tick(self) -> None:
        now = time.time()
        if now - self._ticked > _GAP_SECONDS:  # suspended, and so deaf to heartbeats
            self._awake_since = now
        paused = (w.address for w in self._scheduler.workers.values() if w.status == Status.paused)
        self._paused_since = {address: self._paused_since.get(address, now) for address in paused}
        self._ticked = now

    async def give_up_silent(self, timeout: float) -> None:
        self._tick()
        scheduler, now = self._scheduler, self._ticked
        for worker in list(scheduler.workers.values()):
            if now - max(worker.last_seen, self._awake_since) > timeout:
                await scheduler.remove_worker(
                    worker.address, close=not worker.nanny, stimulus_id=f"silent-{now}"
                )
                if worker.nanny:
                    scheduler.loop.add_callback(self._restart, worker.nanny)

    async def _restart(self, nanny: str) -> None:
        with suppress(OSError):  # its whole host may be frozen
            await self._scheduler.rpc(nanny).restart(timeout=30, reason="mgdense-silent-worker")

    def stuck(self, timeout: float) -> list[str]:
        """The workers that Dask has paused for lack of memory, for longer than `timeout`."""
        now = time.time()
        return [address for address, since in self._paused_since.items() if now - since > timeout]
