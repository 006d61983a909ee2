"""A blocking connection from a calling thread to the worker's thread that launches kernels.

Dask's comms need an event loop at each end, and each hand-over between threads costs more than a
small call does. A connection uses the cluster's TLS, if it has any. In a handshake, both ends prove
that they know a secret which came over Dask's own channel. Only then is anything unpickled.
"""

from __future__ import annotations

import math
import pickle
import secrets
import socket
import ssl
import struct
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.utils import parse_timedelta

HANDSHAKE_SECONDS = 3.0
_PAUSE_SECONDS = 0.1
_LENGTH = struct.Struct("<Q")
_LEAST_UNCOPIED = 1 << 16

Watch = Callable[[], None]
"""Called whenever the socket has been idle for its timeout. It raises to end the wait."""


def _raise_timeout() -> None:
    raise TimeoutError("the peer does not answer")


def _transfer(move: Callable[[memoryview], int], data: memoryview, watch: Watch) -> None:
    """Calls a socket's `send` or `recv_into` until all of `data` is done."""
    while data:
        data = data[_some(move, data, watch) :]


def _some(move: Callable[[memoryview], int], data: memoryview, watch: Watch) -> int:
    while True:
        try:
            if not (count := move(data)):
                raise ConnectionError("the peer has closed the connection")
            return count
        except BlockingIOError:
            watch()
        except TimeoutError as error:
            if error.errno:  # the kernel has given the connection up
                raise
            watch()


def keep_alive(sock: socket.socket, timeout: float = math.inf) -> None:
    """Keeps a firewall from forgetting an idle connection, and notices when packets are dropped.

    It sets what Dask does for its own sockets, but gives up after `timeout` if that is sooner.
    """
    seconds = min(timeout, parse_timedelta(dask.config.get("distributed.comm.timeouts.tcp")))
    with suppress(OSError):  # it is closed already, which its next use reports
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        for option, value in (
            (socket.TCP_KEEPIDLE, seconds / 4),
            (socket.TCP_KEEPINTVL, seconds / 15),
            (socket.TCP_USER_TIMEOUT, 1e3 * seconds),  # which also limits the unanswered probes
        ):
            sock.setsockopt(socket.IPPROTO_TCP, option, max(1, int(value)))


def encoded(message: Any) -> list[memoryview]:
    """A frame with the pickle, and then its large arrays, which are not copied."""
    buffers: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= _LEAST_UNCOPIED:
            buffers.append(raw)
        return raw.nbytes < _LEAST_UNCOPIED

    body = pickle.dumps(message, 5, buffer_callback=is_in_band)
    sizes = [8 * (1 + len(buffers)) + len(body), len(buffers), *map(len, buffers)]
    return [memoryview(struct.pack(f"<{len(sizes)}Q", *sizes) + body), *buffers]


