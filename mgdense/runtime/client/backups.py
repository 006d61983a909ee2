"""The client's requests for backups: those that a call waits for, and those in the background."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from weakref import WeakSet

from mgdense.runtime.base import Settings, logger
from mgdense.runtime.client.cluster_rpc import ClusterRpc
from mgdense.runtime.client.lineage import LineageLog, Remote
from mgdense.runtime.dask_internals import servers
from mgdense.runtime.scheduler.backups import Outcome
from mgdense.tuning import Tuning


class BackupRequests:
    def __init__(self, rpc: ClusterRpc, lineage: LineageLog, settings: Settings) -> None:
        self._rpc, self._lineage, self._settings = rpc, lineage, settings
        self._asked: WeakSet[Remote] = WeakSet()
        self._level = logging.WARNING
        """For a lack of room, which a long loop may meet again and again."""
        self._running: Future[bool] | None = None
        self._next_start, self._lock = 0.0, threading.Lock()

    def wait_for(self, handles: Sequence[Remote], cut: bool, insist: bool) -> bool:
        """Waits until these blocks can outlive any one worker. False if one is lost first.

        Unless it must `cut` their lineage, it leaves out those that can be recomputed.
        """
        if not (handles := [x for x in handles if cut or x not in self._asked]):
            return True
        self._lineage.flush()
        outcome = self._rpc.call_workers(lambda: self._request(handles, cut, insist))
        return bool(outcome != Outcome.LOST)

    def start(
        self, handles: Sequence[Remote], cut: bool, tuning: Tuning, is_overdue: bool = False
    ) -> Future[bool] | None:
        """As `wait_for`, in the background. It gives None if the last such backup is too recent."""
        with self._lock:
            is_running = self._running is not None and not self._running.done()
            if is_running or (time.monotonic() < self._next_start and not is_overdue):
                return None
            self._running = self._rpc.start(lambda: self._in_background(handles, cut, tuning))
            return self._running

    async def _in_background(self, handles: Sequence[Remote], cut: bool, tuning: Tuning) -> bool:
        start, is_safe = time.monotonic(), False
        with suppress(OSError, RuntimeError):  # the next call reports a failed cluster
            await self._lineage.report()
            is_safe = await self._request(handles, cut, insist=False) == Outcome.SAFE
        self._next_start = start + (time.monotonic() - start) / tuning.backup_time_share
        return is_safe

    async def _request(self, handles: Sequence[Remote], cut: bool, insist: bool) -> str:
        back_up = servers.scheduler_rpc(self._rpc.client).mgdense_back_up
        keys = [handle.key for handle in handles]
        outcome: str = await back_up(keys=keys, settings=self._settings, cut=cut, insist=insist)
        if outcome != Outcome.LOST:
            self._asked.update(handles)
        if outcome == Outcome.NO_ROOM:
            level, self._level = self._level, logging.INFO
            text = "%d block(s) have no backup, since there is no other worker with room for one"
            logger.log(level, text, len(keys))
        return outcome
