"""Edits what dask-cuda prepares for each worker, which it sizes by one GPU for all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from dask_cuda import LocalCUDACluster, cli, worker_common
from dask_cuda.plugins import CPUAffinity, RMMSetup
from dask_cuda.utils import get_cpu_affinity


def set_sizes(options: dict[str, Any], assignment: Any) -> None:
    """Puts an `Assignment`'s sizes in a worker's options, with the cores near its GPU."""
    card, _, pool, maximum_pool, spill_limit = assignment
    for plugin in options["plugins"]:
        if isinstance(plugin, CPUAffinity):
            plugin.cores = get_cpu_affinity(card.index)
        elif isinstance(plugin, RMMSetup):
            plugin.initial_pool_size, plugin.maximum_pool_size = pool, maximum_pool
    if isinstance(store := options.get("data"), tuple):
        options["data"] = (store[0], store[1] | {"device_memory_limit": spill_limit})


def answering_for_nvml(has_memory: Mapping[int, bool]) -> AbstractContextManager[Any]:
    """Says which GPUs have memory of their own. NVML refuses to tell of a MIG slice's parent."""
    return patch.object(worker_common, "has_device_memory_resource", has_memory.__getitem__)


def new_worker_options(cluster: Any, gpu: int, has_memory: bool) -> dict[str, Any]:
    """dask-cuda's options for a new worker on this GPU, but with the user's own `env`."""
    # dask-cuda takes the first of these that is no worker's name, and no name is a text of digits.
    cluster.cuda_visible_devices = [str(gpu)]
    with answering_for_nvml({gpu: has_memory}):
        (spec,) = LocalCUDACluster.new_worker_spec(cluster).values()
    return {**spec["options"], "env": dict(cluster.new_spec["options"].get("env", {}))}


def worker_settings(cuda_worker: Any) -> list[tuple[dict[str, str], dict[str, Any]]]:
    """The environment and options of each worker of a `CUDAWorker`, to edit before it starts."""
    return [(nanny.env, nanny.worker_kwargs) for nanny in cuda_worker.nannies]


def run_worker_command(make_workers: Callable[..., Any]) -> None:
    """Runs `dask cuda worker`, with `make_workers` in place of `CUDAWorker`."""
    cli.CUDAWorker = make_workers
    cli.worker()