class Connection:
    def __init__(self, sock: socket.socket, timeout: float = math.inf) -> None:
        keep_alive(sock, timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.socket = sock
        self.close = weakref.finalize(self, sock.close)
        # A small message then takes one system call, and not one more for its length.
        self._buffer = memoryview(bytearray(_LEAST_UNCOPIED))
        self._unread = self._buffer[:0]

    def watch_every(self, seconds: float) -> None:
        """As a socket's timeout, which without TLS the kernel can keep with no call of `poll`."""
        is_plain, period = type(self.socket) is socket.socket, divmod(int(1e6 * seconds), 10**6)
        self.socket.settimeout(None if is_plain else seconds)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO) if is_plain else ():
            self.socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *period))

    def send(self, message: Any, watch: Watch = _raise_timeout) -> None:
        self.send_encoded(encoded(message), watch)

    def send_encoded(self, parts: list[memoryview], watch: Watch) -> None:
        for part in parts:
            _transfer(self.socket.send, part, watch)

    def receive(self, watch: Watch = _raise_timeout) -> Any:
        frame = memoryview(self._frame(None, watch))
        (count,) = _LENGTH.unpack_from(frame)
        buffers = [np.empty(n, np.uint8) for n in struct.unpack_from(f"<{count}Q", frame, 8)]
        for buffer in buffers:
            self._fill(buffer.data, watch)
        return pickle.loads(frame[8 * (1 + count) :], buffers=buffers)

    def send_bytes(self, data: bytes) -> None:
        _transfer(self.socket.send, memoryview(_LENGTH.pack(len(data)) + data), _raise_timeout)

    def recv_bytes(self, most: int) -> bytes:
        """The standard library's challenges call this and `send_bytes`."""
        return bytes(self._frame(most, _raise_timeout))

    def _frame(self, most: int | None, watch: Watch) -> bytearray:
        if not self._unread:
            self._unread = self._buffer[: _some(self.socket.recv_into, self._buffer, watch)]
        self._fill(memoryview(header := bytearray(_LENGTH.size)), watch)
        (length,) = _LENGTH.unpack(header)
        if most is not None and length > most:
            raise ConnectionError("the peer's handshake is too long")
        self._fill(memoryview(frame := bytearray(length)), watch)
        return frame

    def _fill(self, data: memoryview, watch: Watch) -> None:
        count = min(len(data), len(self._unread))
        data[:count], self._unread = self._unread[:count], self._unread[count:]
        if count < len(data):
            _transfer(self.socket.recv_into, data[count:], watch)


def _handshake(
    connection: Connection, secret: bytes, *challenges: Callable[..., None]
) -> Connection:
    try:
        for challenge in challenges:
            challenge(connection, secret)
    except (AuthenticationError, AssertionError, OSError) as error:
        connection.close()
        raise ConnectionError(f"the peer did not prove who it is: {error}") from error
    return connection


def connect(
    host: str, port: int, secret: bytes, tls: ssl.SSLContext | None, timeout: float = math.inf
) -> Connection:
    """It fails once its packets have been dropped for `timeout` seconds, or for Dask's timeout."""
    sock = socket.create_connection((host, port), HANDSHAKE_SECONDS)
    connection = Connection(tls.wrap_socket(sock) if tls else sock, timeout)
    return _handshake(connection, secret, answer_challenge, deliver_challenge)


class Handover(NamedTuple):
    """A first message that asks for no answers. The connection goes to whoever `to` names."""

    to: Any


class Listener:
    """Answers each connection's messages in a thread of its own."""

    def __init__(
        self,
        host: str,
        tls: ssl.SSLContext | None,
        answer: Callable[[Any], Any],
        take: Callable[[Any, Connection], None] = lambda *_: None,
    ) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, 0), family=family)
        self._tls, self._answer, self._take, self._closed = tls, answer, take, threading.Event()
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self.port: int = self._socket.getsockname()[1]
        self.secret = secrets.token_bytes(32)
        threading.Thread(target=self._accept, name="mgdense-listener", daemon=True).start()

    def _accept(self) -> None:
        with self._socket:
            while not self._closed.is_set():
                try:
                    sock, _ = self._socket.accept()
                except OSError:  # closed, or out of descriptors for now
                    self._closed.wait(_PAUSE_SECONDS)
                    continue
                serve = partial(self._serve, sock)
                threading.Thread(target=serve, name="mgdense-connection", daemon=True).start()

    def _serve(self, sock: socket.socket) -> None:
        with suppress(OSError), ExitStack() as stack:
            stack.enter_context(sock).settimeout(HANDSHAKE_SECONDS)
            tls = self._tls
            connection = Connection(tls.wrap_socket(sock, server_side=True) if tls else sock)
            self._connections.add(
                _handshake(connection, self.secret, deliver_challenge, answer_challenge)
            )
            stack.enter_context(connection.socket).settimeout(None)
            while type(message := connection.receive()) is not Handover:
                reply = self._answer(message)
                del message  # or an idle connection would hold its last request and reply
                connection.send(reply)
                del reply
            stack.pop_all()
            self._take(message.to, connection)

    def close(self) -> None:
        self._closed.set()
        for each in (self._socket, *(connection.socket for connection in self._connections)):
            with suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)  # wakes the thread that waits on it
