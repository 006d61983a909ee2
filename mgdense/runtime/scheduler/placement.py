"""Keeps each slot's tasks on one live worker.

Dask's loose restrictions do not survive work stealing, and strict ones wait for ever for a dead
worker. So tasks name a slot in their key, and this plugin keeps their strict restrictions current.
"""

from __future__ import annotations

import asyncio
import inspect
import pickle
import time
from collections import Counter
from collections.abc import Container, Iterable
from contextlib import AbstractContextManager
from typing import Any

from dask.base import annotate, get_annotations
from distributed import SchedulerPlugin

from mgdense.runtime.base import Recent, logger
from mgdense.runtime.dask_internals.message_logs import shorten_log
from mgdense.runtime.protocol.keys import forget_old_keys, slot_of, token_of
from mgdense.runtime.scheduler.backups import Backups
from mgdense.runtime.scheduler.demand import Leases
from mgdense.runtime.scheduler.lineage import Adoption, is_folded
from mgdense.runtime.scheduler.liveness import Liveness

_SPAN = "mgdense"
_OUR_SPAN = {"name": (_SPAN,), "ids": (_SPAN,)}
_HANDLERS = (
    "ask",
    "homes",
    "roster",
    "spread",
    "misplaced",
    "clients",
    "adopt",
    "tasks_left",
    "held_bytes",
)
_NOWHERE = "no worker, until it is unfolded"


def in_our_span() -> AbstractContextManager[Any]:
    """Dask would open a span whenever the cluster has been idle, and keep each one for good."""
    return annotate(span=get_annotations().get("span") or _OUR_SPAN)


