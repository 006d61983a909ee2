"""The code that runs on a Dask worker."""

from __future__ import annotations

import asyncio
import logging
import signal
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

from distributed import get_worker

from mgdense.backends.base import Allowance, Backend, Block, Device
from mgdense.backends.factory import make_backend
from mgdense.backends.machine.detect import check_assigned_gpu
from mgdense.errors import MgdenseError
from mgdense.expr.work import Upload
from mgdense.plan.costs import footprint
from mgdense.plan.programs.jobs import Job
from mgdense.runtime.dask_internals.serializers import name_bfloat16
from mgdense.runtime.dask_internals.servers import trim_key_cache
from mgdense.runtime.execution import host_memory
from mgdense.runtime.execution.executor import run_job
from mgdense.runtime.protocol.keys import Key
from mgdense.runtime.worker import memory_limit
from mgdense.runtime.worker.backup_store import BackupStore
from mgdense.runtime.worker.peer_pools import PeerPools
from mgdense.runtime.worker.server import Station
from mgdense.runtime.worker.spill import Tiers

_backends: dict[tuple[Device, int | None], Backend] = {}
_making = threading.Lock()


def worker_backend(device: Device, threads: int | None, worker: Any = None) -> Backend:
    """`set_up` makes the GPU's, and names its worker."""
    key = (device, threads if device == "cpu" else None)
    with _making:
        if key not in _backends:
            room = partial(host_memory.worker_room, worker) if worker else host_memory.room
            backend = make_backend(*key, Allowance(room), on_worker=True)
            if (uuid := backend.info().uuid) is not None:
                check_assigned_gpu(uuid)
            _backends[key] = backend
        return _backends[key]


def run_task(device: Device, threads: int | None, job: Job, *inputs: Block, **awaited: Any) -> Any:
    trim_key_cache()
    try:
        # Dask knows nothing of our stream, so the result must be complete when it is returned.
        backends = worker_backend(device, threads), worker_backend("cpu", threads)
        if device == "cuda" and cast(Any, backends[0]).uses_host:
            inputs = _recalled(job, inputs)
        with _room_for(job, inputs) if device == "cpu" else nullcontext():
            return run_job(job, inputs, *backends)[0]
    except MgdenseError as error:
        # If a library's own exception behind it cannot be pickled, Dask drops our type too.
        error.__cause__ = error.__context__ = None
        raise


def _room_for(job: Job, inputs: tuple[Block, ...]) -> AbstractContextManager[None]:
    """A worker that has only just joined may get a task before it is set up."""
    room: memory_limit.MemoryLimiter | None = get_worker().extensions.get(memory_limit.NAME)
    return room.reserved(footprint(job.steps), inputs) if room else nullcontext()


def _recalled(job: Job, inputs: tuple[Block, ...]) -> tuple[Block, ...]:
    """A task's inputs, of which those in host memory return to the GPU if it has room."""
    worker: Any = get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    if not (task and (tiers := worker.extensions.get("mgdense-tiers"))):
        return inputs
    scanned = {id(block) for x, block in zip(job.inputs, inputs, strict=True) if x in job.scanned}
    at_hand = {
        x.key: worker.data.get(x.key) for x in [*task.dependencies] if tiers.is_at_hand(x.key)
    }
    blocks = {key: block for key, block in at_hand.items() if id(block) in scanned}
    copies = tiers.recalled(blocks, job.steps[-1].output.nbytes, whole=False)
    by_block = {id(blocks[key]): copy for key, copy in copies.items()}
    return tuple(by_block.get(id(block), block) for block in inputs)


def restore(device: Device, threads: int | None, key: Key) -> Block:
    """The task that makes a block from its backup."""
    worker: Any = get_worker()
    recovering = worker.extensions["mgdense-backup-store"].recovered(key)
    values = asyncio.run_coroutine_threadsafe(recovering, worker.loop.asyncio_loop).result()
    backend = worker_backend(device, threads)
    with backend.active():
        return backend.run(Upload("C" if values.flags.c_contiguous else "F"), [values])


def set_up(worker: Any, device: str) -> None:
    if "mgdense_run" not in worker.handlers:
        Station(worker, worker_backend)
        BackupStore(worker)
        logging.getLogger("distributed.worker").addFilter(_is_news)
        if worker.nanny and threading.current_thread() is threading.main_thread():
            _leave_stopping_to_the_nanny(worker)
    if device == "cpu" and memory_limit.NAME not in worker.extensions:
        memory_limit.MemoryLimiter(worker)
    if device == "cuda":
        # It puts RMM behind CuPy before the first block arrives.
        gpu = worker_backend("cuda", None, worker)
        with gpu.library() as cupy:
            name_bfloat16(cupy.ndarray)
        if Tiers.suit(worker.data) and "mgdense-tiers" not in worker.extensions:
            Tiers(worker, cast(Any, gpu))
        PeerPools.keep_for(worker)


def _is_news(record: logging.LogRecord) -> bool:
    """A search's bad value is the caller's to hear of, and Dask would log each task's traceback."""
    return record.levelno < logging.WARNING or "DistanceNotFinite(" not in record.getMessage()


def _leave_stopping_to_the_nanny(worker: Any) -> None:
    # A terminal sends Ctrl-C to the workers too, whose blocks would go with them.
    signal.signal(signal.SIGINT, lambda *_: None)  # a task's programs would inherit SIG_IGN
    signal.siginterrupt(signal.SIGINT, False)
    # A closing worker cuts off its own heartbeat, and logs that with a traceback.
    logging.getLogger("distributed.worker").addFilter(
        lambda record: not (record.funcName == "heartbeat" and worker.status.name == "closing")
    )
