"""The scheduler's record of direct calls, from which Dask makes a lost block again.

Each block gets one *folded* task, which depends on the stored blocks behind it and can run nowhere.
Only if it is ever due is it unfolded into the tasks that the graph would have had. So the pieces of
an exchange cost the scheduler nothing, unless a worker dies.
"""

from __future__ import annotations

import asyncio
import pickle
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from dask.task_spec import DataNode, Task, TaskRef

from mgdense.backends.base import Device
from mgdense.runtime.protocol.keys import Key
from mgdense.runtime.worker.tasks import dask_tasks


@dataclass(eq=False)
class Call:
    settings: tuple[Device, int | None]
    token: str
    tasks: bytes
    """Pickled, with the values that `inputs` stand for."""
    inputs: list[Any]
    sources: dict[Key, list[int] | None]
    """For each block, which inputs are the keys behind it. None if it cannot be made again."""

    @cached_property
    def graph(self) -> dict[Key, Task]:
        tasks, values = pickle.loads(self.tasks)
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


class _Held(NamedTuple):
    address: str
    nbytes: int
    type: str


def is_folded(task: Any) -> bool:
    return type(task.run_spec) is DataNode and type(task.run_spec.value) is Call


class Adoption:
    def __init__(self, scheduler: Any, enlist: Callable[[list[Any]], None]) -> None:
        """`enlist` does for new tasks what follows a graph's arrival."""
        self._scheduler, self._enlist = scheduler, enlist

    async def adopt(self, client: str, batch: Batch) -> dict[Key, str]:
        """Returns the blocks that were found waiting, with their workers."""
        scheduler, tasks = self._scheduler, self._scheduler.tasks
        replies = await asyncio.gather(*(self._settle(address, batch) for address in batch.tokens))
        held = {
            key: _Held(address, *facts)
            for address, found in zip(batch.tokens, replies, strict=True)
            for key, *facts in (found if address in scheduler.workers else ())
        }
        new = [
            task
            for call in batch.calls
            for key in call.sources
            if (task := self._folded(call, key, key in held))
        ]
        self._enlist(new)
        wanted = [key for keys in batch.keys.values() for key in keys]
        if is_present := client in scheduler.clients:
            scheduler.client_desires_keys([key for key in wanted if key in tasks], client)
        scheduler.update_data(
            who_has={key: [block.address] for key, block in held.items()},
            nbytes={key: block.nbytes for key, block in held.items()},
        )
        for key, block in held.items():
            tasks[key].type = block.type
        lost = [key for key in wanted if key not in held and is_present]
        self._move({key: "waiting" for key in lost if key in tasks})
        for key in lost:
            if key not in tasks:
                scheduler.report_on_key(key=key, client=client)
        self._let_go(reversed(new))
        if not lost:
            self.cut(batch.cuts)
        return {key: block.address for key, block in held.items()}

    async def _settle(self, address: str, batch: Batch) -> Any:
        """If the worker is frozen, this ends when the scheduler gives it up."""
        with suppress(OSError):
            if address in self._scheduler.workers:
                settle = self._scheduler.rpc(address).mgdense_settle
                return await settle(tokens=batch.tokens[address], keys=batch.keys.get(address, []))
        return ()

    def _folded(self, call: Call, key: Key, is_held: bool) -> Any:
        behind = call.sources[key]
        sources = [self._scheduler.tasks.get(call.inputs[n]) for n in behind or ()]
        if behind is None or not all(x and not x.exception_blame for x in sources):
            return self._new(key, None) if is_held else None
        task = self._new(key, DataNode(key, call))
        for source in sources:
            task.add_dependency(source)
        return task

    def _new(self, key: Key, spec: Any) -> Any:
        task = self._scheduler.new_task(key, spec, "released")
        task.priority = (0, self._scheduler.generation, key[2])
        return task

    def unfold(self, key: Key) -> None:
        tasks = self._scheduler.tasks
        if (due := tasks.get(key)) is None or due.state != "no-worker" or not is_folded(due):
            return
        graph, sources = due.run_spec.value.graph, _detach(due)
        due.run_spec, new, stack = graph[key], [], [due]
        while stack:
            for needed in (task := stack.pop()).run_spec.dependencies:
                if needed not in tasks:
                    new.append(self._new(needed, graph[needed]))
                    stack.append(new[-1])
                task.add_dependency(tasks[needed])
        self._enlist([due, *new])
        self._move({key: "released"})  # from where it goes on to wait for its new sources
        self._let_go(sources)

    def replace(self, task: Any, spec: Task) -> None:
        """Has a task that is in memory start from `spec` alone, if it is ever run again."""
        task.run_spec, task.has_lost_dependencies = spec, False
        self._let_go(_detach(task))

    def cut(self, keys: list[Key]) -> None:
        """Turns tasks into plain data, and forgets what only they depended on."""
        for key in keys:
            if (task := self._scheduler.tasks.get(key)) and task.state in ("memory", "released"):
                task.run_spec = None
                self._let_go(_detach(task))
                self._move({key: "forgotten"} if task.state == "released" else {})

    def _let_go(self, tasks: Iterable[Any]) -> None:
        """Frees those that nothing needs."""
        for task in tasks:
            if task.state == "forgotten" or task.who_wants:
                continue
            if not task.dependents:
                self._move({task.key: "forgotten"})
            elif not task.waiters and task.state == "memory":
                self._move({task.key: "released"})

    def _move(self, states: dict[Key, str]) -> None:
        if states:
            self._scheduler.transitions(states, f"mgdense-{time.time()}")


def _detach(task: Any) -> list[Any]:
    """Takes a task's dependencies from it."""
    sources = list(task.dependencies)
    for source in sources:
        source.dependents.discard(task)
        (source.waiters or set()).discard(task)
    task.dependencies.clear()
    return sources
