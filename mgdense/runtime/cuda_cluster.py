"""A `LocalCUDACluster` with an RMM pool on each worker, whose workers may share GPUs."""

from __future__ import annotations

import math
from importlib.util import find_spec
from typing import Any

import pynvml
from dask_cuda import LocalCUDACluster
from dask_cuda.utils import (
    cuda_visible_devices,
    get_gpu_handle,
    nvml_device_index,
    parse_device_bytes,
)

_POOL_SHARE = 0.85
_CONTEXT_BYTES = 1 << 30  # each worker's CUDA context and libraries live outside its pool
_SPILL_SHARE = 0.7


class SharingCluster(LocalCUDACluster):  # type: ignore[misc]
    """dask-cuda names each worker after its GPU, which allows only one on each."""

    def new_worker_spec(self) -> dict[str, Any]:
        gpus, taken = self.cuda_visible_devices, self.worker_spec  # type: ignore[has-type]
        number = next(n for n in range(len(taken) + 1) if f"worker-{n}" not in taken)
        self.cuda_visible_devices = [gpus[number % len(gpus)]]
        try:
            (spec,) = super().new_worker_spec().values()
        finally:
            self.cuda_visible_devices = gpus
        return {f"worker-{number}": spec}


def cuda_cluster(
    n_workers: int, n_gpus: int, rmm_pool_size: int | float | str | None, options: dict[str, Any]
) -> Any:
    sharers = math.ceil(n_workers / n_gpus)
    visible = cuda_visible_devices(0)
    gpus = [nvml_device_index(index, visible) for index in range(min(n_workers, n_gpus))]
    if rmm_pool_size is None:
        free = min(pynvml.nvmlDeviceGetMemoryInfo(get_gpu_handle(gpu)).free for gpu in gpus)
        pool = max(int(_POOL_SHARE * (free / sharers - _CONTEXT_BYTES)), 1 << 26) // 256 * 256
    else:
        pool = parse_device_bytes(rmm_pool_size, device_index=gpus[0], alignment_size=256)
    defaults = {
        "rmm_maximum_pool_size": pool,
        # Left alone, CuPy keeps a pool of its own, and the two starve each other.
        "rmm_allocator_external_lib_list": ["cupy"],
        # dask-cuda's default is a share of the whole device, which a smaller pool never reaches.
        "device_memory_limit": int(_SPILL_SHARE * pool),
    }
    # UCX is not encrypted, so asking for TLS rules it out.
    wants_ucx = n_workers > 1 and not options.get("security") and find_spec("distributed_ucxx")
    options = {
        **defaults,
        **options,
        "protocol": options["protocol"] or ("ucx" if wants_ucx else None),
    }
    if options["protocol"] == "ucx":
        options = {"enable_tcp_over_ucx": True, "enable_nvlink": True, **options}
    kind = SharingCluster if sharers > 1 else LocalCUDACluster
    return kind(n_workers=n_workers, rmm_pool_size=pool, **options)
