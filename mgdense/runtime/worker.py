"""The code that runs on a Dask worker."""

from __future__ import annotations

import asyncio
import logging
import signal
import threading
from dataclasses import replace
from functools import partial
from typing import Any

from distributed import get_worker

from mgdense.backends.base import Backend, Block, Device, WorkerInfo
from mgdense.backends.detect import check_assigned_gpu
from mgdense.backends.factory import make_backend, spill_when_full
from mgdense.errors import MgdenseError
from mgdense.expr.work import Upload
from mgdense.plan.routes import Job
from mgdense.runtime.jobs import run_job
from mgdense.runtime.keys import Key, forget_old_keys
from mgdense.runtime.peer_pools import PeerPools
from mgdense.runtime.station import Station
from mgdense.runtime.vault import Vault

_backends: dict[tuple[Device, int | None], Backend] = {}
_making = threading.Lock()


def worker_backend(device: Device, threads: int | None) -> Backend:
    key = (device, threads if device == "cpu" else None)
    with _making:
        if key not in _backends:
            backend = make_backend(*key, on_worker=True)
            if (uuid := backend.info().uuid) is not None:
                check_assigned_gpu(uuid)
            _backends[key] = backend
        return _backends[key]


def run_task(device: Device, threads: int | None, job: Job, *inputs: Block, **awaited: Any) -> Any:
    forget_old_keys()
    try:
        # Dask knows nothing of our stream, so the result must be complete when it is returned.
        backends = worker_backend(device, threads), worker_backend("cpu", threads)
        return run_job(job, inputs, *backends)[0]
    except MgdenseError as error:
        # If a library's own exception behind it cannot be pickled, Dask drops our type too.
        error.__cause__ = error.__context__ = None
        raise


def restore(device: Device, threads: int | None, key: Key) -> Block:
    """The task that makes a block from its backup."""
    worker: Any = get_worker()
    recovering = worker.extensions["mgdense-vault"].recovered(key)
    values = asyncio.run_coroutine_threadsafe(recovering, worker.loop.asyncio_loop).result()
    backend = worker_backend(device, threads)
    with backend.active():
        return backend.run(Upload("C" if values.flags.c_contiguous else "F"), [values])


def worker_info(device: Device, dask_worker: Any) -> WorkerInfo:
    info, limit = worker_backend(device, None).info(), dask_worker.memory_manager.memory_limit
    return replace(info, memory=min(info.memory, limit)) if device == "cpu" and limit else info


def set_up(worker: Any, device: str) -> None:
    if "mgdense_run" not in worker.handlers:
        Station(worker, worker_backend)
        Vault(worker)
        if worker.nanny and threading.current_thread() is threading.main_thread():
            _leave_stopping_to_the_nanny(worker)
    if device == "cuda":
        worker_backend("cuda", None)  # puts RMM behind CuPy before the first block arrives
        if hasattr(on_gpu := getattr(worker.data, "device_buffer", None), "fast"):
            spill_when_full(partial(_spill_one, on_gpu))
        PeerPools.keep_for(worker)


def _leave_stopping_to_the_nanny(worker: Any) -> None:
    # A terminal sends Ctrl-C to the workers too, whose blocks would go with them.
    signal.signal(signal.SIGINT, lambda *_: None)  # a task's programs would inherit SIG_IGN
    signal.siginterrupt(signal.SIGINT, False)
    # A closing worker cuts off its own heartbeat, and logs that with a traceback.
    logging.getLogger("distributed.worker").addFilter(
        lambda record: not (record.funcName == "heartbeat" and worker.status.name == "closing")
    )


def _spill_one(buffer: Any) -> bool:
    try:
        buffer.fast.evict()
    except KeyError:
        return False
    return True
