"""The scheduler's plugin. It passes Dask's events and the clients' requests to the other parts."""

from __future__ import annotations

import asyncio
import inspect
import pickle
from typing import Any

from distributed import SchedulerPlugin

from mgdense.runtime.base import Recent
from mgdense.runtime.dask_internals import scheduler_state, servers
from mgdense.runtime.dask_internals.scheduler_state import SchedulerView, TaskState
from mgdense.runtime.protocol.keys import slot_of, token_of
from mgdense.runtime.scheduler.backups import Backups
from mgdense.runtime.scheduler.demand import Leases
from mgdense.runtime.scheduler.lineage import Lineage, is_placeholder
from mgdense.runtime.scheduler.liveness import Liveness
from mgdense.runtime.scheduler.placement import Placement


class Plugin(SchedulerPlugin):
    name = "mgdense"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._view = SchedulerView(scheduler)
        self._placement = Placement(self._view)
        self._liveness = Liveness(scheduler)
        self._lineage = Lineage(scheduler, self._place_and_announce)
        self._backups = Backups(scheduler, self._placement, self._lineage)
        self._batches: Recent[asyncio.Task[int | None]] = Recent(256)
        self._epoch = 0
        """Changes whenever a worker joins or leaves, or blocks must move."""
        servers.shorten_logs(scheduler)
        servers.handlers(scheduler).update(
            mgdense_ask=self._ask,
            mgdense_back_up=self._backups.back_up,
            mgdense_backups=self._backups.locations,
            mgdense_clients=self._view.clients,
            mgdense_demand=Leases(self._view).renew,
            mgdense_held_bytes=self._view.stored_bytes,
            mgdense_homes=self._placement.homes,
            mgdense_misplaced=self._placement.misplaced,
            mgdense_record_lineage=self._record_once,
            mgdense_spread=self._spread,
            mgdense_status=self._status,
            mgdense_tasks_left=self._tasks_left,
            mgdense_unprotected=self._backups.count_unprotected,
            mgdense_unreached=self._liveness.note_unreached,
        )

    async def _ask(self, question: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Wraps a handler's answer, since a scheduler without this plugin answers None."""
        answer = servers.handlers(self._scheduler)[f"mgdense_{question}"](**arguments)
        return {"answer": await answer if inspect.isawaitable(answer) else answer}

    def _spread(self) -> tuple[int, int]:
        """Gives slots to idle workers. Returns the number of running workers, and the epoch."""
        self._placement.rebalance(self._view.tasks)
        return len(self._view.running()), self._epoch

    async def _status(self, timeout: float) -> tuple[int, int, list[str], list[Any]]:
        """Removes the workers that were silent for `timeout` seconds, and describes the rest."""
        await self._liveness.remove_silent(timeout)
        paused = [*filter(self._placement.is_home, self._liveness.paused(timeout))]
        return len(self._view.workers), self._epoch, paused, self._liveness.cut_off(timeout)

    def _tasks_left(self, token: str) -> int | None:
        """How many of a call's tasks have yet to finish. None if its graph is not here."""
        ours = (x for key, x in self._view.tasks.items() if slot_of(key) is not None)
        states = [task.state for task in ours if token_of(task.key) == token]
        return sum(state not in ("memory", "released") for state in states) if states else None

    async def _record_once(self, client: str, name: str, batch: bytes) -> dict[str, int | None]:
        """Records a batch of direct calls. A client that loses the reply sends the batch again."""
        if (recording := self._batches.get(name)) is None:
            self._batches.put(name, recording := asyncio.create_task(self._record(client, batch)))
        return {"epoch": await asyncio.shield(recording)}

    async def _record(self, client: str, batch: bytes) -> int | None:
        """Returns a new epoch if some blocks must move."""
        stored = await self._lineage.record(client, pickle.loads(batch))
        # A slot that seemed to hold nothing may have been given to another worker meanwhile.
        if all(self._placement.home(key[1]) == x.address for key, x in stored.items()):
            return None
        self._epoch += 1
        return self._epoch

    def _place_and_announce(self, tasks: list[TaskState]) -> None:
        self._placement.restrict(tasks)
        self._view.announce(tasks, self.name)

    def update_graph(self, scheduler: Any, *, tasks: list[Any], **kwargs: Any) -> None:
        known = self._view.tasks
        new = {key for key in tasks if known[key].state == "released"}
        ours = [key for key in new if slot_of(key) is not None]
        for key in ours:
            scheduler_state.set_rank(known[key], key[2])
        self._view.prune_records()
        self._placement.rebalance(new)
        self._placement.restrict(known[key] for key in tasks)
        # An idle worker starts whichever task arrives first, so those of negative rank go at once.
        first = [key for key in ours if key[2] < 0 and scheduler_state.is_ready(known[key])]
        self._view.move(first, "waiting")

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        known = self._view.tasks
        if finish == "memory" and slot_of(key) is not None:
            scheduler_state.clear_suspicion(known[key])  # it was not what killed earlier workers
        elif finish == "no-worker" and is_placeholder(known[key]):
            servers.call_soon(self._scheduler, self._lineage.expand, key)
        elif finish == "erred":  # Dask's next graph would also fail the blocks that survive it
            stored = (x.key for x in scheduler_state.dependents(known[key]) if x.state == "memory")
            if survivors := [x for x in stored if slot_of(x) is not None]:
                servers.call_soon(self._scheduler, self._lineage.cut, survivors)

    def remove_client(self, scheduler: Any, client: str) -> None:
        self._backups.review_all()  # at once, or a cluster that closes next would log them as lost

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._epoch += 1
        servers.shorten_logs(scheduler)
        if len(self._view.workers) == 1:
            self._placement.restrict(self._view.tasks.values())

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        self._epoch += 1
        self._placement.restrict(self._view.tasks.values())
        # New restrictions alone do not wake a task that has already found no worker.
        ours = [key for key in self._view.unblocked() if slot_of(key) is not None]
        self._view.move(ours, "processing")
