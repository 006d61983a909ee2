"""The client's waits on a cluster. None outlasts the context's timeout without a sign of life."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from mgdense.errors import DeviceError, OutOfMemoryError
from mgdense.runtime import versions

POLL_SECONDS = 1.0


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Ctrl-C has Dask cancel the call that it waits for, which fails if that has yet to begin."""
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, NameError) and "sync.<locals>.cancel" in record.getMessage())


class Roster(NamedTuple):
    workers: int
    epoch: int
    """Changes whenever a worker joins or leaves."""
    stuck: list[str]


class SchedulerLink:
    def __init__(self, client: Any, timeout: float) -> None:
        self.client = client
        self.timeout = timeout
        self.poll = min(POLL_SECONDS, timeout)
        self._checked_epoch: int | None = None
        logging.getLogger("tornado.application").addFilter(_is_worth_logging)

    def check_connected(self) -> None:
        if self.client.status != "running":
            raise DeviceError(
                f"the Dask client is {self.client.status}, not connected to a scheduler; "
                "make a new Client and a new Context"
            )

    def start(self, call: Callable[[], Awaitable[Any]]) -> Future[Any]:
        async def started() -> Any:
            return await call()

        self.check_connected()
        return asyncio.run_coroutine_threadsafe(started(), self.client.loop.asyncio_loop)

    def bounded(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """The answer to a call that needs the scheduler alone."""
        pending = self.start(call)
        try:
            return pending.result(self.timeout)
        except TimeoutError:
            raise DeviceError(f"the scheduler did not answer within {self.timeout:g} s") from None
        except OSError as error:
            raise DeviceError(f"the scheduler cannot be reached: {error}") from error
        finally:
            pending.cancel()

    def ask(self, handler: str, **arguments: Any) -> Any:
        return self.bounded(
            lambda: getattr(self.client.scheduler, f"mgdense_{handler}")(**arguments)
        )

    def watched(self, call: Callable[[], Awaitable[Any]], needs: str | None = None) -> Any:
        """The answer to a call that needs workers, or the one at `needs`, while they live."""
        pending = self.start(call)
        try:
            while not wait([pending], self.poll).done:
                self.keep_watch()
                if needs is not None and needs not in self.bounded(self.client.nthreads):
                    raise ConnectionError(f"the worker {needs} has left")
            return pending.result()
        finally:
            pending.cancel()

    def on_workers(self, function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        """Each live worker's answer."""
        answers = self.watched(lambda: self.client.run(function, *args, on_error="return"))
        for answer in answers.values():
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
        return {address: x for address, x in answers.items() if not isinstance(x, OSError)}

    def roster(self) -> Roster:
        """Gives up on silent workers, and describes the rest."""
        roster = Roster(*self.ask("roster", timeout=self.timeout))
        if roster.workers:
            self.check_versions(roster.epoch)
        return roster

    def await_workers(self) -> Roster:
        deadline = time.monotonic() + self.timeout
        while not (roster := self.roster()).workers:
            if time.monotonic() > deadline:
                raise DeviceError(
                    f"the cluster has had no workers for {self.timeout:g} s, and any that was "
                    "silent for as long was given up; start some, or raise timeout="
                )
            time.sleep(0.1)
        return roster

    def keep_watch(self) -> None:
        """For a call that is still waiting: raises if it would wait for ever."""
        if stuck := self.await_workers().stuck:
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
        return list(self.ask("homes", count=count)) if self.roster().workers else []
