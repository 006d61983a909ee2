"""The scheduler's care of blocks that cannot be recomputed: each stays on two workers.

A guarded block's task is replaced by one that restores it from a backup, so Dask's own recovery
does the rest. Backups are plain data under keys of their own, since Dask drops a key's replicas.
"""

from __future__ import annotations

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from dask.task_spec import Task
from distributed import Status
from tornado.ioloop import PeriodicCallback

from mgdense.backends.base import Device
from mgdense.errors import OutOfMemoryError
from mgdense.runtime.base import logger
from mgdense.runtime.protocol.keys import Key
from mgdense.runtime.worker.plugin import restore

_OWNER = "mgdense-backups"
"""The client in whose name blocks and their backups are held."""
_REVIEW_SECONDS, _RETRY_SECONDS = 0.25, 0.02
_PRESENT = (Status.running, Status.paused)


@dataclass(eq=False)
class _Ward:
    task: Any
    restoring: Task
    backups: list[str] = field(default_factory=list)
    copying: asyncio.Task[None] | None = None
    failure: Exception | None = None


class Backups:
    def __init__(self, scheduler: Any, replace_task: Callable[[Any, Task], None]) -> None:
        """`replace_task` makes a task start from nothing but the given one."""
        self._scheduler, self._replace_task = scheduler, replace_task
        self._wards: dict[Key, _Ward] = {}
        self._receiving: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._turns = count()
        reviewing = PeriodicCallback(self.review_all, 1e3 * _REVIEW_SECONDS)
        scheduler.periodic_callbacks[_OWNER] = reviewing
        reviewing.start()

    async def guard(self, keys: list[Key], settings: tuple[Device, int | None], cut: bool) -> bool:
        """Backs up those that cannot be recomputed, or with `cut` all. False if one was lost."""
        tasks, sound = self._scheduler.tasks, set[Any]()
        if not all(key in tasks for key in keys):
            return False
        keys = [x for x in keys if cut or x in self._wards or not self._is_sound(tasks[x], sound)]
        for key in set(keys).difference(self._wards):
            self._wards[key] = _Ward(tasks[key], Task(key, restore, *settings, key))
            self._scheduler.client_desires_keys([key], _OWNER)
        wards = [self._wards[key] for key in keys]
        while exposed := [ward for ward in wards if not self._review(ward)]:
            if failure := next((ward.failure for ward in exposed if ward.failure), None):
                raise failure
            if copying := [ward.copying for ward in exposed if ward.copying]:
                await asyncio.wait(copying)
            else:
                await asyncio.sleep(_RETRY_SECONDS)
        return all(ward.task.state not in ("forgotten", "erred") for ward in wards)

    def places(self, key: Key) -> list[tuple[str, str]]:
        """The address and key of each of a block's backups."""
        names = self._wards[key].backups if key in self._wards else ()
        return [(worker.address, name) for name in names for worker in self._holders(name)]

    def exposed(self) -> int:
        """How many blocks would go with one more worker."""
        self.review_all()  # a block that was just dropped may need no care at all
        return sum(len(self._keepers(ward)) < 2 for ward in self._wards.values())

    def _is_sound(self, task: Any, sound: set[Any]) -> bool:
        """Whether all that it descends from can be made again. `sound` remembers what can."""
        seen, stack = {task}, [task]
        while stack:
            task = stack.pop()
            if task.run_spec is None or task.has_lost_dependencies:
                return False
            stack += (new := task.dependencies - seen - sound)
            seen |= new
        sound |= seen
        return True

    def review_all(self) -> None:
        for ward in list(self._wards.values()):
            self._review(ward)
        for address in self._receiving.keys() - self._scheduler.workers.keys():
            del self._receiving[address]

    def _review(self, ward: _Ward) -> bool:
        """Takes the next step that a block needs. True if there is none."""
        if ward.copying:
            return False
        task, key = ward.task, ward.task.key
        is_wanted = _is_wanted(task)
        if task.state in ("forgotten", "erred") or not (is_wanted or task.dependents):
            if self._wards.get(key) is ward:
                del self._wards[key]
                self._release([key, *ward.backups])
            return True
        keepers = self._keepers(ward)
        if len(keepers) < (2 if len(self._present()) > 1 else 1):
            self._start_copy(ward, keepers)
            return False
        if task.run_spec is not ward.restoring:
            if task.state != "memory":  # it is being made again from its lineage
                return False
            self._replace_task(task, ward.restoring)
        if not is_wanted:  # it is lineage only, for which host memory will do
            self._release([key])
        self._drop_spares(ward)
        return True

    def _keepers(self, ward: _Ward) -> set[Any]:
        """The workers that will go on holding the values."""
        own = self._holders(ward.task.key) if _is_wanted(ward.task) else ()
        # Dask may drop a block's replica at any time, so the block itself counts once.
        backups = {worker for name in ward.backups for worker in self._holders(name)}
        return backups | set([worker for worker in own if len(own) == 1 or not backups][:1])

    def _drop_spares(self, ward: _Ward) -> None:
        """After a recovery, a backup may lie beside its block, or be the second."""
        own = self._holders(ward.task.key)
        live = [name for name in ward.backups if self._holders(name)]
        apart = [name for name in live if not self._holders(name) <= own]
        kept = apart[:1] if apart and len(own) == 1 and _is_wanted(ward.task) else live
        self._release(set(ward.backups).difference(kept))
        ward.backups = kept

    def _start_copy(self, ward: _Ward, keepers: set[Any]) -> None:
        own = [(worker.address, ward.task.key) for worker in self._holders(ward.task.key)]
        sources, hosts = [*self.places(ward.task.key), *own], {worker.host for worker in keepers}
        free = sorted(self._scheduler.running - keepers, key=lambda worker: worker.address)
        if not (sources and free):
            return
        # Another host survives more, and a worker that has the block needs no transfer.
        free = [worker for worker in free if worker.host not in hosts] or free
        free = [x for x in free if not keepers and (x.address, ward.task.key) in own] or free
        target = free[next(self._turns) % len(free)].address
        source = min(sources, key=lambda place: place[0] != target)
        ward.copying = asyncio.create_task(self._copy(ward, source, target))

    async def _copy(self, ward: _Ward, source: tuple[str, Any], target: str) -> None:
        scheduler, name = self._scheduler, f"mgdense-backup-{uuid.uuid4().hex}"
        failure: Exception | None = None
        try:
            async with self._receiving[target]:
                keep = scheduler.rpc(target).mgdense_keep
                nbytes = await keep(address=source[0], key=source[1], name=name)
            if isinstance(nbytes, str):
                failure = OutOfMemoryError(
                    f"the worker {target} has no host memory left for a backup ({nbytes}); drop "
                    "persisted arrays that are no longer needed, or leave out backup=True"
                )
            elif nbytes is not None and target in scheduler.workers:
                scheduler.update_data(
                    who_has={name: [target]}, nbytes={name: nbytes}, client=_OWNER
                )
                ward.backups.append(name)
            else:
                await asyncio.sleep(_RETRY_SECONDS)
        except OSError:  # it has died, which the scheduler is about to find
            await asyncio.sleep(_RETRY_SECONDS)
        except Exception as error:
            failure = error
        finally:
            if failure and not ward.failure:
                logger.warning("could not back up %s: %r", ward.task.key, failure)
            ward.copying, ward.failure = None, failure

    def _present(self) -> list[Any]:
        return [worker for worker in self._scheduler.workers.values() if worker.status in _PRESENT]

    def _holders(self, key: Any) -> set[Any]:
        task = self._scheduler.tasks.get(key)
        return set(task.who_has or ()) if task else set()

    def _release(self, keys: Iterable[Any]) -> None:
        owner, tasks = self._scheduler.clients.get(_OWNER), self._scheduler.tasks
        if held := [key for key in keys if key in tasks and owner in (tasks[key].who_wants or ())]:
            self._scheduler.client_releases_keys(held, _OWNER)


def _is_wanted(task: Any) -> bool:
    return any(client.client_key != _OWNER for client in task.who_wants or ())
