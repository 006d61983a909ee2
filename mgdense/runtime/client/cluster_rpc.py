"""The client's calls to a cluster. Each fails once the cluster has been silent for the timeout."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakMethod

from distributed.comm import CommClosedError

from mgdense.errors import DeviceError, OutOfMemoryError
from mgdense.runtime.client import versions
from mgdense.runtime.dask_internals import clients, servers
from mgdense.runtime.protocol.connections import keep_alive
from mgdense.runtime.scheduler.demand import LEASE_SECONDS

_POLL_SECONDS = 1.0
_PAUSE_SECONDS = 0.1
_RENEWAL_SECONDS = 0.5
_ATTEMPTS = 3


class ClusterStatus(NamedTuple):
    workers: int
    epoch: int
    """Changes whenever a worker joins or leaves."""
    paused: list[str]
    """The workers that Dask has paused for longer than the timeout."""
    cut_off: list[tuple[str, str]]


class ClusterRpc:
    def __init__(self, client: Any, timeout: float, set_up: WeakMethod[Callable[[], None]]) -> None:
        """`set_up` is called before the first use, and again after each reconnection or restart."""
        self.client = client
        self.timeout = timeout
        self.poll = min(_POLL_SECONDS, timeout)
        self._wanted_workers, self._next_demand = 1, 0.0
        self._checked_epoch: int | None = None
        self._set_up, self._joined = set_up, object()
        self._joining, self._is_joining = threading.RLock(), False
        clients.hide_cancellation_errors()

    def check_connected(self, deadline: float | None = None) -> None:
        """Waits for a client that is reconnecting, and sets up the scheduler that it has found."""
        deadline = deadline or time.monotonic() + self.timeout
        while (status := clients.status(self.client)) == "connecting":
            if time.monotonic() > deadline:
                raise DeviceError(
                    "the Dask client has lost its scheduler, and did not reconnect within "
                    f"{self.timeout:g} s; start the scheduler again, or raise timeout="
                )
            time.sleep(_PAUSE_SECONDS)
        if status != "running":
            raise DeviceError(
                f"the Dask client is {status}, not connected to a scheduler; "
                "make a new Client and a new Context"
            )
        if self._joined != clients.session(self.client):
            self._join()

    def _join(self) -> None:
        with self._joining:
            if self._is_joining or self._joined == (session := clients.session(self.client)):
                return
            self._is_joining, self._checked_epoch = True, None
            try:
                if set_up := self._set_up():
                    set_up()
                self._joined = session
            finally:
                self._is_joining = False

    def start(self, call: Callable[[], Awaitable[Any]]) -> Future[Any]:
        async def started() -> Any:
            return await call()

        self.check_connected()
        return asyncio.run_coroutine_threadsafe(started(), servers.event_loop(self.client))

    def call_scheduler(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """The answer to a call that needs the scheduler alone. It may be made more than once."""
        self.check_connected()
        deadline = time.monotonic() + self.timeout
        while True:
            session, pending = clients.session(self.client), self.start(call)
            try:
                while not wait([pending], self.poll).done:
                    if time.monotonic() > deadline:
                        raise DeviceError(f"the scheduler did not answer within {self.timeout:g} s")
                    if clients.session(self.client) != session:
                        raise ConnectionError("the Dask client has lost its connection")
                return pending.result()
            except OSError as error:  # a new connection may work, or a new scheduler
                if time.monotonic() + self.poll > deadline:
                    raise DeviceError(f"the scheduler cannot be reached: {error}") from error
            finally:
                pending.cancel()
            time.sleep(_PAUSE_SECONDS)
            self.check_connected(deadline)

    def ask(self, question: str, **arguments: Any) -> Any:
        """Calls the scheduler's handler `mgdense_<question>`."""

        async def answer() -> Any:
            ask = servers.scheduler_rpc(self.client).mgdense_ask
            reply = await ask(question=question, arguments=arguments)
            if reply is None:  # Dask's reply where there is no handler
                raise ConnectionError("it has restarted, and the Dask client has not noticed")
            return reply["answer"]

        return self.call_scheduler(answer)

    def call_workers(self, call: Callable[[], Awaitable[Any]], needs: str | None = None) -> Any:
        """The answer to a call that needs workers, or the one at `needs`, while they live.

        Without `needs`, it is made again if its connection to the scheduler is cut.
        """
        for _ in range(_ATTEMPTS):
            pending = self.start(call)
            try:
                while not wait([pending], self.poll).done:
                    self.check_health()
                    if needs is not None and needs not in self.live_workers():
                        raise ConnectionError(f"the worker {needs} has left")
                return pending.result()
            except CommClosedError as error:
                if needs is not None:
                    raise
                cause = str(error)
            finally:
                pending.cancel()
        raise DeviceError(f"the connection to the scheduler was cut {_ATTEMPTS} times: {cause}")

    def live_workers(self) -> set[str]:
        return set(self.call_scheduler(self.client.nthreads))

    def on_workers(self, function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        """Each live worker's answer."""
        answers = self.call_workers(lambda: self.client.run(function, *args, on_error="return"))
        for answer in answers.values():
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
        return {address: x for address, x in answers.items() if not isinstance(x, OSError)}

    def renew_demand(self, workers: int = 1) -> None:
        """Tells the scheduler, in the background, of the most workers that a call has ever used."""
        self._wanted_workers = max(self._wanted_workers, workers)
        if (now := time.monotonic()) > self._next_demand and clients.is_running(self.client):
            self._next_demand = now + _RENEWAL_SECONDS
            servers.call_later(self.client, _RENEWAL_SECONDS, self._report_demand)

    async def _report_demand(self) -> None:
        if clients.is_running(self.client):
            with suppress(OSError, RuntimeError):  # the call itself reports a failed cluster
                async with asyncio.timeout(LEASE_SECONDS):
                    report = servers.scheduler_rpc(self.client).mgdense_demand
                    await report(workers=self._wanted_workers)

    def status(self) -> ClusterStatus:
        """Has the scheduler remove silent workers, and describes the rest. Waits poll this."""
        self.renew_demand()
        status = ClusterStatus(*self.ask("status", timeout=self.timeout))
        if status.workers:
            self.check_versions(status.epoch)
        return status

    def await_workers(self, count: int = 1) -> ClusterStatus:
        """Asks an adaptive cluster for `count`, and waits up to the timeout for each next one."""
        most, deadline = 0, time.monotonic() + self.timeout
        self.renew_demand(count)
        while (status := self.status()).workers < count:
            if status.workers > most:
                most, deadline = status.workers, time.monotonic() + self.timeout
            if time.monotonic() > deadline:
                raise DeviceError(
                    f"the cluster has {status.workers} of {count} workers, and has gained no "
                    f"workers for {self.timeout:g} s (any that was silent for as long was "
                    "given up); start more, or raise the timeout"
                )
            time.sleep(_PAUSE_SECONDS)
        return status

    def check_network(self, status: ClusterStatus) -> None:
        """For a call that is still waiting: applies the timeout to Dask's own connections."""
        for worker, peer in status.cut_off:
            raise DeviceError(
                f"the worker {worker} could not connect to the worker {peer} for "
                f"{self.timeout:g} s; let the workers reach each other's ports through any firewall"
            )

        async def limit() -> None:
            for sock in clients.busy_sockets(self.client):
                keep_alive(sock, self.timeout)

        self.start(limit)

    def check_health(self) -> None:
        """For a call that is still waiting: raises if it would wait for ever."""
        self.check_network(status := self.await_workers())
        if paused := status.paused:
            raise OutOfMemoryError(
                f"Dask has paused the worker {paused[0]} for {self.timeout:g} s, because its host "
                "memory is nearly full; drop persisted arrays, or raise its memory_limit"
            )

    def check_versions(self, epoch: int) -> None:
        if epoch != self._checked_epoch:
            self._checked_epoch = epoch
            try:
                for address, version in self.on_workers(versions.probe()).items():
                    versions.check(f"the worker {address}", version)
            except BaseException:
                self._checked_epoch = None
                raise

    def homes(self, count: int) -> list[str]:
        """The addresses of the first `count` slots' workers, or none if there is no worker."""
        return list(self.ask("homes", count=count)) if self.status().workers else []
