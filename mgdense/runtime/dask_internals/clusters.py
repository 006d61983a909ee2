"""Corrects how a local cluster starts and stops."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from dask import system as dask_system
from distributed import Status, system
from distributed.deploy.cluster import Cluster
from distributed.diagnostics import nvml

from mgdense.runtime.dask_internals.servers import call_later

CPU_COUNT, MEMORY_LIMIT = dask_system.CPU_COUNT, system.MEMORY_LIMIT
"""The cores and bytes that Dask divides among a local cluster's workers."""


def stop_gpu_monitor_if_refused() -> None:
    """The monitor asks about the first GPU, and NVML describes none that is in MIG mode.

    The error would stop a scheduler, a nanny or a worker as it starts.
    """
    if nvml.device_get_count():
        import pynvml

        try:
            nvml.one_time()
        except pynvml.NVMLError:
            # Dask reads its setting only once, and GPU workers would inherit it.
            nvml.NVML_STATE = nvml.NVMLState.DISABLED_CONFIG


def keep_restarting_workers(cluster: Any) -> None:
    """A LocalCluster would close for good a worker that it finds restarting a second time."""
    cluster._update_worker_status = partial(Cluster._update_worker_status, cluster)


def is_silent_exit(error: BaseException) -> bool:
    """Whether this is Dask's error for a worker process that ended with no exception."""
    said = re.fullmatch(r"|.*failed to start( worker process|\.)?", str(error))
    return isinstance(error, AssertionError | RuntimeError) and bool(said)


def close(cluster: Any, patience: float) -> None:
    """A nanny whose worker died as it started may miss the next one's start, and wait for ever."""

    def stop_waiting() -> None:
        for nanny in cluster.workers.values():
            if (process := getattr(nanny, "process", None)) and process.status is Status.starting:
                process.status = Status.running
                process.running.set()

    if cluster.status is Status.running:
        call_later(cluster, patience, stop_waiting)
    cluster.close()
