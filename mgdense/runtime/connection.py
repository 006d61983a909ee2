"""Connects to a cluster that someone else started."""

from __future__ import annotations

import json
import os
import time
from contextlib import ExitStack
from pathlib import Path

from distributed import Client
from distributed.comm.addressing import get_address_host_port

from mgdense.errors import DeviceError, InvalidDataError
from mgdense.runtime.cluster import Cluster

_MOST_CONNECT_SECONDS = 20


def connect(
    address: str | None,
    scheduler_file: str | os.PathLike[str] | None,
    device: str,
    threads: int | None,
    timeout: float,
) -> Cluster:
    patience = min(timeout, _MOST_CONNECT_SECONDS)
    if scheduler_file is not None:
        address = _address_in(Path(scheduler_file), patience)
    try:
        # A client that fails on these is left half built, and hangs the process at exit.
        get_address_host_port(str(address))
    except ValueError:
        raise InvalidDataError(f"{address!r} is not an address like tcp://host:8786") from None
    try:
        client = Client(address, timeout=patience, set_as_default=False)
    except OSError as error:
        raise DeviceError(f"cannot reach the scheduler {address}: {error}") from error
    with ExitStack() as on_failure:
        on_failure.callback(client.close)
        runtime = Cluster(client, device, threads, timeout, on_close=client.close)
        on_failure.pop_all()
    return runtime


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
