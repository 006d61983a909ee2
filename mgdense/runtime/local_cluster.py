"""Starts the cluster that `Context.local` owns. Everything listens on loopback only."""

from __future__ import annotations

import logging
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import LocalCluster
from distributed.deploy.cluster import Cluster as AnyCluster

from mgdense.backends.base import Device
from mgdense.errors import DeviceError
from mgdense.interrupts import interrupt_deferred
from mgdense.runtime.cluster import Cluster
from mgdense.runtime.connection import new_client

_NEEDS_GUARD = 'a script must start its cluster under `if __name__ == "__main__":`'
_LOOPBACK = "127.0.0.1"
# With Dask's own setting, glibc maps and unmaps each tile-sized temporary.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": 4 << 20, "MALLOC_TRIM_THRESHOLD_": 32 << 20}
_SHORT_RECORDS = {
    # It sees no kernel, and its history grows for a quarter of an hour.
    "distributed.worker.profile.enabled": False,
    # Each logged message keeps its tasks' arguments alive.
    "distributed.admin.low-level-log-length": 50,
}
_WORKER_VARIABLES = "distributed.nanny.pre-spawn-environ"


def start(
    device: Device,
    n_gpus: int,
    n_workers: int | None,
    threads: int | None,
    timeout: float,
    rmm_pool_size: int | float | str | None,
    options: dict[str, Any],
) -> Cluster:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        # This is a worker, importing the user's script.
        raise SystemExit(f"mgdense: {_NEEDS_GUARD}")
    options = {
        "host": _LOOPBACK,
        "dashboard_address": f"{_LOOPBACK}:0",
        "worker_dashboard_address": f"{_LOOPBACK}:0",
        "threads_per_worker": 1,
        "silence_logs": logging.ERROR,
        **options,
    }
    with ExitStack() as owned:
        with interrupt_deferred(), _start_environment(), _start_failures():
            if device == "cuda":
                from mgdense.runtime.cuda_cluster import cuda_cluster

                cluster = cuda_cluster(n_workers or n_gpus, n_gpus, rmm_pool_size, options)
            else:
                n_workers = n_workers or CPU_COUNT
                # BLAS rounds by its thread count, which so must not follow the number of workers.
                threads = threads or 1
                cluster = LocalCluster(n_workers=n_workers, **{"processes": True, **options})
            owned.callback(cluster.close)
        # A LocalCluster closes for good a worker that it finds restarting a second time.
        cluster._update_worker_status = partial(AnyCluster._update_worker_status, cluster)
        client = new_client(cluster)
        owned.callback(client.close)
        client.wait_for_workers(n_workers or n_gpus, timeout)
        runtime = Cluster(client, device, threads, timeout, on_close=lambda: closing.close())
        closing = owned.pop_all()
    return runtime


@contextmanager
def _start_failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceError(
            f"the workers did not start ({error}); see their messages above. "
            f"Note that {_NEEDS_GUARD}"
        ) from None


@contextmanager
def _start_environment() -> Iterator[None]:
    """Sets what UCX needs, and undoes what Dask sets here for its workers: OMP_NUM_THREADS=1."""
    # UCX binds every interface, but turns away connections from devices that it was not given.
    devices = os.environ.get("UCX_NET_DEVICES", "lo")
    ucx = {
        "UCX_NET_DEVICES": devices,
        "UCX_WARN_UNUSED_ENV_VARS": "n",
        "UCX_LOG_FILE": os.environ.get("UCX_LOG_FILE", "stderr"),
    }
    variables = {**dask.config.get(_WORKER_VARIABLES), **_MALLOC, **ucx}
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(ucx)  # its log would otherwise go to standard output
    try:
        with dask.config.set({_WORKER_VARIABLES: variables, **_SHORT_RECORDS}):
            yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
