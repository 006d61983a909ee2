"""Keeps a firewall from forgetting an idle connection, and notices when packets are dropped."""

from __future__ import annotations

import math
import socket
from contextlib import suppress

import dask
from dask.utils import parse_timedelta


def keep_alive(connection: socket.socket, timeout: float = math.inf) -> None:
    """Sets what Dask does for its own sockets, but gives up after `timeout` if that is sooner."""
    seconds = min(timeout, parse_timedelta(dask.config.get("distributed.comm.timeouts.tcp")))
    with suppress(OSError):  # it is closed already, which its next use reports
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        for option, value in (
            (socket.TCP_KEEPIDLE, seconds / 4),
            (socket.TCP_KEEPINTVL, seconds / 15),
            (socket.TCP_USER_TIMEOUT, 1e3 * seconds),  # which also limits the unanswered probes
        ):
            connection.setsockopt(socket.IPPROTO_TCP, option, max(1, int(value)))
