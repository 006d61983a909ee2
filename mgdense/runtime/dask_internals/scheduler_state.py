"""Reads and edits the scheduler's records of its tasks and workers."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from distributed import Status, rpc
from distributed.protocol.pickle import dumps
from distributed.scheduler import heartbeat_interval

from mgdense.runtime.base import logger
from mgdense.runtime.dask_internals.graphs import SPAN, SPAN_ANNOTATION
from mgdense.runtime.dask_internals.servers import trim_key_cache


class TaskState(Protocol):
    """The scheduler's record of a task. Other packages may use these two fields only."""

    key: Any
    state: str


class Replica(NamedTuple):
    address: str
    nbytes: int
    type: str


def spec_of(task: Any) -> Any:
    """What a worker would run. It is None for plain data."""
    return task.run_spec


def size_of(task: Any) -> int:
    """The bytes of its result."""
    return int(task.get_nbytes())


def is_ready(task: Any) -> bool:
    """Whether workers hold all of its inputs."""
    return all(source.who_has for source in task.dependencies)


def dependents(task: Any) -> Collection[TaskState]:
    found: Collection[TaskState] = task.dependents
    return found


def wanted_by(task: Any) -> set[str]:
    return {client.client_key for client in task.who_wants or ()}


def can_recompute(task: Any, known: set[TaskState]) -> bool:
    """Whether it and all that it descends from can run again. `known` collects those that can."""
    seen, stack = {task}, [task]
    while stack:
        task = stack.pop()
        if task.run_spec is None or task.has_lost_dependencies:
            return False
        stack += (new := task.dependencies - seen - known)
        seen |= new
    known |= seen
    return True


def has_failed(task: Any) -> bool:
    """Whether it has raised an error, or depends on a task that has."""
    return bool(task.exception_blame)


def restrict(task: Any, address: str) -> None:
    task.worker_restrictions = {address}


def set_rank(task: Any, rank: int) -> None:
    """Orders a task within its graph: the lowest rank runs first."""
    task.priority = (*task.priority[:2], rank)


def clear_suspicion(task: Any) -> None:
    """Resets the count of workers that died with this task, after too many of which it fails."""
    task.suspicious = 0


def add_dependency(task: Any, source: TaskState) -> None:
    task.add_dependency(source)


def replace_spec(task: Any, spec: Any) -> list[TaskState]:
    """Also removes the task's dependencies, and returns them."""
    sources = list(task.dependencies)
    for source in sources:
        source.dependents.discard(task)
        (source.waiters or set()).discard(task)
    task.dependencies.clear()
    task.run_spec = spec
    return sources


