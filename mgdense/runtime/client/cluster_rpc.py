"""The client's waits on a cluster. None outlasts the context's timeout without a sign of life."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple
from weakref import WeakMethod

from distributed.comm.core import CommClosedError

from mgdense.errors import DeviceError, OutOfMemoryError
from mgdense.runtime.client import versions
from mgdense.runtime.protocol.keepalive import keep_alive
from mgdense.runtime.scheduler.demand import Demand

POLL_SECONDS = 1.0
_PAUSE_SECONDS = 0.1
_ATTEMPTS = 3


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Ctrl-C has Dask cancel the call that it waits for, which fails if that has yet to begin."""
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, NameError) and "sync.<locals>.cancel" in record.getMessage())


class Roster(NamedTuple):
    workers: int
    epoch: int
    """Changes whenever a worker joins or leaves."""
    stuck: list[str]
    cut_off: list[tuple[str, str]]


class ClusterRpc:
    def __init__(self, client: Any, timeout: float, rejoin: WeakMethod[Callable[[], None]]) -> None:
        """`rejoin` is called before the first use of each session after this one."""
        self.client = client
        self.timeout = timeout
        self.poll = min(POLL_SECONDS, timeout)
        self.demand = Demand(client)
        self._checked_epoch: int | None = None
        self._rejoin, self._joined = rejoin, self.session
        self._joining, self._is_joining = threading.RLock(), False
        logging.getLogger("tornado.application").addFilter(_is_worth_logging)

    @property
    def session(self) -> object:
        """Changes when Dask drops all of the client's futures: at a reconnection or a restart."""
        return self.client.scheduler_comm, self.client.generation

    def check_connected(self, deadline: float | None = None) -> None:
        """Waits for a client that is reconnecting, and sets up the scheduler that it has found."""
        if self.client.status != "running":
            self._await_connection(deadline or time.monotonic() + self.timeout)
        if self._joined != self.session:
            self._join()

    def _await_connection(self, deadline: float) -> None:
        while (status := self.client.status) == "connecting":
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

    def _join(self) -> None:
        with self._joining:
            if self._is_joining or self._joined == (session := self.session):
                return
            self._is_joining, self._checked_epoch = True, None
            try:
                if rejoin := self._rejoin():
                    rejoin()
                self._joined = session
            finally:
                self._is_joining = False

    def start(self, call: Callable[[], Awaitable[Any]]) -> Future[Any]:
        async def started() -> Any:
            return await call()

        self.check_connected()
        return asyncio.run_coroutine_threadsafe(started(), self.client.loop.asyncio_loop)

    def call_scheduler(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """The answer to a call that needs the scheduler alone. It may be made more than once."""
        self.check_connected()
        deadline = time.monotonic() + self.timeout
        while True:
            session, pending = self.session, self.start(call)
            try:
                while not wait([pending], self.poll).done:
                    if time.monotonic() > deadline:
                        raise DeviceError(f"the scheduler did not answer within {self.timeout:g} s")
                    if self.session != session:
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
        async def answer() -> Any:
            reply = await self.client.scheduler.mgdense_ask(question=question, arguments=arguments)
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
                    if needs is not None and needs not in self.call_scheduler(self.client.nthreads):
                        raise ConnectionError(f"the worker {needs} has left")
                return pending.result()
            except CommClosedError as error:
                if needs is not None:
                    raise
                cause = str(error)
            finally:
                pending.cancel()
        raise DeviceError(f"the connection to the scheduler was cut {_ATTEMPTS} times: {cause}")

    def on_workers(self, function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        """Each live worker's answer."""
        answers = self.call_workers(lambda: self.client.run(function, *args, on_error="return"))
        for answer in answers.values():
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
        return {address: x for address, x in answers.items() if not isinstance(x, OSError)}

    def status(self) -> Roster:
        """Gives up on silent workers, and describes the rest. Every wait polls this."""
        self.demand.renew()
        roster = Roster(*self.ask("roster", timeout=self.timeout))
        if roster.workers:
            self.check_versions(roster.epoch)
        return roster

    def await_workers(self, count: int = 1) -> Roster:
        """Asks an adaptive cluster for `count`, and waits up to the timeout for each next one."""
        most, deadline = 0, time.monotonic() + self.timeout
        self.demand.renew(count)
        while (roster := self.status()).workers < count:
            if roster.workers > most:
                most, deadline = roster.workers, time.monotonic() + self.timeout
            if time.monotonic() > deadline:
                raise DeviceError(
                    f"the cluster has {roster.workers} of {count} workers, and has gained no "
                    f"workers for {self.timeout:g} s (any that was silent for as long was "
                    "given up); start more, or raise the timeout"
                )
            time.sleep(_PAUSE_SECONDS)
        return roster

    def check_network(self, roster: Roster) -> None:
        """For a call that is still waiting: applies the timeout to Dask's own connections."""
        for worker, peer in roster.cut_off:
            raise DeviceError(
                f"the worker {worker} could not connect to the worker {peer} for "
                f"{self.timeout:g} s; let the workers reach each other's ports through any firewall"
            )

        async def limit() -> None:
            for comms in self.client.rpc.occupied.values():
                for stream in (getattr(comm, "stream", None) for comm in comms):  # UCX has none
                    if stream and not stream.closed():
                        keep_alive(stream.socket, self.timeout)

        self.start(limit)

    def check_health(self) -> None:
        """For a call that is still waiting: raises if it would wait for ever."""
        self.check_network(roster := self.await_workers())
        if stuck := roster.stuck:
            raise OutOfMemoryError(
                f"Dask has paused the worker {stuck[0]} for {self.timeout:g} s, because its host "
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
