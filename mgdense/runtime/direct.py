"""The direct route: one concurrent call to each worker, with no task.

It changes no block, so after any failure the same plan can run as a graph, with the same bits.
"""

from __future__ import annotations

import asyncio
import pickle
import select
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary

from distributed.comm.addressing import get_address_host

from mgdense.backends.base import Device
from mgdense.plan.steps import Value
from mgdense.plan.waves import Leg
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


class DirectRoute:
    def __init__(
        self, link: SchedulerLink, journal: Journal, device: Device, threads: int | None
    ) -> None:
        self._link, self._journal = link, journal
        self._settings = (device, threads)
        self._homes: list[str] = []
        self._doors: dict[str, tuple[int, bytes] | None] = {}
        """For each worker that has answered, its port and secret, unless no line reaches it."""
        self._idle: defaultdict[str, list[Line]] = defaultdict(list)
        self._known_at: WeakKeyDictionary[Leg, set[str]] = WeakKeyDictionary()
        """The workers that have a leg already, and need only its name."""
        self.usable = True
        """False once a live worker has proved to be out of the client's reach."""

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
        self._idle.clear()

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
            self._idle[homes[leg.stop.worker]].append(line)
        for leg in legs:
            values.update(zip(leg.returned, replies[leg], strict=True))

    def _reach(self, homes: list[str]) -> bool:
        new, rpc = [*set(homes).difference(self._doors)], self._link.client.rpc

        async def knock(address: str) -> Any:
            await asyncio.wait_for(rpc(address).identity(), GREETING_SECONDS)
            return await asyncio.wait_for(rpc(address).mgdense_line(), GREETING_SECONDS)

        knocks = self._link.start(lambda: asyncio.gather(*map(knock, new), return_exceptions=True))
        doors = dict(zip(new, knocks.result(), strict=True))
        if any(isinstance(door, BaseException) for door in doors.values()):
            # If the scheduler still hears the same workers, it is the network, not a stall.
            stalled = self._link.ask("longest_silence") > GREETING_SECONDS / 2
            self.usable = stalled or self._link.homes(len(homes)) != homes
            return False
        if None in doors.values():  # a worker that has only just joined
            return False
        doors = self._doors | doors
        self._doors = {address: doors.get(address) or None for address in homes}
        self._idle = defaultdict(list, {address: self._idle[address] for address in homes})
        return True

    def _line(self, address: str) -> Line | None:
        """One that no other call is using."""
        try:
            return self._idle[address].pop()
        except IndexError:
            if (door := self._doors.get(address)) is None:
                return None
        is_secure = address.startswith("tls://")
        tls = self._link.client.connection_args["ssl_context"] if is_secure else None
        try:
            line = dial(get_address_host(address), *door, tls)
        except OSError as error:
            del self._doors[address]
            if not self._reach([*{*self._doors, address}]) or self._doors[address] != door:
                raise
            logger.info("calling %s through Dask, since no line reaches it: %s", address, error)
            self._doors[address] = None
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


def _checked(reply: Reply, address: str) -> list[Any]:
    if isinstance(reply, str):
        raise Detour(f"{address} {reply}")
    return reply