class Placement(SchedulerPlugin):
    name = "mgdense-placement"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._homes: dict[int, str] = {}
        self._epoch = 0
        self._liveness = Liveness(scheduler)
        self._batches: Recent[asyncio.Task[int | None]] = Recent(256)
        Leases(scheduler)
        self._adoption = Adoption(scheduler, self._enlist)
        self._backups = backups = Backups(scheduler, self._replace_task)
        scheduler.handlers.update(
            mgdense_back_up=backups.guard,
            mgdense_backups=backups.places,
            mgdense_exposed=backups.exposed,
        )
        for stream in scheduler.stream_comms.values():
            shorten_log(stream)
        for name in _HANDLERS:
            scheduler.handlers[f"mgdense_{name}"] = getattr(self, name)

    async def ask(self, question: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Wraps a handler's answer, since a scheduler without this plugin answers None."""
        answer = self._scheduler.handlers[f"mgdense_{question}"](**arguments)
        return {"answer": await answer if inspect.isawaitable(answer) else answer}

    def homes(self, count: int) -> list[str]:
        """The addresses of the first `count` slots' workers."""
        self._rebalance(())
        return [self._home(slot) for slot in range(count)]

    def spread(self) -> tuple[int, int]:
        """Gives idle workers the slots that were doubled up. Returns the count and the epoch."""
        self._rebalance(self._scheduler.tasks)
        return len(self._scheduler.running), self._epoch

    async def roster(self, timeout: float) -> tuple[int, int, list[str], list[Any]]:
        """Gives up the workers silent for `timeout` seconds, and describes the rest."""
        await self._liveness.give_up_silent(timeout)
        stuck = [home for home in self._liveness.stuck(timeout) if home in self._homes.values()]
        return len(self._scheduler.workers), self._epoch, stuck, self._liveness.cut_off(timeout)

    def misplaced(self, keys: list[Any], n_workers: int) -> list[int]:
        """Which of an array's blocks lie on another worker than their slot's."""
        tasks = self._scheduler.tasks
        holders = [
            {w.address for w in tasks[key].who_has or ()} if key in tasks else set() for key in keys
        ]
        return [
            n for n, held in enumerate(holders) if held and self._home(n % n_workers) not in held
        ]

    def clients(self) -> list[str]:
        return list(self._scheduler.clients)

    def held_bytes(self) -> int:
        return sum(worker.nbytes for worker in self._scheduler.workers.values())

    def tasks_left(self, token: str) -> int | None:
        """How many of a call's tasks have yet to finish. None if its graph is not here."""
        ours = (x for key, x in self._scheduler.tasks.items() if slot_of(key) is not None)
        states = [task.state for task in ours if token_of(task.key) == token]
        return sum(state not in ("memory", "released") for state in states) if states else None

    async def adopt(self, client: str, name: str, batch: bytes) -> dict[str, int | None]:
        """Takes over the blocks of direct calls, once for each `name`, since a reply may be lost.

        A new epoch says that some blocks must move.
        """
        if (adopting := self._batches.get(name)) is None:
            self._batches.put(name, adopting := asyncio.create_task(self._adopt(client, batch)))
        return {"epoch": await asyncio.shield(adopting)}

    async def _adopt(self, client: str, batch: bytes) -> int | None:
        held = await self._adoption.adopt(client, pickle.loads(batch))
        # A slot that seemed to hold nothing may have been given to another worker meanwhile.
        if all(self._home(key[1]) == address for key, address in held.items()):
            return None
        self._epoch += 1
        return self._epoch

    def update_graph(self, scheduler: Any, *, tasks: list[Any], **kwargs: Any) -> None:
        new = {key for key in tasks if scheduler.tasks[key].state == "released"}
        for key in new:
            if slot_of(key) is not None:
                scheduler.tasks[key].priority = (*scheduler.tasks[key].priority[:2], key[2])
        self._prune_records()
        self._rebalance(new)
        self._restrict(scheduler.tasks[key] for key in tasks)
        self._send_urgent_first(new)

    def _enlist(self, tasks: list[Any]) -> None:
        scheduler = self._scheduler
        self._restrict(tasks)
        if spans := scheduler.extensions.get("spans"):  # a task in no span would end its worker
            for task in tasks:
                task.annotations = {"span": _OUR_SPAN}
            spans.observe_tasks(tasks, code=(), span_metadata=None)
        self._prune_records()
        priority = {task.key: task.priority for task in tasks}
        graph = {"tasks": [*priority], "keys": {*priority}, "priority": priority, "annotations": {}}
        for plugin in [x for x in scheduler.plugins.values() if tasks and x is not self]:
            try:  # the dashboard follows the graph this way
                plugin.update_graph(scheduler, client=_SPAN, stimulus_id=_SPAN, **graph)
            except Exception:
                logger.exception("the scheduler's plugin %r failed", plugin)

    def _replace_task(self, task: Any, spec: Any) -> None:
        self._adoption.replace(task, spec)
        self._restrict([task])

    def _prune_records(self) -> None:
        scheduler = self._scheduler
        if (spans := scheduler.extensions.get("spans")) and (span := spans.spans.get(_SPAN)):
            span.groups.intersection_update(scheduler.task_groups.values())
        forget_old_keys()

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish == "memory" and slot_of(key) is not None:
            self._scheduler.tasks[key].suspicious = 0  # it was not what killed earlier workers
        elif finish == "no-worker" and is_folded(self._scheduler.tasks[key]):
            self._scheduler.loop.add_callback(self._adoption.unfold, key)
        elif finish == "erred":  # Dask's next graph would also fail the blocks that survive it
            held = (x.key for x in self._scheduler.tasks[key].dependents if x.state == "memory")
            if survivors := [x for x in held if slot_of(x) is not None]:
                self._scheduler.loop.add_callback(self._adoption.cut, survivors)

    def remove_client(self, scheduler: Any, client: str) -> None:
        self._backups.review_all()  # now, or a cluster that closes next would log them as lost

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._epoch += 1
        shorten_log(scheduler.stream_comms.get(worker))
        if len(scheduler.workers) == 1:
            self._restrict(scheduler.tasks.values())

    def remove_worker(
        self, scheduler: Any, worker: str, *, stimulus_id: str, **kwargs: Any
    ) -> None:
        self._epoch += 1
        self._restrict(scheduler.tasks.values())
        # New restrictions alone do not wake a task that has already found no worker.
        stuck = [task for task in scheduler.unrunnable if slot_of(task.key) is not None]
        ready = {task.key: "processing" for task in stuck if scheduler.valid_workers(task) != set()}
        scheduler.transitions(ready, stimulus_id)

    def _send_urgent_first(self, new: Iterable[Any]) -> None:
        """An idle worker starts whichever task arrives first, and a product would hold up cuts."""
        urgent = (
            self._scheduler.tasks[key] for key in new if slot_of(key) is not None and key[2] < 0
        )
        ready = [task.key for task in urgent if all(x.who_has for x in task.dependencies)]
        self._scheduler.transitions(
            dict.fromkeys(ready, "waiting"), f"mgdense-urgent-{time.time()}"
        )

    def _rebalance(self, new: Container[Any]) -> None:
        """Hands the slots that a death doubled up to an idle worker, once they hold nothing."""
        load = Counter(self._homes.values())
        if max(load.values(), default=0) < 2 or all(load[w] for w in self._scheduler.workers):
            return
        in_use = {slot_of(key) for key in self._scheduler.tasks if key not in new}
        for slot, home in sorted(self._homes.items(), reverse=True):
            idlest = min(self._scheduler.workers, key=lambda address: (load[address], address))
            if load[home] > load[idlest] + 1 and slot not in in_use:
                load.update({home: -1, idlest: 1})
                self._homes[slot] = idlest
                # Lineage follows, or a block made again would land on the old worker.
                self._restrict(
                    x for x in self._scheduler.tasks.values() if x.state in ("memory", "released")
                )

    def _restrict(self, tasks: Iterable[Any]) -> None:
        for task in tasks:
            if (slot := slot_of(task.key)) is not None:
                task.worker_restrictions = {_NOWHERE if is_folded(task) else self._home(slot)}

    def _home(self, slot: int) -> str:
        workers = self._scheduler.workers
        if self._homes.get(slot) not in workers and workers:
            load, running = Counter(self._homes.values()), self._scheduler.running
            self._homes[slot] = min(workers, key=lambda w: (workers[w] not in running, load[w], w))
        return self._homes.get(slot, "no worker yet")
