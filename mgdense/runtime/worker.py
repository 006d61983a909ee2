"""The code that runs on a Dask worker."""

from __future__ import annotations

import asyncio
import logging
import pickle
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from mgdense.backends.base import Backend, Block, Device, WorkerInfo
from mgdense.backends.detect import check_assigned_gpu
from mgdense.backends.factory import make_backend, spill_when_full
from mgdense.errors import MgdenseError
from mgdense.plan.routes import Job
from mgdense.runtime.base import Recent
from mgdense.runtime.jobs import run_job
from mgdense.runtime.peer_pools import PeerPools
from mgdense.runtime.placement import forget_old_keys

UNKNOWN_JOB = "does not know the job"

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


def _run(device: Device, threads: int | None, job: Job, inputs: Sequence[Block]) -> list[Any]:
    # Dask knows nothing of our stream, so the results must be complete when they are returned.
    return run_job(job, inputs, worker_backend(device, threads), worker_backend("cpu", threads))


def run_task(device: Device, threads: int | None, job: Job, *inputs: Block, **awaited: Any) -> Any:
    forget_old_keys()
    try:
        return _run(device, threads, job, inputs)[0]
    except MgdenseError as error:
        # If a library's own exception behind it cannot be pickled, Dask drops our type too.
        error.__cause__ = error.__context__ = None
        raise


def worker_info(device: Device, dask_worker: Any) -> WorkerInfo:
    info, limit = worker_backend(device, None).info(), dask_worker.memory_manager.memory_limit
    return replace(info, memory=min(info.memory, limit)) if device == "cpu" and limit else info


def set_up(worker: Any, device: str) -> None:
    if "mgdense_run" not in worker.handlers:
        worker.handlers["mgdense_run"] = DirectHandler(worker).run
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


class DirectHandler:
    """Serves the direct route, in a thread of its own so that the event loop stays free."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._jobs: Recent[Job] = Recent(512)
        self._threads = ThreadPoolExecutor(worker.state.nthreads, "mgdense-direct")
        worker.executors["mgdense-direct"] = self._threads  # which the worker then shuts down

    async def run(self, request: bytes) -> bytes | str:
        device, threads, name, job, inputs = pickle.loads(request)
        if job is not None:
            self._jobs.put(name, job)
        elif (job := self._jobs.get(name)) is None:
            return UNKNOWN_JOB
        # Bringing a spilled block back would hold up the event loop.
        data = self._worker.data
        unspilled = getattr(data, "device" if device == "cuda" else "fast", data)
        if any(isinstance(item, Key) and item.key not in unspilled for item in inputs):
            return "has spilled or lost a block"
        blocks = [data[item.key] if isinstance(item, Key) else item for item in inputs]
        try:
            started = self._threads.submit(_run, device, threads, job, blocks)
            return pickle.dumps(await asyncio.wrap_future(started), 5)
        except Exception as error:  # the graph runs it again, and raises with the traceback
            return f"failed with {error!r}"


class Key:
    """Stands for a block among a direct call's inputs."""

    def __init__(self, key: Any) -> None:
        self.key = key
