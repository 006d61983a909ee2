"""The blocking connections over which workers exchange a loop's small values.

They go to the direct ports, with the handshake and the TLS of a client's connection. Each carries
messages one way, so that a second thread can send while the loop's own thread receives.
"""

from __future__ import annotations

import socket
import ssl
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from mgdense.runtime.protocol.connections import Connection, Handover, Watch, connect, encoded

_POLL_SECONDS = 0.1


class PeerLost(Exception):
    """Stands for a connection's `OSError`, which must not be taken for a step's."""

    is_silent = False
    """Whether a new connection got no answer, which suggests a firewall."""


class Endpoint(NamedTuple):
    host: str
    port: int
    secret: bytes


class Mesh:
    """One slot's connections for one loop at a time. After a failure it is not used again."""

    def __init__(self, name: str, own: int) -> None:
        self._name, self._own = name, own
        self._outgoing: dict[int, tuple[Connection, int]] = {}
        """Each with the most bytes that it takes without waiting for the receiver."""
        self._sender = ThreadPoolExecutor(sys.maxsize, "mgdense-mesh")
        self._incoming: dict[int, Connection] = {}
        self._arrived = threading.Condition()

    def accept(self, sender: int, connection: Connection) -> None:
        connection.watch_every(_POLL_SECONDS)
        with self._arrived:
            self._incoming[sender] = connection
            self._arrived.notify()

    def begin(
        self, peers: Sequence[Endpoint], tls: ssl.SSLContext | None, timeout: float, watch: Watch
    ) -> None:
        self._peers, self._tls, self._timeout, self._watch = peers, tls, timeout, watch

    def swap(self, sent: Sequence[tuple[Any, list[int]]], senders: Sequence[int]) -> list[Any]:
        """If a message is more than a socket holds, two workers that only sent would both wait."""
        sending = []
        try:
            for message, receivers in sent:
                nbytes = sum(map(len, parts := encoded(message)))
                for peer in receivers:
                    connection, room = self._outgoing.get(peer) or self._connect(peer)
                    if nbytes <= room:
                        connection.send_encoded(parts, self._watch)
                    else:
                        sending += [
                            self._sender.submit(connection.send_encoded, parts, self._watch)
                        ]
            received = [*map(self._receive, senders)]
            for each in sending:
                each.result()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise PeerLost(repr(error)) from None
            raise
        return received

    def _connect(self, peer: int) -> tuple[Connection, int]:
        try:
            connection = connect(*self._peers[peer], self._tls, self._timeout)
        except TimeoutError:
            (lost := PeerLost("no answer")).is_silent = True
            raise lost from None
        connection.watch_every(_POLL_SECONDS)
        connection.send(Handover((self._name, peer, self._own)), self._watch)
        # Half of the buffer is the kernel's own, and the last message may still be in the rest.
        room = connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 4
        self._outgoing[peer] = connection, room
        return connection, room

    def _receive(self, sender: int) -> Any:
        while sender not in self._incoming:
            self._watch()
            with self._arrived:
                self._arrived.wait_for(lambda: sender in self._incoming, _POLL_SECONDS)
        return self._incoming[sender].receive(self._watch)

    def close(self) -> None:
        for connection in (*(x for x, _ in self._outgoing.values()), *self._incoming.values()):
            connection.close()
