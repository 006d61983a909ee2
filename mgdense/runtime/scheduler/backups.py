"""Keeps each block that cannot be recomputed on two workers.

The block's task is replaced by one that restores it from a backup, so Dask's own recovery does the
rest. Backups are plain data under keys of their own, since Dask drops a key's replicas.
"""

from __future__ import annotations

import asyncio
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from itertools import count
from typing import Any

from dask.task_spec import Task
from distributed.comm import get_address_host

from mgdense.errors import OutOfMemoryError
from mgdense.runtime.base import Settings, logger
from mgdense.runtime.dask_internals import scheduler_state, servers
from mgdense.runtime.dask_internals.scheduler_state import Replica, SchedulerView, TaskState
from mgdense.runtime.protocol.keys import Key
from mgdense.runtime.scheduler.lineage import Lineage
from mgdense.runtime.scheduler.placement import Placement
from mgdense.runtime.worker.plugin import restore

_OWNER = "mgdense-backups"
"""The client in whose name blocks and their backups are held."""
_REVIEW_SECONDS, _RETRY_SECONDS = 0.25, 0.02
_RESTART_SECONDS = 10.0
"""How long an optional backup waits for a second worker, such as one that is restarting."""


class Outcome(StrEnum):
    SAFE = "safe"
    LOST = "lost"
    NO_ROOM = "no room"


@dataclass(eq=False)
class _Block:
    task: TaskState
    restoring: Task
    is_optional: bool
    """Whether it goes without a backup if no other worker has memory to spare."""
    full: set[str] = field(default_factory=set)
    """The workers that had none."""
    backups: list[str] = field(default_factory=list)
    copying: asyncio.Task[None] | None = None
    failure: Exception | None = None

    @property
    def is_restorable(self) -> bool:
        return scheduler_state.spec_of(self.task) is self.restoring


