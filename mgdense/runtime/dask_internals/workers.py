"""A worker's extensions, state machine and spill buffer."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any


def extensions(worker: Any) -> dict[str, Any]:
    """Objects that live as long as the worker, which calls their `close` if they have one."""
    found: dict[str, Any] = worker.extensions
    return found


def memory_limit(worker: Any) -> int | None:
    limit: int | None = worker.memory_manager.memory_limit
    return limit


def has_nanny(worker: Any) -> bool:
    return bool(worker.nanny)


def recent_resident_bytes(worker: Any) -> list[int]:
    return list(worker.monitor.quantities["memory"])


def task_threads(worker: Any) -> int:
    """How many tasks the worker runs at once."""
    return int(worker.state.nthreads)


def set_task_threads(worker: Any, count: int) -> None:
    worker.state.nthreads = count


def store(worker: Any, values: dict[Any, Any]) -> dict[Any, int]:
    """Adds data, and returns each key's size. The caller must tell the scheduler."""
    return dict(worker.update_data(values)["nbytes"])


async def all_addresses(worker: Any) -> list[str]:
    """Asks the scheduler for those of all workers."""
    return list(await worker.scheduler.ncores())


async def set_default_metadata(worker: Any, keys: list[Any], value: str) -> str:
    """Returns the scheduler's metadata under `keys`, which becomes `value` if there is none.

    If the first key is a task's, the scheduler drops the entry when it forgets the task.
    """
    if known := await worker.scheduler.get_metadata(keys=keys, default=None):
        return str(known)
    await worker.scheduler.set_metadata(keys=keys, value=value)
    return value


def hide_last_heartbeat_error(worker: Any) -> None:
    """A closing worker cuts off its own heartbeat, and logs that with a traceback."""
    logging.getLogger("distributed.worker").addFilter(
        lambda record: not (record.funcName == "heartbeat" and worker.status.name == "closing")
    )


def on_peer_removed(worker: Any, callback: Callable[[str], None]) -> None:
    """`callback` gets the address of each worker that the scheduler removes."""
    remove = worker.stream_handlers["remove-worker"]

    def remove_and_call(worker: str, **event: Any) -> None:
        remove(worker=worker, **event)
        callback(worker)

    worker.stream_handlers["remove-worker"] = remove_and_call


def allow_replaced_tasks(worker: Any) -> None:
    """Lets the scheduler send a known key again, with a task that has fewer dependencies.

    The worker would keep those of the first task, and wait for them for ever.
    """
    compute, state = worker.stream_handlers["compute-task"], worker.state

    def drop_old_dependencies_and_compute(**task: Any) -> None:
        if known := state.tasks.get(task["key"]):
            for source in [x for x in known.dependencies if x.key not in task["who_has"]]:
                known.dependencies.remove(source)
                source.dependents.discard(known)
                if source.state == "released" and not source.dependents:
                    state._transitions({source: "forgotten"}, stimulus_id=task["stimulus_id"])
        compute(**task)

    worker.stream_handlers["compute-task"] = drop_old_dependencies_and_compute


class DiskSpilling:
    """The buffer from which a CPU worker spills to disk. A worker with no limit has none."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._memory = worker, getattr(worker.data, "fast", None)

    @property
    def target(self) -> float:
        """The stored bytes above which Dask spills. It is 0 if there is no buffer."""
        return float(getattr(self._memory, "n", 0))

    @target.setter
    def target(self, nbytes: float) -> None:
        self._worker.data.fast.n = nbytes

    def stored_bytes(self) -> float:
        return float(self._worker.data.fast.total_weight)

    def spill_one(self) -> bool:
        """Returns False if nothing is left in memory, or the disk is full."""
        return bool(self._memory) and self._worker.data.evict() >= 0

    def before_reading_back(self, callback: Callable[[int], None]) -> None:
        """`callback` gets the size of each value that is about to be read from disk."""

        def call_and_read(read: Callable[[Any], Any], key: Any) -> Any:
            if task := self._worker.state.tasks.get(key):
                callback(task.get_nbytes())
            return read(key)

        if hasattr(data := self._worker.data, "slow_to_fast"):
            data.slow_to_fast = partial(call_and_read, data.slow_to_fast)
