"""Finds the workers that are silent, paused, or cut off from each other."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mgdense.runtime.dask_internals import servers
from mgdense.runtime.dask_internals.scheduler_state import SchedulerView

_TICK_SECONDS, _GAP_SECONDS = 0.5, 2.5
_LAPSE_SECONDS = 5.0
"""Longer than Dask pauses between two attempts to reach a peer."""
_BUSY_PERCENT = 5
"""Of a core. Threads that only wait for the GIL use less."""


def _cpu_probe() -> Callable[[Any], Any]:
    """The inner function is pickled by value, so that a nanny need not import mgdense."""

    async def cpu_percent(dask_worker: Any) -> float:
        import psutil

        with suppress(psutil.Error):
            if pid := dask_worker.pid:
                measure = psutil.Process(pid).cpu_percent
                return float(await asyncio.to_thread(measure, _TICK_SECONDS))
        return 0

    return cpu_percent


class Liveness:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._view = scheduler, SchedulerView(scheduler)
        self._ticked = self._awake_since = time.time()
        self._paused_since: dict[str, float] = {}
        self._busy_at: dict[str, float] = {}
        """When each silent worker's nanny last found it computing."""
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._unreached: dict[tuple[str, str], tuple[float, float]] = {}
        """When a worker first and last said that it was trying to connect to a peer."""
        servers.call_periodically(scheduler, "mgdense-liveness", _TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        now, view = time.time(), self._view
        passed, self._ticked = now - self._ticked, now
        if passed > _GAP_SECONDS:  # the scheduler was suspended, and so missed the heartbeats
            self._awake_since = now
        self._paused_since = {x: self._paused_since.get(x, now) for x in view.paused()}
        self._busy_at = {x: at for x, at in self._busy_at.items() if x in view.workers}
        self._asking = {address: task for address, task in self._asking.items() if not task.done()}
        due = now - view.heartbeat_seconds() - _TICK_SECONDS
        late = {address: nanny for address, nanny, seen in view.heartbeats() if seen < due}
        for address, nanny in late.items():
            if nanny and address not in self._asking:
                self._asking[address] = asyncio.create_task(self._ask_nanny(address, nanny))
        # The time does not count while a peer is late, since it may be frozen or hold the GIL.
        self._unreached = {
            pair: (first + passed * (pair[1] in late), last)
            for pair, (first, last) in self._unreached.items()
            if now - last < _LAPSE_SECONDS and all(x in view.workers for x in pair)
        }

    def note_unreached(self, address: str, peers: list[str]) -> None:
        now = time.time()
        for pair in ((address, peer) for peer in peers):
            self._unreached[pair] = self._unreached.get(pair, (now,))[0], now

    def cut_off(self, timeout: float) -> list[tuple[str, str]]:
        """The pairs of live workers of which the first has not reached the second in `timeout`."""
        return [pair for pair, (first, last) in self._unreached.items() if last - first > timeout]

    async def _ask_nanny(self, address: str, nanny: str) -> None:
        """A step that holds the GIL stops the heartbeats, but its process goes on using the CPU."""
        with suppress(OSError, RuntimeError):
            if (await self._view.run_on_nanny(nanny, _cpu_probe()) or 0) >= _BUSY_PERCENT:
                self._busy_at[address] = time.time()

    async def remove_silent(self, timeout: float) -> None:
        self._tick()
        view, now = self._view, self._ticked
        for address, nanny, seen in view.heartbeats():
            heard = max(seen, self._awake_since, self._busy_at.get(address, 0))
            if now - heard > timeout + view.heartbeat_seconds():
                await view.remove_worker(address, close=not nanny, reason=f"silent-{now}")
                if nanny:
                    servers.call_soon(
                        self._scheduler, view.restart_worker, nanny, "mgdense-silent-worker"
                    )

    def paused(self, timeout: float) -> list[str]:
        """The workers that Dask has paused for lack of memory, for longer than `timeout`."""
        now = time.time()
        return [address for address, since in self._paused_since.items() if now - since > timeout]
