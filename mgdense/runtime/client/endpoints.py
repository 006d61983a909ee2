"""Finds out how the client can reach the workers: by lines, by their Dask ports, or not at all.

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

from distributed.comm.addressing import get_address_host

from mgdense.runtime.base import logger
from mgdense.runtime.client.cluster_rpc import ClusterRpc
from mgdense.runtime.protocol.connections import GREETING_SECONDS, Connection, dial

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 300.0


@dataclass
class _Endpoint:
    """The lines to a worker that has answered. One that takes none has no port."""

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
        self.direct_ports = Ports(self._have_lines, self._closed)
        self._count = 1
        """How many workers the calls use."""

    def knows(self, homes: Sequence[str]) -> bool:
        return self._endpoints.keys() >= {*homes}

    def reach(self, homes: Sequence[str]) -> bool:
        """Whether these workers, which are all that calls use, can be called."""
        self._count = len(homes)
        self._endpoints = {x: endpoint for x in homes if (endpoint := self._endpoints.get(x))}
        if self._handshake({*homes}.difference(self._endpoints)):
            self.dask_ports.found_blocked()
        return self.knows(homes)

    def take(self, addresses: Sequence[str]) -> list[Connection] | None:
        """A line to each that no other call is using. None if their Dask ports must serve."""
        lines: list[Connection] = []
        for address in addresses:
            if not (self.direct_ports.are_open and (line := self._line(address))):
                self.give_back(addresses, lines)
                return None
            lines.append(line)
        return lines

    def give_back(self, addresses: Sequence[str], lines: Sequence[Connection]) -> None:
        for address, line in zip(addresses, lines, strict=False):
            if endpoint := self._endpoints.get(address):
                endpoint.idle.append(line)

    def forget(self) -> None:
        """What cut one connection may have cut the idle ones too, and each would cost a wait."""
        self._endpoints = {}

    def close(self) -> None:
        self._closed.set()
        self.forget()

    def _handshake(self, addresses: Collection[str]) -> set[str]:
        """Asks for each worker's port and secret. Returns those that do not answer."""
        rpc, silent = self._rpc.client.rpc, {*addresses}

        async def handshake(address: str) -> None:
            with suppress(OSError):
                await rpc(address).identity()
                # A worker that has only just joined has no handler yet.
                if (endpoint := await rpc(address).mgdense_endpoint()) is not None:
                    self._endpoints[address] = _Endpoint(*endpoint)
                silent.remove(address)

        if addresses:
            handshakes = self._rpc.start(lambda: asyncio.gather(*map(handshake, addresses)))
            try:
                wait([handshakes], GREETING_SECONDS)
            finally:
                handshakes.cancel()  # or they would fill Dask's pool of connections
        return silent

    def _line(self, address: str) -> Connection | None:
        if (endpoint := self._endpoints.get(address)) is None or not endpoint.port:
            return None
        with suppress(IndexError):
            return endpoint.idle.pop()
        try:
            return self._dial(address, endpoint)
        except OSError as error:
            if self._handshake([address]):
                self.dask_ports.found_blocked()
                raise
            if self._endpoints.get(address, _Endpoint()).secret != endpoint.secret:
                raise  # it has restarted
            logger.info("calling %s through Dask, since no line reaches it: %s", address, error)
            self.direct_ports.found_blocked()
            return None

    def _dial(self, address: str, endpoint: _Endpoint) -> Connection:
        is_secure = address.startswith("tls://")
        tls = self._rpc.client.connection_args["ssl_context"] if is_secure else None
        host = get_address_host(address)
        line = dial(host, endpoint.port, endpoint.secret, tls, self._rpc.timeout)
        line.socket.settimeout(self._rpc.poll)
        return line

    def _are_answering(self) -> bool:
        rpc = self._rpc
        homes = rpc.call_scheduler(rpc.client.nthreads).keys() & rpc.ask("homes", count=self._count)
        return bool(homes) and not self._handshake(homes.difference(self._endpoints))

    def _have_lines(self) -> bool:
        for address, endpoint in [*self._endpoints.items()]:
            if endpoint.port and not endpoint.idle:
                endpoint.idle.append(self._dial(address, endpoint))
        return bool(self._endpoints)
