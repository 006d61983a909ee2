"""A blocking connection from a calling thread to a worker's thread that launches.

Dask's comms need an event loop at each end, and each hand-over between threads costs more than a
small call does. A line has the cluster's TLS, if it has any. Both ends then prove that they know a
secret which came over Dask's own channel, and only then is anything unpickled.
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
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from typing import Any

import numpy as np

from mgdense.runtime.protocol.keepalive import keep_alive

GREETING_SECONDS = 3.0
_PAUSE_SECONDS = 0.1
_LENGTH = struct.Struct("<Q")
_LEAST_UNCOPIED = 1 << 16

Watch = Callable[[], None]
"""Called whenever the socket has been idle for its timeout. It raises to end the wait."""


def _give_up() -> None:
    raise TimeoutError("the peer does not answer")


def _wait_on(error: TimeoutError, watch: Watch) -> None:
    if error.errno:  # the kernel has given the connection up
        raise error
    watch()


class Connection:
    def __init__(self, connection: socket.socket, timeout: float = math.inf) -> None:
        keep_alive(connection, timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.socket = connection
        self.close = weakref.finalize(self, connection.close)

    def send(self, message: Any, watch: Watch = _give_up) -> None:
        buffers: list[memoryview] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _LEAST_UNCOPIED:
                buffers.append(raw)
            return raw.nbytes < _LEAST_UNCOPIED

        body = pickle.dumps(message, 5, buffer_callback=is_in_band)
        sizes = [len(buffers), *map(len, buffers)]
        self.send_bytes(struct.pack(f"<{len(sizes)}Q", *sizes) + body, watch)
        for buffer in buffers:
            self._write(buffer, watch)

    def receive(self, watch: Watch = _give_up) -> Any:
        frame = memoryview(self._frame(None, watch))
        (count,) = _LENGTH.unpack_from(frame)
        buffers = [np.empty(n, np.uint8) for n in struct.unpack_from(f"<{count}Q", frame, 8)]
        for buffer in buffers:
            self._read(buffer.data, watch)
        return pickle.loads(frame[8 * (1 + count) :], buffers=buffers)

    def send_bytes(self, data: bytes, watch: Watch = _give_up) -> None:
        self._write(memoryview(_LENGTH.pack(len(data)) + data), watch)

    def recv_bytes(self, most: int) -> bytes:
        """With `send_bytes`, what the standard library's challenges need."""
        return bytes(self._frame(most, _give_up))

    def _frame(self, most: int | None, watch: Watch) -> bytearray:
        self._read(memoryview(header := bytearray(_LENGTH.size)), watch)
        (length,) = _LENGTH.unpack(header)
        if most is not None and length > most:
            raise ConnectionError("the peer's greeting is too long")
        self._read(memoryview(frame := bytearray(length)), watch)
        return frame

    def _write(self, data: memoryview, watch: Watch) -> None:
        while data:
            try:
                data = data[self.socket.send(data) :]
            except TimeoutError as error:
                _wait_on(error, watch)

    def _read(self, into: memoryview, watch: Watch) -> None:
        while into:
            try:
                count = self.socket.recv_into(into)
            except TimeoutError as error:
                _wait_on(error, watch)
                continue
            if not count:
                raise ConnectionError("the peer has hung up")
            into = into[count:]


def _greeted(
    line: Connection, secret: bytes, *challenges: Callable[[Any, bytes], None]
) -> Connection:
    try:
        for challenge in challenges:
            challenge(line, secret)
    except (AuthenticationError, AssertionError, OSError) as error:
        line.close()
        raise ConnectionError(f"the peer did not prove who it is: {error}") from error
    return line


def dial(
    host: str, port: int, secret: bytes, tls: ssl.SSLContext | None, timeout: float = math.inf
) -> Connection:
    """The line fails once its packets have been dropped for `timeout` seconds, or for Dask's."""
    connection = socket.create_connection((host, port), GREETING_SECONDS)
    line = Connection(tls.wrap_socket(connection) if tls else connection, timeout)
    return _greeted(line, secret, answer_challenge, deliver_challenge)


class Listener:
    """Answers each line's messages in a thread of that line's own."""

    def __init__(self, host: str, tls: ssl.SSLContext | None, answer: Callable[[Any], Any]) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, 0), family=family)
        self._tls, self._answer, self._closed = tls, answer, threading.Event()
        self._lines: weakref.WeakSet[Connection] = weakref.WeakSet()
        self.port: int = self._socket.getsockname()[1]
        self.secret = secrets.token_bytes(32)
        threading.Thread(target=self._accept, name="mgdense-listener", daemon=True).start()

    def _accept(self) -> None:
        with self._socket:
            while not self._closed.is_set():
                try:
                    connection, _ = self._socket.accept()
                except OSError:  # closed, or out of descriptors for now
                    self._closed.wait(_PAUSE_SECONDS)
                    continue
                serving = {"target": self._serve, "args": (connection,), "name": "mgdense-line"}
                threading.Thread(**serving, daemon=True).start()  # type: ignore[arg-type]

    def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError), connection:
            connection.settimeout(GREETING_SECONDS)
            tls = self._tls
            line = Connection(tls.wrap_socket(connection, server_side=True) if tls else connection)
            self._lines.add(_greeted(line, self.secret, deliver_challenge, answer_challenge))
            with line.socket:
                line.socket.settimeout(None)
                while True:
                    line.send(self._answer(line.receive()))

    def close(self) -> None:
        self._closed.set()
        for each in (self._socket, *(line.socket for line in self._lines)):
            with suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)  # wakes the thread that waits on it
