"""The direct route: one concurrent call to each worker, with no task.

It changes no block, so after any failure the same plan can run as a graph, with the same bits.
"""

from __future__ import annotations

import asyncio
import pickle
import select
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary

from distributed.comm.addressing import get_address_host

from mgdense.backends.base import Device
from mgdense.plan.steps import Value
from mgdense.plan.waves import Leg
from mgdense.progress import tracked
from mgdense.runtime.base import logger
from mgdense.runtime.journal import Journal
from mgdense.runtime.lines import GREETING_SECONDS, Line, dial
from mgdense.runtime.scheduler_link import SchedulerLink
from mgdense.runtime.station import UNKNOWN_LEG, Reply, Request

OUT_OF_REACH = "the client cannot reach the workers"

Asking = Callable[[Leg, bool], Request]
"""Makes a leg's request, with the leg itself or with its name alone."""


class Detour(Exception):
    """Says why the graph must do it."""


@dataclass
class _Door:
    """The lines to a worker that has answered. One that takes none has no port."""

    port: int = 0
    secret: bytes = b""
    idle: list[Line] = field(default_factory=list)
    shut_until: float = 0.0
    wait: float = 30.0
    """Seconds from a failed dial to the next. A stall passes, and a firewall does not."""


class DirectRoute:
    def __init__(
        self, link: SchedulerLink, journal: Journal, device: Device, threads: int | None
    ) -> None:
        self._link, self._journal = link, journal
        self._settings = (device, threads)
        self._homes: list[str] = []
        self._doors: dict[str, _Door] = {}
        self._known_at: WeakKeyDictionary[Leg, set[str]] = WeakKeyDictionary()
        """The workers that have a leg already, and need only its name."""
        self.usable = True
        """False while a live worker seems to be out of the client's reach."""

    def homes(self, count: int) -> list[str]:
        """The address of each of `count` workers."""
        self._link.check_connected()
        if len(homes := self._homes) < count:
            homes = self._link.homes(count)
            if not (homes and self._reach(homes)):
                raise Detour("a worker is missing or silent" if self.usable else OUT_OF_REACH)
            self._homes = homes
        return homes

    def forget_homes(self) -> None:
        self._homes = []

    def close(self) -> None:
        self._doors = {}

    def run(
        self, legs: Sequence[Leg], values: dict[Value, Any], token: str, homes: list[str]
    ) -> None:
        """Adds what the legs return to `values`."""

        def request(leg: Leg, whole: bool) -> Request:
            address = homes[leg.stop.worker]
            if whole := whole or address not in self._known_at.get(leg, ()):
                self._known_at.setdefault(leg, set()).add(address)
            return Request(
                *self._settings,
                token,
                leg.name,
                leg if whole else None,
                [values[x] if x.on_host else values[x].key for x in leg.given],
                homes if leg.suppliers else (),
                self._journal.dropped(address),
            )

        try:
            # A firewall costs one wait, and not one for each worker.
            lines: list[Any] = [*takewhile(bool, (self._line(homes[x.stop.worker]) for x in legs))]
            if len(lines) == len(legs):
                replies = self._over_lines(legs, lines, request, homes)
            else:
                replies = self._over_handlers(legs, request, homes)
        except (Detour, OSError) as error:
            self.forget_homes()
            cause = error if isinstance(error, Detour) else f"a worker was cut off ({error})"
            raise Detour(str(cause)) from None
        for leg, line in zip(legs, lines, strict=False):
            if door := self._doors.get(homes[leg.stop.worker]):
                door.idle.append(line)
        for leg in legs:
            values.update(zip(leg.returned, replies[leg], strict=True))

    def tracked(
        self, legs: Sequence[Leg], token: str, homes: list[str]
    ) -> AbstractContextManager[None]:
        """Shows the progress of these legs."""

        async def steps_left() -> int:
            workers = map(self._link.client.rpc, {homes[leg.stop.worker] for leg in legs})
            return sum(await asyncio.gather(*(x.mgdense_steps_left(token=token) for x in workers)))

        labels = (step.label for leg in legs for step in leg.job.steps)
        return tracked(labels, lambda: self._link.bounded(steps_left))

    def _reach(self, homes: list[str]) -> bool:
        def reopen(knocks: Future[Any]) -> None:
            self.usable = self.usable or bool(_answers(knocks))

        knocks = self._knock([*set(homes).difference(self._doors)])
        if (doors := _answers(knocks)) is None:
            # If the scheduler still hears the same workers, it is the network, not a stall.
            stalled = self._link.ask("longest_silence") > GREETING_SECONDS / 2
            self.usable = stalled or self._link.homes(len(homes)) != homes
            knocks.add_done_callback(reopen)
            return False
        if None in doors.values():  # a worker that has only just joined
            return False
        known = self._doors | {address: _Door(*door) for address, door in doors.items()}
        self._doors = {address: known[address] for address in homes if address in known}
        return len(self._doors) == len(set(homes))

    def _knock(self, addresses: list[str]) -> Future[dict[str, Any]]:
        """Asks for each worker's port and secret. Slow ones may answer after it has returned."""
        rpc = self._link.client.rpc

        async def knock(address: str) -> tuple[str, Any]:
            await rpc(address).identity()
            return address, await rpc(address).mgdense_line()

        async def knock_all() -> dict[str, Any]:
            return dict(await asyncio.gather(*map(knock, addresses)))

        wait([knocks := self._link.start(knock_all)], GREETING_SECONDS)
        return knocks

    def _line(self, address: str) -> Line | None:
        """One that no other call is using."""
        if (door := self._doors.get(address)) is None or not door.port:
            return None
        with suppress(IndexError):
            return door.idle.pop()
        if time.monotonic() < door.shut_until:
            return None
        is_secure = address.startswith("tls://")
        tls = self._link.client.connection_args["ssl_context"] if is_secure else None
        try:
            line = dial(get_address_host(address), door.port, door.secret, tls)
        except OSError as error:
            answers = _answers(self._knock([address])) or {}
            if tuple(answers.get(address) or ()) != (door.port, door.secret):
                self._doors.pop(address, None)  # it is silent, or another process by now
                raise
            logger.info("calling %s through Dask, since no line reaches it: %s", address, error)
            door.shut_until, door.wait = time.monotonic() + door.wait, 2 * door.wait
            return None
        line.socket.settimeout(self._link.poll)
        return line

    def _over_lines(
        self, legs: Sequence[Leg], lines: list[Line], request: Asking, homes: list[str]
    ) -> dict[Leg, list[Any]]:
        """A line that is left waiting for its answer is dropped, and with that closed."""

        def watch() -> None:
            self._watch(homes)

        poller, pending, replies = select.poll(), {}, {}
        try:
            for leg, line in zip(legs, lines, strict=True):
                line.send(request(leg, False), watch)
                poller.register(line.socket, select.POLLIN)
                pending[line.socket.fileno()] = leg, line
            while pending:
                if not (events := poller.poll(1e3 * self._link.poll)):
                    watch()
                for descriptor, _ in events:
                    leg, line = pending[descriptor]
                    if (reply := line.receive(watch)) == UNKNOWN_LEG:
                        line.send(request(leg, True), watch)
                        continue
                    replies[leg] = _checked(reply, homes[leg.stop.worker])
                    poller.unregister(descriptor)
                    del pending[descriptor]
        except BaseException:
            for line in lines:
                line.close()
            raise
        return replies

    def _over_handlers(
        self, legs: Sequence[Leg], request: Asking, homes: list[str]
    ) -> dict[Leg, list[Any]]:
        async def call(leg: Leg) -> list[Any]:
            send = self._link.client.rpc(address := homes[leg.stop.worker]).mgdense_run
            for whole in (False, True):
                reply = pickle.loads(await send(request=pickle.dumps(request(leg, whole), 5)))
                if reply != UNKNOWN_LEG:
                    break
            return _checked(reply, address)

        pending = self._link.start(lambda: asyncio.gather(*map(call, legs)))
        try:
            while True:
                try:
                    return dict(zip(legs, pending.result(self._link.poll), strict=True))
                except TimeoutError:
                    if pending.done() and pending.exception():
                        raise
                    self._watch(homes)
        finally:
            pending.cancel()

    def _watch(self, homes: list[str]) -> None:
        self._link.roster()
        if not self._link.bounded(self._link.client.nthreads).keys() >= set(homes):
            raise Detour("a worker left during the call")


def _answers(knocks: Future[dict[str, Any]]) -> dict[str, Any] | None:
    is_answered = knocks.done() and not (knocks.cancelled() or knocks.exception())
    return knocks.result() if is_answered else None


def _checked(reply: Reply, address: str) -> list[Any]:
    if isinstance(reply, str):
        raise Detour(f"{address} {reply}")
    return reply
