"""The direct route: one concurrent call to each worker, with no task.

It changes no block, so after any failure the same plan can run as a graph, with the same bits.
"""

from __future__ import annotations

import asyncio
import pickle
import select
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

from mgdense.backends.base import Device
from mgdense.plan.programs.stages import Leg
from mgdense.plan.steps import Value
from mgdense.progress import tracked
from mgdense.runtime.client.cluster_rpc import ClusterRpc
from mgdense.runtime.client.endpoints import Endpoints
from mgdense.runtime.client.lineage import LineageLog
from mgdense.runtime.protocol.connections import Connection
from mgdense.runtime.worker.server import UNKNOWN_LEG, Reply, Request

OUT_OF_REACH = "the client cannot reach the workers"

Asking = Callable[[Leg, bool], Request]
"""Makes a leg's request, with the leg itself or with its name alone."""


class Detour(Exception):
    """Says why the graph must do it."""


class DirectRoute:
    def __init__(
        self, rpc: ClusterRpc, lineage: LineageLog, device: Device, threads: int | None
    ) -> None:
        self._rpc, self._lineage = rpc, lineage
        self._settings = (device, threads)
        self._homes: list[str] = []
        self._endpoints = Endpoints(rpc)
        self._known_at: WeakKeyDictionary[Leg, set[str]] = WeakKeyDictionary()
        """The workers that have a leg already, and need only its name."""

    @property
    def usable(self) -> bool:
        """False while a worker is out of the client's reach."""
        return self._endpoints.dask_ports.are_open

    @usable.setter
    def usable(self, is_usable: bool) -> None:
        self._endpoints.dask_ports.are_open = is_usable

    def homes(self, count: int) -> list[str]:
        """The address of each of `count` workers."""
        self._rpc.check_connected()
        if len(homes := self._homes) < count or not self._endpoints.knows(homes):
            homes = self._rpc.homes(count)
            if not (homes and self._endpoints.reach(homes)):
                raise Detour("a worker is missing or silent" if self.usable else OUT_OF_REACH)
            self._homes = homes
        return homes

    def forget_homes(self) -> None:
        self._homes = []

    def forget_workers(self) -> None:
        self.forget_homes()
        self._endpoints.forget()

    def close(self) -> None:
        self._endpoints.close()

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
                self._lineage.dropped(address),
            )

        addresses = [homes[leg.stop.worker] for leg in legs]
        try:
            if lines := self._endpoints.take(addresses):
                replies = self._over_lines(legs, lines, request, homes)
                self._endpoints.give_back(addresses, lines)
            else:
                replies = self._over_handlers(legs, request, homes)
        except Detour as detour:
            self.forget_homes()
            raise Detour(str(detour)) from None
        except OSError as error:
            self.forget_workers()
            raise Detour(f"a worker was cut off ({error!r})") from None
        for leg in legs:
            values.update(zip(leg.returned, replies[leg], strict=True))

    def tracked(
        self, legs: Sequence[Leg], token: str, homes: list[str]
    ) -> AbstractContextManager[None]:
        """Shows the progress of these legs."""

        async def steps_left() -> int:
            workers = map(self._rpc.client.rpc, {homes[leg.stop.worker] for leg in legs})
            return sum(await asyncio.gather(*(x.mgdense_steps_left(token=token) for x in workers)))

        labels = (step.label for leg in legs for step in leg.job.steps)
        return tracked(labels, lambda: self._rpc.call_scheduler(steps_left))

    def _over_lines(
        self, legs: Sequence[Leg], lines: list[Connection], request: Asking, homes: list[str]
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
                if not (events := poller.poll(1e3 * self._rpc.poll)):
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
            rpc, address = self._rpc.client.rpc, homes[leg.stop.worker]
            async with asyncio.timeout(self._rpc.timeout):  # Dask's own wait may be longer
                rpc.reuse(address, await rpc.connect(address))
            for whole in (False, True):
                sent = await rpc(address).mgdense_run(request=pickle.dumps(request(leg, whole), 5))
                if sent is None:
                    raise ConnectionError(f"{address} has restarted")
                reply = pickle.loads(sent)
                if reply != UNKNOWN_LEG:
                    break
            return _checked(reply, address)

        pending = self._rpc.start(lambda: asyncio.gather(*map(call, legs)))
        try:
            while True:
                try:
                    return dict(zip(legs, pending.result(self._rpc.poll), strict=True))
                except TimeoutError:
                    if pending.done() and pending.exception():
                        raise
                    self._watch(homes)
        finally:
            pending.cancel()

    def _watch(self, homes: list[str]) -> None:
        self._rpc.check_network(self._rpc.status())
        if not self._rpc.call_scheduler(self._rpc.client.nthreads).keys() >= set(homes):
            raise Detour("a worker left during the call")


def _checked(reply: Reply, address: str) -> list[Any]:
    if isinstance(reply, str):
        raise Detour(f"{address} {reply}")
    return reply
