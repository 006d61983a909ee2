"""The scheduler's judgement of workers that are silent, paused, or cut off from each other."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Status, rpc
from distributed.protocol.pickle import dumps
from distributed.scheduler import heartbeat_interval
from tornado.ioloop import PeriodicCallback

_TICK_SECONDS, _GAP_SECONDS = 0.5, 2.5
_LAPSE_SECONDS = 5.0
"""Longer than Dask pauses between two attempts to reach a peer."""
_BUSY_PERCENT = 5
"""Of a core. Threads that only wait for the GIL use less."""


def _cpu_probe() -> Callable[[Any], Any]:
    """Its result travels by value, so that a nanny need not import mgdense."""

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
        self._scheduler = scheduler
        self._ticked = self._awake_since = time.time()
        self._paused_since: dict[str, float] = {}
        self._busy_at: dict[str, float] = {}
        """When each silent worker's nanny last found it computing."""
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._unreached: dict[tuple[str, str], tuple[float, float]] = {}
        """When a worker first and last said that it was trying to connect to a peer."""
        scheduler.handlers["mgdense_unreached"] = self._note_unreached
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
        passed, self._ticked, workers = now - self._ticked, now, self._scheduler.workers
        self._busy_at = {address: at for address, at in self._busy_at.items() if address in workers}
        self._asking = {address: task for address, task in self._asking.items() if not task.done()}
        due = now - heartbeat_interval(len(workers)) - _TICK_SECONDS
        late = {address: x.nanny for address, x in workers.items() if x.last_seen < due}
        for address, nanny in late.items():
            if nanny and address not in self._asking:
                self._asking[address] = asyncio.create_task(self._ask_nanny(address, nanny))
        # The time does not count while a peer is late, since it may be frozen or hold the GIL.
        self._unreached = {
            pair: (first + passed * (pair[1] in late), last)
            for pair, (first, last) in self._unreached.items()
            if now - last < _LAPSE_SECONDS and all(x in workers for x in pair)
        }

    def _note_unreached(self, address: str, peers: list[str]) -> None:
        now = time.time()
        for pair in ((address, peer) for peer in peers):
            self._unreached[pair] = self._unreached.get(pair, (now,))[0], now

    def cut_off(self, timeout: float) -> list[tuple[str, str]]:
        """The pairs of live workers of which the first has not reached the second in `timeout`."""
        return [pair for pair, (first, last) in self._unreached.items() if last - first > timeout]

    async def _ask_nanny(self, address: str, nanny: str) -> None:
        """A step that holds the GIL stops the heartbeats, but its process goes on using the CPU."""
        with suppress(OSError, RuntimeError):
            # The scheduler's own connections leave their replies serialized.
            async with rpc(nanny, connection_args=self._scheduler.connection_args) as remote:
                reply = await remote.run(function=dumps(_cpu_probe()))
            if reply.get("result", 0) >= _BUSY_PERCENT:
                self._busy_at[address] = time.time()

    async def give_up_silent(self, timeout: float) -> None:
        self._tick()
        scheduler, now = self._scheduler, self._ticked
        for worker in list(scheduler.workers.values()):
            heard = max(worker.last_seen, self._awake_since, self._busy_at.get(worker.address, 0))
            if now - heard > timeout + heartbeat_interval(len(scheduler.workers)):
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
