"""Keeps each slot's tasks on one live worker, the slot's home.

Dask's loose restrictions do not survive work stealing, and strict ones wait for ever for a dead
worker. So a task names a slot in its key, and its strict restriction follows the slot's home.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable
from typing import Any

from mgdense.runtime.dask_internals import scheduler_state
from mgdense.runtime.dask_internals.scheduler_state import SchedulerView, TaskState
from mgdense.runtime.protocol.keys import slot_of
from mgdense.runtime.scheduler.lineage import is_placeholder

_NOWHERE = "no worker, until it is expanded"


class Placement:
    def __init__(self, view: SchedulerView) -> None:
        self._view = view
        self._homes: dict[int, str] = {}

    def home(self, slot: int) -> str:
        """A slot that has no live home gets the running worker with the fewest slots."""
        if self._homes.get(slot) not in (workers := self._view.workers) and workers:
            load, running = Counter(self._homes.values()), self._view.running()
            self._homes[slot] = min(workers, key=lambda x: (x not in running, load[x], x))
        return self._homes.get(slot, "no worker yet")

    def homes(self, count: int) -> list[str]:
        self.rebalance(())
        return [self.home(slot) for slot in range(count)]

    def is_home(self, address: str) -> bool:
        return address in self._homes.values()

    def misplaced(self, keys: list[Any], n_workers: int) -> list[int]:
        holders = enumerate(map(self._view.holders, keys))
        return [n for n, held in holders if held and self.home(n % n_workers) not in held]

    def restrict(self, tasks: Iterable[TaskState]) -> None:
        for task in tasks:
            if (slot := slot_of(task.key)) is not None:
                scheduler_state.restrict(
                    task, _NOWHERE if is_placeholder(task) else self.home(slot)
                )

    def rebalance(self, movable: Container[Any]) -> None:
        """Moves slots that share a home to idle workers, if they have only `movable` keys."""
        load, workers = Counter(self._homes.values()), self._view.workers
        if max(load.values(), default=0) < 2 or all(load[address] for address in workers):
            return
        tasks = self._view.tasks
        in_use = {slot_of(key) for key in tasks if key not in movable}
        for slot, home in sorted(self._homes.items(), reverse=True):
            idlest = min(workers, key=lambda address: (load[address], address))
            if load[home] > load[idlest] + 1 and slot not in in_use:
                load.update({home: -1, idlest: 1})
                self._homes[slot] = idlest
                # Lineage follows, or a recomputed block would land on the old worker.
                self.restrict(x for x in tasks.values() if x.state in ("memory", "released"))
