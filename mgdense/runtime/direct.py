"""The direct route: one concurrent call to a handler on each worker, with no task.

It only reads, so after any failure the same plan can run as a graph, with the same bits.
"""

from __future__ import annotations

import asyncio
import pickle
from concurrent.futures import Future
from typing import Any
from weakref import WeakKeyDictionary

from mgdense.backends.base import Device
from mgdense.plan.routes import Job
from mgdense.plan.steps import Value
from mgdense.runtime.scheduler_link import SchedulerLink
from mgdense.runtime.worker import UNKNOWN_JOB, Key

_PROBE_SECONDS = 3.0
OUT_OF_REACH = "the client cannot reach the workers"


class DirectRoute:
    def __init__(self, link: SchedulerLink, device: Device, threads: int | None) -> None:
        self._link = link
        self._settings = (device, threads)
        self._homes: list[str] = []
        self._reached: set[str] = set()
        self._known_at: WeakKeyDictionary[Job, set[str]] = WeakKeyDictionary()
        """The workers that have a job already, and need only its name."""
        self.usable = True
        """False once a live worker has proved to be out of the client's reach."""

    def run(self, jobs: dict[int, Job], values: dict[Value, Any], n_workers: int) -> str | None:
        """Adds the outputs of each worker's job to `values`, or says why the graph must do it."""
        if len(self._homes) < n_workers:
            self._find_homes(n_workers)
        if len(homes := self._homes) < n_workers:
            return "a worker is missing or does not answer" if self.usable else OUT_OF_REACH
        pending = self._start(*(self._call(homes[w], job, values) for w, job in jobs.items()))
        try:
            replies = self._await(pending, homes)
        finally:
            pending.cancel()
        if replies is None:
            self.forget_homes()
            return "a worker left during the call"
        for worker, reply in zip(jobs, replies, strict=True):
            if not isinstance(reply, bytes):
                self.forget_homes()
                return f"{homes[worker]} {reply if isinstance(reply, str) else f'gave {reply!r}'}"
        for job, reply in zip(jobs.values(), replies, strict=True):
            values.update(zip(job.outputs, pickle.loads(reply), strict=True))
        return None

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

    async def _call(self, address: str, job: Job, values: dict[Value, Any]) -> Any:
        inputs = [values[x] if x.on_host else Key(values[x].key) for x in job.inputs]
        send = self._link.client.rpc(address).mgdense_run
        known_at = self._known_at.setdefault(job, set())
        for sent in (None, job) if address in known_at else (job,):
            reply = await send(request=pickle.dumps((*self._settings, job.name, sent, inputs), 5))
            if reply != UNKNOWN_JOB:
                break
        known_at.add(address)
        return reply
