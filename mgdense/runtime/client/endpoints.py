"""Finds out how the client can reach the workers: by their direct ports, by Dask's, or not at all.

Only the call that first meets a blocked port waits for it. It is tried again in the background.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakMethod

from distributed.comm import get_address_host

from mgdense.runtime.base import logger
from mgdense.runtime.client.cluster_rpc import ClusterRpc
from mgdense.runtime.dask_internals import clients, servers
from mgdense.runtime.protocol.connections import HANDSHAKE_SECONDS, Connection, connect
from mgdense.runtime.worker.mesh import Endpoint

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 300.0


@dataclass
class _Endpoint:
    """A worker's direct port, which is 0 if it has none, and the idle connections to it."""

    port: int = 0
    secret: bytes = b""
    idle: list[Connection] = field(default_factory=list)


class Ports:
    """Whether the workers' ports of one kind let the client in."""

    def __init__(self, attempt: Callable[[], bool], closed: threading.Event) -> None:
        self.are_open = True
        self._attempt, self._closed = WeakMethod(attempt), closed
        self._lock = threading.Lock()

    def found_blocked(self) -> None:
        with self._lock:
            if self.are_open:
                self.are_open = False
                threading.Thread(target=self._retry, name="mgdense-retry", daemon=True).start()

    def _retry(self) -> None:
        """A stalled worker soon answers, and a blocked one never does, so the attempts back off."""
        pause = _FIRST_PAUSE_SECONDS
        while not self._closed.wait(pause) and (attempt := self._attempt()):
            with suppress(Exception):  # a client that closes or reconnects can raise anything
                if attempt():
                    self.are_open = True
                    return
            del attempt
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


class Endpoints:
    def __init__(self, rpc: ClusterRpc) -> None:
        self._rpc = rpc
        self._endpoints: dict[str, _Endpoint] = {}
        self._closed = threading.Event()
        self.dask_ports = Ports(self._are_answering, self._closed)
        self.direct_ports = Ports(self._can_connect, self._closed)
        self._homes: list[str] = []
        self._count = 1
        """How many workers the calls use."""

    def homes(self, count: int) -> list[str]:
        """The addresses of at least `count` slots' workers, or none if one cannot be called."""
        self._rpc.check_connected()
        if len(homes := self._homes) >= count and self._endpoints.keys() >= {*homes}:
            return homes
        if not (homes := self._rpc.homes(count)):
            return []
        self._count = count
        self._endpoints = {x: endpoint for x in homes if (endpoint := self._endpoints.get(x))}
        if self._handshake({*homes}.difference(self._endpoints)):
            self.dask_ports.found_blocked()
        if not self._endpoints.keys() >= {*homes}:
            return []
        self._homes = homes
        return homes

    def ports(self, homes: Sequence[str]) -> list[Endpoint]:
        """Each worker's direct port, for its peers. None at all if one has no such port."""
        found = [(get_address_host(x), self._endpoints.get(x, _Endpoint())) for x in homes]
        ports = [Endpoint(host, x.port, x.secret) for host, x in found]
        return ports if all(x.port for x in ports) else []

    def forget_homes(self) -> None:
        self._homes = []

    def take(self, addresses: Sequence[str]) -> list[Connection] | None:
        """An idle connection to each worker. None if the call must use their Dask ports."""
        connections: list[Connection] = []
        for address in addresses:
            if not (self.direct_ports.are_open and (connection := self._take_one(address))):
                self.give_back(addresses, connections)
                return None
            connections.append(connection)
        return connections

    def give_back(self, addresses: Sequence[str], connections: Sequence[Connection]) -> None:
        for address, connection in zip(addresses, connections, strict=False):
            if endpoint := self._endpoints.get(address):
                endpoint.idle.append(connection)

    def forget(self) -> None:
        """What cut one connection may have cut the idle ones too, and each would cost a wait."""
        self._homes, self._endpoints = [], {}

    def close(self) -> None:
        self._closed.set()
        self.forget()

    def _handshake(self, addresses: Collection[str]) -> set[str]:
        """Asks for each worker's port and secret. Returns those that do not answer."""
        silent = {*addresses}

        async def handshake(address: str) -> None:
            worker = servers.rpc(self._rpc.client, address)
            with suppress(OSError):
                await worker.identity()
                # A worker that has only just joined has no handler yet.
                if (endpoint := await worker.mgdense_endpoint()) is not None:
                    self._endpoints[address] = _Endpoint(*endpoint)
                silent.remove(address)

        if addresses:
            handshakes = self._rpc.start(lambda: asyncio.gather(*map(handshake, addresses)))
            try:
                wait([handshakes], HANDSHAKE_SECONDS)
            finally:
                handshakes.cancel()  # or they would fill Dask's pool of connections
        return silent

    def _take_one(self, address: str) -> Connection | None:
        if (endpoint := self._endpoints.get(address)) is None or not endpoint.port:
            return None
        with suppress(IndexError):
            return endpoint.idle.pop()
        try:
            return self._connect(address, endpoint)
        except OSError as error:
            if self._handshake([address]):
                self.dask_ports.found_blocked()
                raise
            if self._endpoints.get(address, _Endpoint()).secret != endpoint.secret:
                raise  # it has restarted
            logger.info(
                "calling %s through Dask, since its direct port is closed: %s", address, error
            )
            self.direct_ports.found_blocked()
            return None

    def _connect(self, address: str, endpoint: _Endpoint) -> Connection:
        tls = clients.tls_context(self._rpc.client) if address.startswith("tls://") else None
        host = get_address_host(address)
        connection = connect(host, endpoint.port, endpoint.secret, tls, self._rpc.timeout)
        connection.watch_every(self._rpc.poll)
        return connection

    def _are_answering(self) -> bool:
        homes = self._rpc.live_workers() & {*self._rpc.ask("homes", count=self._count)}
        return bool(homes) and not self._handshake(homes.difference(self._endpoints))

    def _can_connect(self) -> bool:
        for address, endpoint in [*self._endpoints.items()]:
            if endpoint.port and not endpoint.idle:
                endpoint.idle.append(self._connect(address, endpoint))
        return bool(self._endpoints)