class SchedulerView:
    """A live view of the scheduler, in which workers are named by their addresses."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.tasks: Mapping[Any, TaskState] = scheduler.tasks
        self.workers: KeysView[str] = scheduler.workers.keys()

    def holders(self, key: Any) -> set[str]:
        """The addresses of the workers that have a key's value."""
        task = self._scheduler.tasks.get(key)
        return {worker.address for worker in (task and task.who_has) or ()}

    def clients(self) -> list[str]:
        return list(self._scheduler.clients)

    def hold(self, keys: list[Any], client: str) -> None:
        """Acts as if `client`, which need not exist, had futures of these keys."""
        self._scheduler.client_desires_keys(keys, client)

    def release(self, keys: Iterable[Any], client: str) -> None:
        tasks = self.tasks
        if held := [key for key in keys if key in tasks and client in wanted_by(tasks[key])]:
            self._scheduler.client_releases_keys(held, client)

    def cancel_future(self, key: Any, client: str) -> None:
        """Tells a client that the scheduler has no such key."""
        self._scheduler.report_on_key(key=key, client=client)

    def add_task(self, key: Any, spec: Any, rank: int) -> TaskState:
        """Makes a released task. It must be announced before it changes state."""
        task = self._scheduler.new_task(key, spec, "released")
        task.priority = (0, self._scheduler.generation, rank)
        return self.tasks[key]

    def announce(self, tasks: list[Any], sender: str) -> None:
        """Does for added tasks what follows a graph's arrival. The plugin `sender` is not told."""
        scheduler = self._scheduler
        if spans := scheduler.extensions.get("spans"):  # a task in no span would end its worker
            for task in tasks:
                task.annotations = {"span": SPAN_ANNOTATION}
            spans.observe_tasks(tasks, code=(), span_metadata=None)
        self.prune_records()
        priority = {task.key: task.priority for task in tasks}
        graph = {"tasks": [*priority], "keys": {*priority}, "priority": priority, "annotations": {}}
        for plugin in [x for name, x in scheduler.plugins.items() if tasks and name != sender]:
            try:  # the dashboard follows the graph this way
                plugin.update_graph(scheduler, client=SPAN, stimulus_id=SPAN, **graph)
            except Exception:
                logger.exception("the scheduler's plugin %r failed", plugin)

    def prune_records(self) -> None:
        """Frees what Dask keeps of forgotten tasks."""
        scheduler = self._scheduler
        if (spans := scheduler.extensions.get("spans")) and (span := spans.spans.get(SPAN)):
            span.groups.intersection_update(scheduler.task_groups.values())
        trim_key_cache()

    def add_replicas(self, replicas: Mapping[Any, Replica]) -> None:
        """Records values that workers have stored, with no task being run."""
        self._scheduler.update_data(
            who_has={key: [replica.address] for key, replica in replicas.items()},
            nbytes={key: replica.nbytes for key, replica in replicas.items()},
        )
        for key, replica in replicas.items():
            self._scheduler.tasks[key].type = replica.type

    def start_from(self, task: Any, spec: Any) -> None:
        """Has a task that is in memory start from `spec` alone, if it ever runs again."""
        task.has_lost_dependencies = False
        self.free_if_unneeded(replace_spec(task, spec))

    def move(self, keys: Iterable[Any], state: str) -> None:
        """Has tasks transition to `state`, with all that follows from it."""
        if states := dict.fromkeys(keys, state):
            self._scheduler.transitions(states, f"mgdense-{time.time()}")

    def free_if_unneeded(self, tasks: Iterable[Any]) -> None:
        for task in tasks:
            if task.state == "forgotten" or task.who_wants:
                continue
            if not task.dependents:
                self.move([task.key], "forgotten")
            elif not task.waiters and task.state == "memory":
                self.move([task.key], "released")

    def unblocked(self) -> list[Any]:
        """The keys of tasks that found no worker, but whose restrictions have changed since."""
        scheduler = self._scheduler
        return [task.key for task in scheduler.unrunnable if scheduler.valid_workers(task) != set()]

    def running(self) -> set[str]:
        return {worker.address for worker in self._scheduler.running}

    def paused(self) -> set[str]:
        return {x.address for x in self._scheduler.workers.values() if x.status == Status.paused}

    def count_staying(self) -> int:
        """The workers that are running or paused, and so neither starting nor retiring."""
        return len(self._scheduler.running) + len(self.paused())

    def stored_bytes(self) -> int:
        return sum(worker.nbytes for worker in self._scheduler.workers.values())

    def heartbeats(self) -> Iterator[tuple[str, str | None, float]]:
        """Each worker's address, its nanny's, and the `time.time()` of its last heartbeat."""
        return ((x.address, x.nanny, x.last_seen) for x in list(self._scheduler.workers.values()))

    def heartbeat_seconds(self) -> float:
        return heartbeat_interval(len(self.workers))

    async def remove_worker(self, address: str, close: bool, reason: str) -> None:
        await self._scheduler.remove_worker(address, close=close, stimulus_id=reason)

    async def restart_worker(self, nanny: str, reason: str) -> None:
        with suppress(OSError):  # its whole host may be frozen
            await self._scheduler.rpc(nanny).restart(timeout=30, reason=reason)

    async def run_on_nanny(self, nanny: str, function: Callable[..., Any]) -> Any:
        """Returns None if the function fails. Its parameter `dask_worker` gets the nanny."""
        # The scheduler's own connections leave their replies serialized.
        async with rpc(nanny, connection_args=self._scheduler.connection_args) as remote:
            return (await remote.run(function=dumps(function))).get("result")

    def postpone_idle_timeout(self) -> None:
        self._scheduler.idle_since = None

    def raise_adaptive_target(self, least: Callable[[], int]) -> None:
        """Has an adaptive cluster aim at `least()` workers or more, within its own limits."""
        scheduler, dasks_target = self._scheduler, self._scheduler.adaptive_target

        def target(target_duration: Any = None) -> int:
            return max(int(dasks_target(target_duration)), least())

        # Most clusters ask over the network, but Dask Gateway calls the method.
        scheduler.adaptive_target = scheduler.handlers["adaptive_target"] = target
