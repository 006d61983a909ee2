"""What a client asks each worker about its memory."""

from __future__ import annotations

import shutil
from dataclasses import replace
from typing import Any, cast

from mgdense.backends.base import Device, WorkerInfo
from mgdense.backends.machine import host
from mgdense.runtime.base import Location
from mgdense.runtime.dask_internals import stores, workers
from mgdense.runtime.execution import host_memory
from mgdense.runtime.protocol.keys import Key
from mgdense.runtime.worker import memory_limit
from mgdense.runtime.worker.plugin import worker_backend


def worker_info(device: Device, dask_worker: Any) -> WorkerInfo:
    info, limit = worker_backend(device, None).info(), workers.memory_limit(dask_worker)
    if device == "cpu" and limit:
        info = replace(info, memory=min(info.memory, limit))
    return replace(info, on_disk=stores.bytes_on_disk(dask_worker))


def host_room(dask_worker: Any) -> int:
    """For blocks that do not fit on the worker's GPU, with those that are there already."""
    pinned = worker_backend("cuda", None).info().in_host or 0
    return max(0, host_memory.worker_room(dask_worker) + pinned)


def step_room(dask_worker: Any) -> int:
    """What one step of a CPU worker could hold, with all else on disk."""
    return int(workers.extensions(dask_worker)[memory_limit.NAME].room())


def pool_and_gpu_bytes() -> tuple[int, int]:
    gpu = cast(Any, worker_backend("cuda", None))
    return gpu.limit, gpu.total


def spill_room(dask_worker: Any) -> int:
    """The most that a worker could put in its host memory and on its disk."""
    limit = workers.memory_limit(dask_worker) or host.total_bytes()
    return int(limit + shutil.disk_usage(dask_worker.local_directory).free)


def locations(keys: list[Key], dask_worker: Any) -> dict[Key, Location]:
    """Where a GPU worker has those of the blocks that it has."""
    gpu = cast(Any, worker_backend("cuda", None))
    found = dict.fromkeys(stores.keys_in_host_memory(dask_worker), Location.HOST)
    found |= dict.fromkeys(stores.keys_on_disk(dask_worker), Location.DISK)
    for key in keys:
        if key not in found and (block := dask_worker.data.get(key)) is not None:
            found[key] = Location.HOST if gpu.in_host(block) else Location.GPU
    return {key: found[key] for key in keys if key in found}
