"""The direct route: one concurrent call to a handler on each worker, with no task.

It only reads, so after any failure the same plan can run as a graph, with the same bits.
"""

from __future__ import annotations

import asyncio
import pickle
from concurrent.futures import Future
from typing import Any

from mgdense.backends.base import Device
from mgdense.plan.routes import Call
from mgdense.plan.steps import Value
from mgdense.runtime.scheduler_link import SchedulerLink
from mgdense.runtime.worker import UNKNOWN_JOB, Key

_PROBE_SECONDS = 3.0


class DirectRoute:
    def __init__(self, link: SchedulerLink, device: Device, threads: int | None) -> None:
        self._link = link
        self._settings = (device, threads)
        self._homes: list[str] = []
        self._reached: set[str] = set()
        self.usable = True
        """False once a live worker has proved to be out of the client's reach."""

    def run(self, calls: dict[int, Call], values: dict[Value, Any], n_workers: int) -> bool:
        """Adds the calls' outputs to `values`, or says that the graph must do it."""
        if len(self._homes) < n_workers:
            self._find_homes(n_workers)
        if len(homes := self._homes) < n_workers:
            return False
        pending = self._start(*(self._call(homes[w], call, values) for w, call in calls.items()))
        try:
            replies = self._await(pending, homes)
        finally:
            pending.cancel()
        if replies is None or not all(isinstance(reply, bytes) for reply in replies):
            self.forget_homes()
            return False
        for call, reply in zip(calls.values(), replies, strict=True):
            values.update(zip(call.outputs, pickle.loads(reply), strict=True))
        return True

    def forget_homes(self) -> None:
        self._homes = []

    def _find_homes(self, count: int) -> None:
        homes = self._link.homes(count)
        if new := set(homes) - self._reached:
            rpc = self._link.client.rpc

            async def probe(address: str) -> None:
                await asyncio.wait_for(rpc(address).identity(), _PROBE_SECONDS)

            if any(self._start(*map(probe, new)).result()):
                # If the scheduler still hears the same workers, it is the network, not a stall.
                stalled = self._link.ask("longest_silence") > _PROBE_SECONDS / 2
                self.usable = stalled or self._link.homes(len(homes)) != homes
                return
        self._homes, self._reached = homes, set(homes)

    def _start(self, *calls: Any) -> Future[list[Any]]:
        return self._link.start(lambda: asyncio.gather(*calls, return_exceptions=True))

    def _await(self, pending: Future[list[Any]], homes: list[str]) -> list[Any] | None:
        while True:
            try:
                return pending.result(self._link.poll)
            except TimeoutError:
                if self._link.homes(len(homes)) != homes:
                    return None

    async def _call(self, address: str, call: Call, values: dict[Value, Any]) -> Any:
        inputs = [values[x] if x.in_numpy else Key(values[x].key) for x in call.inputs]
        send = self._link.client.rpc(address).mgdense_run
        for job in (None, call.job) if address in call.known_at else (call.job,):
            reply = await send(request=pickle.dumps((*self._settings, call.name, job, inputs), 5))
            if reply != UNKNOWN_JOB:
                break
        call.known_at.add(address)
        return reply
