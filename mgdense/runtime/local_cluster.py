"""Starts the cluster that `Context.local` owns. Everything listens on loopback only."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

from mgdense.backends.base import Device
from mgdense.runtime.graph import Graph

_LOOPBACK = "127.0.0.1"


def start(
    device: Device,
    n_gpus: int,
    n_workers: int | None,
    threads: int | None,
    timeout: float,
    rmm_pool_size: int | float | str | None,
    options: dict[str, Any],
) -> Graph:
    options = {
        "host": _LOOPBACK,
        "dashboard_address": f"{_LOOPBACK}:0",
        "worker_dashboard_address": f"{_LOOPBACK}:0",
        "threads_per_worker": 1,
        "silence_logs": logging.ERROR,
        **options,
    }
    with ExitStack() as owned:
        with _environment_restored():
            if device == "cuda":
                from mgdense.runtime.cuda_cluster import cuda_cluster

                cluster = cuda_cluster(n_workers or n_gpus, n_gpus, rmm_pool_size, options)
            else:
                n_workers = n_workers or CPU_COUNT
                threads = threads or max(1, CPU_COUNT // n_workers)
                cluster = LocalCluster(n_workers=n_workers, **{"processes": True, **options})
        owned.callback(cluster.close)
        client = Client(cluster, set_as_default=False)
        owned.callback(client.close)
        client.wait_for_workers(n_workers or n_gpus, timeout)
        runtime = Graph(client, device, threads, timeout, on_close=lambda: closing.close())
        closing = owned.pop_all()
    return runtime


@contextmanager
def _environment_restored() -> Iterator[None]:
    """Dask sets its workers' variables, such as OMP_NUM_THREADS=1, in this process too."""
    before = {
        name: os.environ.get(name)
        for name in dask.config.get("distributed.nanny.pre-spawn-environ")
    }
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
