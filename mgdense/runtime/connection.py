"""Connects to a cluster that someone else started."""

from __future__ import annotations

import os
import time
from contextlib import ExitStack

from distributed import Client

from mgdense.errors import DeviceError
from mgdense.runtime.graph import Graph

_MOST_CONNECT_SECONDS = 20


def connect(
    address: str | None,
    scheduler_file: str | os.PathLike[str] | None,
    device: str,
    threads: int | None,
    timeout: float,
) -> Graph:
    patience = min(timeout, _MOST_CONNECT_SECONDS)
    if scheduler_file is not None:
        scheduler_file, deadline = os.fspath(scheduler_file), time.monotonic() + patience
        while not os.path.exists(scheduler_file):  # Dask itself would wait for ever
            if time.monotonic() > deadline:
                raise FileNotFoundError(f"no scheduler file {scheduler_file} after {patience:g} s")
            time.sleep(0.1)
    try:
        client = Client(
            address, scheduler_file=scheduler_file, timeout=patience, set_as_default=False
        )
    except (OSError, ValueError) as error:
        raise DeviceError(
            f"cannot reach the scheduler {address or scheduler_file}: {error}"
        ) from error
    with ExitStack() as on_failure:
        on_failure.callback(client.close)
        runtime = Graph(client, device, threads, timeout, on_close=client.close)
        on_failure.pop_all()
    return runtime
