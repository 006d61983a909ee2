"""Starts the cluster that `Context.local` owns. Everything listens on loopback only."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

import dask
import numpy as np
from distributed import LocalCluster

from mgdense.backends.base import Device
from mgdense.backends.machine import host
from mgdense.backends.machine.detect import importing_main
from mgdense.errors import DeviceError
from mgdense.interrupts import interrupt_deferred
from mgdense.runtime.client.cluster import Cluster
from mgdense.runtime.dask_internals import clusters
from mgdense.runtime.dask_internals.early_environment import environment
from mgdense.runtime.launch.remote_cluster import new_client

_NEEDS_MAIN = 'a script must start its cluster under `if __name__ == "__main__":`'
_LOOPBACK = "127.0.0.1"
_RESTART_SECONDS = 10.0
# With Dask's own setting, glibc maps and unmaps each tile-sized temporary.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": 4 << 20, "MALLOC_TRIM_THRESHOLD_": 32 << 20}
_SHORT_RECORDS = {
    # The profiler sees no kernel, and its history grows for a quarter of an hour.
    "distributed.worker.profile.enabled": False,
    # Each logged message keeps its tasks' arguments alive.
    "distributed.admin.low-level-log-length": 50,
}
_WORKER_VARIABLES = "distributed.nanny.pre-spawn-environ"


def checked_visible(devices: Any) -> str | None:
    """The keyword `CUDA_VISIBLE_DEVICES`, in any of dask-cuda's forms, as the variable's text."""
    if devices is None:
        return None
    listed = devices.split(",") if isinstance(devices, str) else np.atleast_1d(devices).tolist()
    return ",".join(str(device).strip() for device in listed)


def start(
    device: Device,
    visible: str | None,
    n_workers: int | None,
    threads: int | None,
    timeout: float,
    rmm_pool_size: int | float | str | None,
    options: dict[str, Any],
) -> Cluster:
    if importing_main():
        raise SystemExit(f"mgdense: {_NEEDS_MAIN}")
    options = {
        "host": None if options.get("interface") else _LOOPBACK,
        "dashboard_address": f"{_LOOPBACK}:0",
        "worker_dashboard_address": f"{_LOOPBACK}:0",
        "threads_per_worker": 1,
        "silence_logs": logging.ERROR,
        **options,
    }
    with ExitStack() as owned:
        with interrupt_deferred(), _start_environment():
            try:
                _confine_ucx(options)
                if device == "cuda":
                    from mgdense.runtime.launch.cuda_cluster import cuda_cluster

                    cluster = cuda_cluster(visible, n_workers, rmm_pool_size, options)
                else:
                    # BLAS rounds by its thread count, so that must not depend on `n_workers`.
                    threads = threads or 1
                    cluster = _cpu_cluster(n_workers or clusters.CPU_COUNT, options)
            except DeviceError:
                raise
            except RuntimeError as error:
                raise DeviceError(f"the cluster did not start: {_cause(error)}") from error
            owned.callback(clusters.close, cluster, _RESTART_SECONDS)
        clusters.keep_restarting_workers(cluster)
        client = new_client(cluster)
        owned.callback(client.close)
        client.wait_for_workers(len(cluster.worker_spec), timeout)
        runtime = Cluster(client, device, threads, timeout, on_close=lambda: closing.close())
        closing = owned.pop_all()
    return runtime


def _confine_ucx(options: dict[str, Any]) -> None:
    """Binds UCX to loopback in this process, and in every worker that the cluster will start."""
    if find_spec("distributed_ucxx"):
        from mgdense.runtime.dask_internals import ucx_loopback

        given = options.get("preload") or dask.config.get("distributed.worker.preload")
        given = [given] if isinstance(given, str) else given
        options["preload"] = [*given, ucx_loopback.__name__]


def _cpu_cluster(n_workers: int, options: dict[str, Any]) -> LocalCluster:
    if not options.setdefault("processes", True) and not options.get("security"):
        # Dask's choice for workers in this process, inproc, cannot listen on an address.
        options["protocol"] = options["protocol"] or "tcp"
    clusters.stop_gpu_monitor_if_refused()
    if options["processes"]:
        options["config"] = {"distributed.diagnostics.nvml": False, **options.get("config", {})}
    if host.total_bytes() < clusters.MEMORY_LIMIT:  # Dask does not see a batch job's cgroup
        options.setdefault("memory_limit", host.total_bytes() // n_workers)
    return LocalCluster(n_workers=n_workers, **options)


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if clusters.is_silent_exit(error):
        return f"a worker ended as it started; see its messages above. Note that {_NEEDS_MAIN}"
    cause = f"{type(error).__name__}: {error}"
    if "ucx" in f"{type(error).__module__} {cause}".lower():
        settings = (f"{name}={x}" for name, x in os.environ.items() if name.startswith("UCX_"))
        cause += f". UCX ran with {' '.join(settings)}; change those, or pass protocol='tcp'"
    return cause


@contextmanager
def _start_environment() -> Iterator[None]:
    """Sets what UCX needs, and undoes what Dask sets here for its workers: OMP_NUM_THREADS=1."""
    ucx = {
        "UCX_WARN_UNUSED_ENV_VARS": "n",
        "UCX_LOG_FILE": os.environ.get("UCX_LOG_FILE", "stderr"),
    }
    variables = {**dask.config.get(_WORKER_VARIABLES), **_MALLOC, **ucx}
    # Here too, since UCX's log would otherwise go to standard output.
    with (
        environment(ucx, restoring=variables),
        dask.config.set({_WORKER_VARIABLES: variables, **_SHORT_RECORDS}),
    ):
        yield
