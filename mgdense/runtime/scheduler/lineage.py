"""The scheduler's record of direct calls, from which Dask recomputes a lost block.

Each block gets one placeholder task, which depends on the stored blocks that it was made from, and
can run on no worker. If it ever has to run, it is expanded into the tasks that a graph would have
had. So the pieces of an exchange cost the scheduler nothing, unless a worker dies.
"""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from dask.task_spec import DataNode, Task, TaskRef

from mgdense.plan.programs.loop_body import Unrolled
from mgdense.runtime.base import Settings
from mgdense.runtime.dask_internals import scheduler_state, servers
from mgdense.runtime.dask_internals.scheduler_state import Replica, SchedulerView, TaskState
from mgdense.runtime.protocol.keys import Key
from mgdense.runtime.worker.plugin import dask_tasks


@dataclass(eq=False)
class Call:
    settings: Settings
    token: str
    tasks: bytes
    """Pickled, with the values that `inputs` stand for. A loop sends its body instead."""
    inputs: list[Any]
    sources: dict[Key, list[int] | None]
    """For each block, the inputs that are keys it was made from. None if it cannot be remade."""

    @cached_property
    def graph(self) -> dict[Key, Task]:
        loaded = pickle.loads(self.tasks)
        tasks, values = loaded.tasks() if type(loaded) is Unrolled else loaded
        given = dict(zip(values, self.inputs, strict=True))
        return dask_tasks(
            tasks,
            self.token,
            self.settings,
            lambda x, _: given[x] if x.on_host else TaskRef(given[x]),
        )[0]


class Batch(NamedTuple):
    calls: list[Call]
    """Oldest first."""
    tokens: dict[str, list[str]]
    """By worker, the calls that are over."""
    keys: dict[str, list[Key]]
    """By worker, the blocks that the client holds."""
    cuts: list[Key]


def is_placeholder(task: TaskState) -> bool:
    return type(spec := scheduler_state.spec_of(task)) is DataNode and type(spec.value) is Call


class Lineage:
    def __init__(self, scheduler: Any, on_added: Callable[[list[TaskState]], None]) -> None:
        """`on_added` must place and announce new tasks."""
        self._scheduler, self._on_added = scheduler, on_added
        self._view = SchedulerView(scheduler)

    async def record(self, client: str, batch: Batch) -> dict[Key, Replica]:
        """Returns the blocks that the workers still had. The others are recomputed."""
        view, known = self._view, self._view.tasks
        replies = await asyncio.gather(*(self._settle(address, batch) for address in batch.tokens))
        stored = {
            key: Replica(address, *size_and_type)
            for address, found in zip(batch.tokens, replies, strict=True)
            for key, *size_and_type in (found if address in self._view.workers else ())
        }
        new = [
            task
            for call in batch.calls
            for key in call.sources
            if (task := self._add_placeholder(call, key, key in stored))
        ]
        self._on_added(new)
        wanted = [key for keys in batch.keys.values() for key in keys]
        if is_present := client in view.clients():
            view.hold([key for key in wanted if key in known], client)
        view.add_replicas(stored)
        lost = [key for key in wanted if key not in stored and is_present]
        view.move([key for key in lost if key in known], "waiting")
        for key in lost:
            if key not in known:
                view.cancel_future(key, client)
        view.free_if_unneeded(reversed(new))
        if not lost:
            self.cut(batch.cuts)
        return stored

    async def _settle(self, address: str, batch: Batch) -> Any:
        """If the worker is frozen, this ends when the scheduler removes it."""
        with suppress(OSError):
            if address in self._view.workers:
                settle = servers.rpc(self._scheduler, address).mgdense_settle
                return await settle(tokens=batch.tokens[address], keys=batch.keys.get(address, []))
        return ()

    def _add_placeholder(self, call: Call, key: Key, is_stored: bool) -> TaskState | None:
        """A block that cannot be recomputed becomes plain data, or nothing if it is not stored."""
        inputs = call.sources[key]
        found = (self._view.tasks.get(call.inputs[n]) for n in inputs or ())
        sources = [x for x in found if x and not scheduler_state.has_failed(x)]
        if inputs is None or len(sources) < len(inputs):
            return self._view.add_task(key, None, key[2]) if is_stored else None
        task = self._view.add_task(key, DataNode(key, call), key[2])
        for source in sources:
            scheduler_state.add_dependency(task, source)
        return task

    def expand(self, key: Key) -> None:
        """Replaces a placeholder that has to run by the tasks that compute its block."""
        view, known = self._view, self._view.tasks
        if (due := known.get(key)) is None or due.state != "no-worker" or not is_placeholder(due):
            return
        graph = scheduler_state.spec_of(due).value.graph
        sources = scheduler_state.replace_spec(due, graph[key])
        added, stack = [due], [due]
        while stack:
            for needed in graph[(task := stack.pop()).key].dependencies:
                if needed not in known:
                    added.append(view.add_task(needed, graph[needed], needed[2]))
                    stack.append(added[-1])
                scheduler_state.add_dependency(task, known[needed])
        self._on_added(added)
        view.move([key], "released")  # from where it goes on to wait for its new sources
        view.free_if_unneeded(sources)

    def cut(self, keys: list[Key]) -> None:
        """Turns tasks into plain data, and forgets what only they depended on."""
        for key in keys:
            if (task := self._view.tasks.get(key)) and task.state in ("memory", "released"):
                self._view.free_if_unneeded(scheduler_state.replace_spec(task, None))
                if task.state == "released":
                    self._view.move([key], "forgotten")
