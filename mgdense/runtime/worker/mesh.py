"""The blocking connections over which workers exchange a loop's small values.

They go to the direct ports, with the handshake and the TLS of a client's connection. Each carries
messages one way, so that a second thread can send while the loop's own thread receives.
"""

from __future__ import annotations

import ssl
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from mgdense.runtime.protocol.connections import Connection, Handover, Watch, connect

_POLL_SECONDS = 0.1
_BUFFERED_BYTES = 32 << 10
"""Sockets hold a message of this size, so two workers that send at once cannot block each other."""


class PeerLost(Exception):
    """Stands for a connection's `OSError`, which must not be taken for a step's."""

    is_silent = False
    """Whether a new connection got no answer, which suggests a firewall."""


class Endpoint(NamedTuple):
    host: str
    port: int
    secret: bytes


class Mesh:
    """One worker's connections for one loop at a time. After a failure it is not used again."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._outgoing: dict[int, Connection] = {}
        self._incoming: dict[int, Connection] = {}
        self._arrived = threading.Condition()

    def accept(self, sender: int, connection: Connection) -> None:
        connection.socket.settimeout(_POLL_SECONDS)
        with self._arrived:
            self._incoming[sender] = connection
            self._arrived.notify()

    def begin(
        self,
        own: int,
        peers: Sequence[Endpoint],
        tls: ssl.SSLContext | None,
        timeout: float,
        watch: Watch,
    ) -> None:
        self._own, self._peers, self._tls, self._timeout = own, peers, tls, timeout
        self._watch = watch

    def swap(self, sent: Mapping[int, Any], senders: Sequence[int]) -> list[Any]:
        try:
            return self._swap(sent, senders)
        except OSError as error:
            self.close()
            raise PeerLost(repr(error)) from None

    def _swap(self, sent: Mapping[int, Any], senders: Sequence[int]) -> list[Any]:
        large = {}
        for peer, message in sent.items():
            connection = self._outgoing.get(peer) or self._connect(peer)
            if sum([array.nbytes for array in message[1]]) > _BUFFERED_BYTES:
                large[connection] = message
            else:
                connection.send(message, self._watch)
        if not large:
            return [*map(self._receive, senders)]
        with ThreadPoolExecutor(len(large), "mgdense-mesh") as threads:
            sending = [threads.submit(x.send, message, self._watch) for x, message in large.items()]
            try:
                received = [*map(self._receive, senders)]
            except BaseException:
                self.close()  # which ends the sends
                raise
        for each in sending:
            each.result()
        return received

    def _connect(self, peer: int) -> Connection:
        try:
            connection = connect(*self._peers[peer], self._tls, self._timeout)
        except TimeoutError:
            (lost := PeerLost("no answer")).is_silent = True
            raise lost from None
        connection.socket.settimeout(_POLL_SECONDS)
        connection.send(Handover((self._name, self._own)), self._watch)
        self._outgoing[peer] = connection
        return connection

    def _receive(self, sender: int) -> Any:
        while sender not in self._incoming:
            self._watch()
            with self._arrived:
                self._arrived.wait_for(lambda: sender in self._incoming, _POLL_SECONDS)
        return self._incoming[sender].receive(self._watch)

    def close(self) -> None:
        for connection in (*self._outgoing.values(), *self._incoming.values()):
            connection.close()
