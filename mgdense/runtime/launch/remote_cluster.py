"""Connects to a cluster that someone else started."""

from __future__ import annotations

import asyncio
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from distributed import Client, Security
from distributed.comm import connect as open_comm
from distributed.comm import get_address_host_port

from mgdense.errors import DeviceError, InvalidDataError
from mgdense.runtime.client.cluster import Cluster
from mgdense.runtime.dask_internals import graphs

_MOST_CONNECT_SECONDS = 20


def connect(
    address: str | None,
    scheduler_file: str | os.PathLike[str] | None,
    device: str,
    threads: int | None,
    timeout: float,
    n_workers: int,
    tls_files: tuple[Any, Any, Any],
) -> Cluster:
    patience = min(timeout, _MOST_CONNECT_SECONDS)
    if scheduler_file is not None:
        address = _address_in(Path(scheduler_file), patience)
    try:
        # A client that fails on these is left half built, and hangs the process at exit.
        get_address_host_port(str(address))
    except ValueError:
        raise InvalidDataError(f"{address!r} is not an address like tcp://host:8786") from None
    security = _security(str(address), *tls_files)
    try:
        if not str(address).startswith("ucx"):
            with ThreadPoolExecutor(1) as thread:  # this one may run an event loop already
                thread.submit(
                    asyncio.run, _try_handshake(str(address), security, patience)
                ).result()
        client = new_client(address, timeout=patience, security=security)
    except OSError as error:
        reason = str(error.__cause__ or error) or f"no answer in {patience:g} s"
        raise DeviceError(f"cannot reach the scheduler {address}: {reason}") from error
    with ExitStack() as on_failure:
        on_failure.callback(client.close)
        runtime = Cluster(client, device, threads, timeout, client.close, n_workers)
        on_failure.pop_all()
    return runtime


async def _try_handshake(address: str, security: Security, patience: float) -> None:
    """A client would wait for ever for a server that accepts and then says nothing."""
    async with asyncio.timeout(patience + 1):
        comm = await open_comm(address, patience, **security.get_connection_args("client"))
        await comm.close()


def new_client(address: Any, **options: Any) -> Client:
    """It is Dask's default only where there is none, so that `X.to_dask()` can be computed."""
    return Client(address, set_as_default=graphs.default_scheduler() is None, **options)


def _security(address: str, ca_file: Any, cert: Any, key: Any) -> Security:
    """Files that are not given come from Dask's configuration."""
    named = {"tls_ca_file": ca_file, "tls_client_cert": cert, "tls_client_key": key}
    given = {name: str(Path(path).resolve(strict=True)) for name, path in named.items() if path}
    if given and not address.startswith("tls://"):
        raise InvalidDataError(f"TLS files were given, but {address} does not start with tls://")
    security = Security(**given)
    if address.startswith("tls://"):
        if not (security.tls_ca_file and security.tls_client_cert):  # type: ignore[attr-defined]
            raise InvalidDataError(
                f"{address} needs a certificate", "give {tls_ca_file}, {tls_cert} and {tls_key}"
            )
        try:
            security.get_connection_args("client")
        except OSError as error:
            raise InvalidDataError(
                f"the TLS files are not a PEM certificate and its key: {error}"
            ) from None
    return security


def _address_in(path: Path, patience: float) -> str:
    deadline = time.monotonic() + patience
    while not (path.exists() and path.stat().st_size):  # a batch job's scheduler may be starting
        if time.monotonic() > deadline:
            raise FileNotFoundError(f"no scheduler file {path} after {patience:g} s")
        time.sleep(0.1)
    try:
        return str(json.loads(path.read_bytes())["address"])
    except (ValueError, KeyError, TypeError):
        raise InvalidDataError(
            f"{path} is not a scheduler file; `dask scheduler --scheduler-file` writes one"
        ) from None
