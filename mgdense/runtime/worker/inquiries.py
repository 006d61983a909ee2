"""What a client asks each worker about its memory."""

from __future__ import annotations

import shutil
from dataclasses import replace
from typing import Any, cast

from mgdense.backends.base import Device, WorkerInfo
from mgdense.backends.machine import host
from mgdense.runtime.base import IN_HOST, ON_DISK, ON_GPU, Tier
from mgdense.runtime.execution import host_memory
from mgdense.runtime.protocol.keys import Key
from mgdense.runtime.worker import memory_limit
from mgdense.runtime.worker.plugin import worker_backend


def worker_info(device: Device, dask_worker: Any) -> WorkerInfo:
    info, limit = worker_backend(device, None).info(), dask_worker.memory_manager.memory_limit
    if device == "cpu" and limit:
        info = replace(info, memory=min(info.memory, limit))
    tasks = dask_worker.state.tasks
    spilled = (tasks[key].nbytes or 0 for key in _on_disk(dask_worker.data) if key in tasks)
    return replace(info, on_disk=sum(spilled))


def _on_disk(data: Any) -> list[Any]:
    return [*(getattr(data, "disk", None) or ())]


def host_room(dask_worker: Any) -> int:
    """For blocks that do not fit on the worker's GPU, with those that are there already."""
    pinned = worker_backend("cuda", None).info().in_host or 0
    return max(0, host_memory.worker_room(dask_worker) + pinned)


def step_room(dask_worker: Any) -> int:
    """What one step of a CPU worker could hold, with all else on disk."""
    return int(dask_worker.extensions[memory_limit.NAME].room())


def pool_and_gpu_bytes() -> tuple[int, int]:
    gpu = cast(Any, worker_backend("cuda", None))
    return gpu.limit, gpu.total


def spill_room(dask_worker: Any) -> int:
    """The most that a worker could put in its host memory and on its disk."""
    limit = dask_worker.memory_manager.memory_limit or host.total_bytes()
    return int(limit + shutil.disk_usage(dask_worker.local_directory).free)


def whereabouts(keys: list[Key], dask_worker: Any) -> dict[Key, Tier]:
    """Of those blocks that a GPU worker has."""
    data, gpu = dask_worker.data, cast(Any, worker_backend("cuda", None))
    tiers = dict.fromkeys(getattr(data, "host", ()), IN_HOST) | dict.fromkeys(
        _on_disk(data), ON_DISK
    )
    for key in keys:
        if key not in tiers and (block := data.get(key)) is not None:
            tiers[key] = IN_HOST if gpu.in_host(block) else ON_GPU
    return {key: tiers[key] for key in keys if key in tiers}
