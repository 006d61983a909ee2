"""The scheduler's view of its workers, which are named by their addresses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, KeysView
from typing import Any

from distributed import Status, rpc
from distributed.protocol.pickle import dumps
from distributed.scheduler import heartbeat_interval

from mgdense.runtime.dask_internals.servers import shorten_log


class SchedulerWorkers:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.addresses: KeysView[str] = scheduler.workers.keys()
        """A live view."""

    def running(self) -> set[str]:
        return {worker.address for worker in self._scheduler.running}

    def paused(self) -> set[str]:
        return {x.address for x in self._scheduler.workers.values() if x.status == Status.paused}

    def count_staying(self) -> int:
        """The workers that are running or paused, and so neither starting nor retiring."""
        return len(self._scheduler.running) + len(self.paused())

    def stored_bytes(self) -> int:
        return sum(worker.nbytes for worker in self._scheduler.workers.values())

    def heartbeats(self) -> Iterator[tuple[str, str | None, float]]:
        """Each worker's address, its nanny's, and the `time.time()` of its last heartbeat."""
        return ((x.address, x.nanny, x.last_seen) for x in list(self._scheduler.workers.values()))

    def heartbeat_seconds(self) -> float:
        return heartbeat_interval(len(self.addresses))

    async def remove(self, address: str, close: bool, reason: str) -> None:
        await self._scheduler.remove_worker(address, close=close, stimulus_id=reason)

    async def restart(self, nanny: str, reason: str) -> None:
        await self._scheduler.rpc(nanny).restart(timeout=30, reason=reason)

    async def run_on_nanny(self, nanny: str, function: Callable[..., Any]) -> Any:
        """Returns None if the function fails. Its parameter `dask_worker` gets the nanny."""
        # The scheduler's own connections leave their replies serialized.
        async with rpc(nanny, connection_args=self._scheduler.connection_args) as remote:
            return (await remote.run(function=dumps(function))).get("result")

    def shorten_logs(self) -> None:
        for stream in self._scheduler.stream_comms.values():
            shorten_log(stream)

    def postpone_idle_timeout(self) -> None:
        self._scheduler.idle_since = None

    def raise_adaptive_target(self, least: Callable[[], int]) -> None:
        """Has an adaptive cluster aim at `least()` workers or more, within its own limits."""
        scheduler, dasks_target = self._scheduler, self._scheduler.adaptive_target

        def target(target_duration: Any = None) -> int:
            return max(int(dasks_target(target_duration)), least())

        # Most clusters ask over the network, but Dask Gateway calls the method.
        scheduler.adaptive_target = scheduler.handlers["adaptive_target"] = target
