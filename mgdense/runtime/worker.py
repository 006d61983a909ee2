"""The code that runs on a Dask worker."""

from __future__ import annotations

import threading
from typing import Any

from distributed import WorkerPlugin

from mgdense.backends.base import Backend, Block, Device, WorkerInfo
from mgdense.backends.factory import make_backend
from mgdense.expr.work import Work

_backends: dict[tuple[Device, int | None], Backend] = {}
_making = threading.Lock()


def worker_backend(device: Device, threads: int | None) -> Backend:
    key = (device, threads if device == "cpu" else None)
    with _making:
        if key not in _backends:
            _backends[key] = make_backend(*key, on_worker=True)
        return _backends[key]


def run_step(device: Device, threads: int | None, job: Work, *inputs: Block, **awaited: Any) -> Any:
    backend = worker_backend(device, threads)
    # Dask knows nothing of our stream, so the result must be complete when it is returned.
    with backend.active():
        return backend.run(job, inputs)


def worker_info(device: Device) -> WorkerInfo:
    return worker_backend(device, None).info()


class GpuSetup(WorkerPlugin):
    """Puts RMM behind CuPy before a worker, present or future, receives its first block."""

    name = "mgdense-gpu"
    idempotent = True

    def setup(self, worker: Any) -> None:
        worker_backend("cuda", None)