class Backups:
    def __init__(self, scheduler: Any, placement: Placement, lineage: Lineage) -> None:
        self._scheduler, self._placement, self._lineage = scheduler, placement, lineage
        self._view = SchedulerView(scheduler)
        self._blocks: dict[Key, _Block] = {}
        self._receiving: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._turns = count()
        self._had_two = time.monotonic()
        """When there last were two workers."""
        servers.call_periodically(scheduler, _OWNER, _REVIEW_SECONDS, self.review_all)

    async def back_up(self, keys: list[Key], settings: Settings, cut: bool, insist: bool) -> str:
        """Backs up those that cannot be recomputed, or with `cut` all. Returns the `Outcome`."""
        tasks = self._view.tasks
        if not all(key in tasks for key in keys):
            return Outcome.LOST.value
        can_recompute = partial(scheduler_state.can_recompute, known=set())
        keys = [x for x in keys if cut or x in self._blocks or not can_recompute(tasks[x])]
        for key in set(keys).difference(self._blocks):
            self._blocks[key] = _Block(tasks[key], Task(key, restore, *settings, key), not insist)
            self._view.hold([key], _OWNER)
        blocks = [self._blocks[key] for key in keys]
        while pending := [block for block in blocks if not self._review(block)]:
            if failure := next((block.failure for block in pending if block.failure), None):
                raise failure
            if not (cut or insist) and self._view.count_staying() < 2:
                break  # they still get their backups if a worker joins soon
            if copying := [block.copying for block in pending if block.copying]:
                await asyncio.wait(copying)
            else:
                await asyncio.sleep(_RETRY_SECONDS)
        if any(block.task.state in ("forgotten", "erred") for block in blocks):
            return Outcome.LOST.value
        if left_out := [x.task.key for x in blocks if not x.is_restorable]:
            self._lineage.cut(left_out if cut else [])
        return (Outcome.NO_ROOM if left_out else Outcome.SAFE).value

    def locations(self, key: Key) -> list[tuple[str, str]]:
        """The address and key of each of a block's backups."""
        names = self._blocks[key].backups if key in self._blocks else ()
        return [(address, name) for name in names for address in self._view.holders(name)]

    def count_unprotected(self) -> int:
        """How many blocks the death of one more worker could lose."""
        self.review_all()  # a block that was just dropped may need no backup at all
        return sum(len(self._lasting_holders(block)) < 2 for block in self._blocks.values())

    def review_all(self) -> None:
        if self._view.count_staying() > 1:
            self._had_two = time.monotonic()
        for block in list(self._blocks.values()):
            self._review(block)
        for address in [x for x in self._receiving if x not in self._view.workers]:
            del self._receiving[address]

    def _review(self, block: _Block) -> bool:
        """Takes the next step that a block needs. Returns True if there is none."""
        if block.copying:
            return False
        task, key = block.task, block.task.key
        is_wanted = _is_wanted(task)
        is_needed = is_wanted or scheduler_state.dependents(task)
        if task.state in ("forgotten", "erred") or not is_needed or self._has_no_room(block):
            if self._blocks.get(key) is block:
                del self._blocks[key]
                self._view.release([key, *block.backups], _OWNER)
            return True
        holders, is_new = self._lasting_holders(block), not block.is_restorable
        wanted = 2 if block.is_optional and is_new else min(2, self._view.count_staying())
        if not holders or len(holders) < wanted:
            self._start_copy(block, holders)
            return False
        if is_new:
            if task.state != "memory":  # it is being recomputed from its lineage
                return False
            self._view.start_from(task, block.restoring)
            self._placement.restrict([task])
        if not is_wanted:  # it is lineage only, for which host memory will do
            self._view.release([key], _OWNER)
        self._drop_spare_backups(block)
        return True

    def _has_no_room(self, block: _Block) -> bool:
        """Whether an optional block's first backup has nowhere to go."""
        if not block.is_optional or block.is_restorable or block.task.state != "memory":
            return False
        if self._view.count_staying() < 2:
            return time.monotonic() - self._had_two > _RESTART_SECONDS
        holders = self._lasting_holders(block)
        return len(holders) < 2 and not self._view.running() - holders - block.full

    def _lasting_holders(self, block: _Block) -> set[str]:
        """The workers that will go on holding the values."""
        own = self._view.holders(block.task.key) if _is_wanted(block.task) else ()
        # Dask may drop a block's replica at any time, so the block itself counts once.
        backups = {address for name in block.backups for address in self._view.holders(name)}
        return backups | set([address for address in own if len(own) == 1 or not backups][:1])

    def _drop_spare_backups(self, block: _Block) -> None:
        """After a recovery, a backup may lie beside its block, or there may be two."""
        own = self._view.holders(block.task.key)
        live = [name for name in block.backups if self._view.holders(name)]
        apart = [name for name in live if not self._view.holders(name) <= own]
        kept = apart[:1] if apart and len(own) == 1 and _is_wanted(block.task) else live
        self._view.release(set(block.backups).difference(kept), _OWNER)
        block.backups = kept

    def _start_copy(self, block: _Block, holders: set[str]) -> None:
        own = self._view.holders(key := block.task.key)
        sources = [*self.locations(key), *((address, key) for address in own)]
        if block.is_restorable and not self._view.running() - holders - block.full:
            block.full.clear()  # it has no lineage any more, so they are asked again
        free = sorted(self._view.running() - holders - block.full)
        hosts = {*map(get_address_host, holders)}
        if not (sources and free):
            return
        # Another host survives more, and a worker that has the block needs no transfer.
        free = [address for address in free if get_address_host(address) not in hosts] or free
        free = [address for address in free if not holders and address in own] or free
        target = free[next(self._turns) % len(free)]
        source = min(sources, key=lambda location: location[0] != target)
        block.copying = asyncio.create_task(self._copy(block, source, target))

    async def _copy(self, block: _Block, source: tuple[str, Any], target: str) -> None:
        name = f"mgdense-backup-{uuid.uuid4().hex}"
        failure: Exception | None = None
        try:
            async with self._receiving[target]:
                store = servers.rpc(self._scheduler, target).mgdense_store_backup
                spare = scheduler_state.size_of(block.task) if block.is_optional else None
                nbytes = await store(address=source[0], key=source[1], name=name, if_spare=spare)
            if isinstance(nbytes, str) and block.is_optional:
                block.full.add(target)
            elif isinstance(nbytes, str):
                failure = OutOfMemoryError(
                    f"the worker {target} has no host memory left for a backup ({nbytes}); drop "
                    "persisted arrays that are no longer needed, or leave out backup=True"
                )
            elif nbytes is not None and target in self._view.workers:
                self._view.add_replicas({name: Replica(target, nbytes, "numpy.ndarray")})
                self._view.hold([name], _OWNER)
                block.backups.append(name)
            else:
                await asyncio.sleep(_RETRY_SECONDS)
        except OSError:  # the target has died, which the scheduler is about to find
            await asyncio.sleep(_RETRY_SECONDS)
        except Exception as error:
            failure = error
        finally:
            if failure and not block.failure:
                logger.warning("could not back up %s: %r", block.task.key, failure)
            block.copying, block.failure = None, failure


def _is_wanted(task: TaskState) -> bool:
    return bool(scheduler_state.wanted_by(task) - {_OWNER})
