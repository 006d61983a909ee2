"""Importing this makes a UCX listener on a loopback address refuse other hosts.

distributed-ucxx ignores the address, and binds every interface. UCX has no authentication, so
whoever reaches the port can run code. Workers import this as a preload, before they listen.
"""

from __future__ import annotations

import os
import socket
from ipaddress import ip_address
from typing import Any

import psutil
from distributed.comm.registry import backends
from distributed.utils import ensure_ip
from distributed_ucxx.ucxx import (
    UCXXBackend,
    UCXXBackendLegacyPrefix,
    UCXXListener,
    UCXXListenerLegacyPrefix,
)

from mgdense.runtime.dask_internals.early_environment import environment

_DEVICE = "lo"


class _Listener(UCXXListener):  # type: ignore[misc]
    async def start(self) -> None:
        if not (self.ip and ip_address(ensure_ip(self.ip)).is_loopback):
            await super().start()
            return
        # A process's first listener starts UCX, which opens a further port on each of its devices.
        with environment({"UCX_NET_DEVICES": _DEVICE}):
            await super().start()
        try:
            _bind_to_loopback(self.port)
        except PermissionError:  # before Linux 5.7. UCX itself refuses devices that it lacks
            import ucxx

            if ucxx.get_config()["NET_DEVICES"] != _DEVICE:
                self.stop()
                raise


def _bind_to_loopback(port: int) -> None:
    for found in psutil.Process().net_connections("tcp"):
        if found.status == psutil.CONN_LISTEN and found.laddr.port == port:
            with socket.socket(fileno=os.dup(found.fd)) as listening:
                listening.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _DEVICE.encode())


class _UcxxListener(_Listener, UCXXListenerLegacyPrefix):  # type: ignore[misc]
    """For addresses that start with ucxx://."""


class _Backend(UCXXBackend):  # type: ignore[misc]
    listener: type[_Listener] = _Listener

    def get_listener(self, *args: Any, **kwargs: Any) -> _Listener:
        return self.listener(*args, **kwargs)


class _UcxxBackend(_Backend, UCXXBackendLegacyPrefix):  # type: ignore[misc]
    listener = _UcxxListener


backends.update(ucx=_Backend(), ucxx=_UcxxBackend())
