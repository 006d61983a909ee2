"""Sets a Dask worker up, and runs programs as its tasks."""

from __future__ import annotations

import asyncio
import logging
import signal
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

from dask.task_spec import Task, TaskRef
from distributed import get_worker

from mgdense.backends.base import Allowance, Backend, Block, Device
from mgdense.backends.factory import make_backend, spill_when_full
from mgdense.backends.machine.detect import check_assigned_gpu
from mgdense.expr.work import Upload
from mgdense.plan.costs import footprint
from mgdense.plan.programs.program import Program
from mgdense.plan.programs.tasks import Tasks
from mgdense.plan.steps import Value
from mgdense.runtime.base import Settings
from mgdense.runtime.dask_internals import servers, workers
from mgdense.runtime.dask_internals.serializers import name_bfloat16
from mgdense.runtime.dask_internals.stores import CudaStore
from mgdense.runtime.execution import host_memory
from mgdense.runtime.execution.executor import Executor
from mgdense.runtime.execution.memory import MemoryManager
from mgdense.runtime.protocol.keys import Key, slot_of, task_key
from mgdense.runtime.worker import backup_store, memory_limit
from mgdense.runtime.worker.peer_pools import PeerPools
from mgdense.runtime.worker.server import Server, drop_foreign_causes
from mgdense.tuning import DEFAULT

_backends: dict[Settings, Backend] = {}
_executors: dict[Settings, Executor] = {}
_managers: dict[Backend, MemoryManager] = {}
_making = threading.RLock()


def worker_backend(device: Device, threads: int | None, worker: Any = None) -> Backend:
    """`set_up` makes the GPU's back end, and gives the worker whose memory limit it obeys."""
    key = (device, threads if device == "cpu" else None)
    with _making:
        if key not in _backends:
            room = partial(host_memory.worker_room, worker) if worker else host_memory.room
            backend = make_backend(*key, Allowance(room), on_worker=True)
            if (uuid := backend.info().uuid) is not None:
                check_assigned_gpu(uuid)
            _backends[key] = backend
        return _backends[key]


def worker_executor(device: Device, threads: int | None) -> Executor:
    with _making:
        if (device, threads) not in _executors:
            backend, memory = worker_backend(device, threads), None
            if device == "cuda":
                memory = _managers.setdefault(backend, MemoryManager(cast(Any, backend)))
            _executors[device, threads] = Executor(backend, worker_backend("cpu", threads), memory)
        return _executors[device, threads]


def run_task(
    device: Device, threads: int | None, program: Program, *given: Block, **awaited: Any
) -> Any:
    servers.trim_key_cache()
    try:
        executor, inputs = worker_executor(device, threads), list(given)
        if memory := executor.memory:
            memory.prepare(program, inputs, lambda: program.outputs[0].nbytes, is_whole=False)
        # A worker that has only just joined may get a task before it is set up.
        limiter = None if memory else workers.extensions(get_worker()).get(memory_limit.NAME)
        with limiter.reserved(footprint(program.steps), inputs) if limiter else nullcontext():
            return executor.run(program, inputs)[0]
    except Exception as error:
        drop_foreign_causes(error)
        raise


def restore(device: Device, threads: int | None, key: Key) -> Block:
    """The task that makes a block from its backup."""
    worker: Any = get_worker()
    recovering = workers.extensions(worker)[backup_store.NAME].recovered(key)
    values = asyncio.run_coroutine_threadsafe(recovering, servers.event_loop(worker)).result()
    backend = worker_backend(device, threads)
    with backend.active():
        return backend.run(Upload("C" if values.flags.c_contiguous else "F"), [values])


def set_up(worker: Any, device: str) -> None:
    if "mgdense_run" not in servers.handlers(worker):
        Server(worker, worker_executor)
        backup_store.BackupStore(worker)
        logging.getLogger("distributed.worker").addFilter(_is_worth_logging)
        if workers.has_nanny(worker) and threading.current_thread() is threading.main_thread():
            _leave_stopping_to_the_nanny(worker)
    if device == "cpu" and memory_limit.NAME not in workers.extensions(worker):
        memory_limit.MemoryLimiter(worker)
    if device == "cuda":
        # It puts RMM behind CuPy before the first block arrives.
        gpu = worker_backend("cuda", None, worker)
        with gpu.library() as cupy:
            name_bfloat16(cupy.ndarray)
        if (memory := worker_executor("cuda", None).memory) and not memory.store:
            _manage_store(worker, memory)
        PeerPools.keep_for(worker)


def _manage_store(worker: Any, memory: MemoryManager) -> None:
    if not CudaStore.suits(worker):
        return
    memory.store = store = CudaStore(worker, memory.gpu, lambda key: slot_of(key) is not None)

    def make_room(nbytes: int) -> bool:
        if nbytes > (limit := memory.gpu.limit):
            return False
        # dask-cuda's own limit is a share of the whole device, which a smaller pool never reaches.
        store.lower_limit(DEFAULT.gpu_held_share * limit)
        return memory.evict_for_allocation()

    spill_when_full(make_room)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """The caller hears of a search's bad value, so Dask need not log each task's traceback."""
    return record.levelno < logging.WARNING or "DistanceNotFinite(" not in record.getMessage()


def _leave_stopping_to_the_nanny(worker: Any) -> None:
    # A terminal sends Ctrl-C to the workers too, whose blocks would go with them.
    signal.signal(signal.SIGINT, lambda *_: None)  # a task's programs would inherit SIG_IGN
    signal.siginterrupt(signal.SIGINT, False)
    workers.hide_last_heartbeat_error(worker)


def dask_tasks(
    tasks: Tasks, token: str, settings: Settings, argument: Callable[[Value, int], Any]
) -> tuple[dict[Key, Task], dict[Value, Key]]:
    """The graph, and each result's key. `argument` supplies an input that no task makes."""
    graph, keys = dict[Key, Task](), dict[Value, Key]()
    for name, program in tasks.items():
        step, slot = program.steps[-1], name.worker
        inputs = [TaskRef(keys[x]) if x in keys else argument(x, slot) for x in program.inputs]
        after: dict[str, Any] = {f"after_{n}": TaskRef(keys[x]) for n, x in enumerate(step.after)}
        keys[step.output] = key = task_key(name, token)
        graph[key] = Task(key, run_task, *settings, program, *inputs, **after)
    return graph, keys
