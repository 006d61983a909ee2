"""`python -m mgdense.runtime.cuda_workers` is `dask cuda worker`, with each worker's own sizes.

On several GPUs, dask-cuda gives a worker the cores and the spilling limit of another card, and
takes a pool's fraction of GPU 0.
"""

from __future__ import annotations

import inspect
import os
from typing import Any

from dask_cuda import CUDAWorker

from mgdense.backends.machine.detect import VISIBLE
from mgdense.errors import DeviceError
from mgdense.runtime.dask_internals import clusters, cuda_clusters
from mgdense.runtime.dask_internals.early_environment import environment
from mgdense.runtime.launch.assignments import Sizes, assign
from mgdense.runtime.launch.inventory import take_inventory

_SIZES = ("rmm_pool_size", "rmm_maximum_pool_size", "device_memory_limit")


def assigned_workers(*args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(CUDAWorker).bind(*args, **kwargs)
    call.apply_defaults()
    pool, maximum, limit = (call.arguments[name] for name in _SIZES)
    sizes = Sizes(pool, maximum, limit, call.arguments["rmm_managed_memory"])
    assignments = assign(take_inventory(), None, sizes)
    first = assignments[0]
    call.arguments.update(
        zip(_SIZES, (first.pool, first.maximum_pool, first.spill_limit), strict=True)
    )
    os.environ[VISIBLE] = first.visible
    indices = ",".join(str(x.card.index) for x in assignments)
    has_memory = {x.card.index: x.card.total is not None for x in assignments}
    with environment({VISIBLE: indices}), cuda_clusters.answering_for_nvml(has_memory):
        clusters.stop_gpu_monitor_if_refused()
        workers = CUDAWorker(*call.args, **call.kwargs)
    settings = cuda_clusters.worker_settings(workers)
    for (env, options), assignment in zip(settings, assignments, strict=True):
        env[VISIBLE] = assignment.visible
        cuda_clusters.set_sizes(options, assignment)
    return workers


if __name__ == "__main__":
    try:
        cuda_clusters.run_worker_command(assigned_workers)
    except DeviceError as error:
        raise SystemExit(f"mgdense: {error}") from None
