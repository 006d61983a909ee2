"""Logs direct calls, and reports them to the scheduler in batches, in the background.

Until a block is reported, the client manages it. If it is dropped, the next call to its worker
frees it, and the scheduler learns of it only if a live block was made from it.
"""

from __future__ import annotations

import asyncio
import pickle
import threading
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakMethod, ref

import numpy as np
from distributed import Future

from mgdense.plan.programs.lineage import Lineage, lineage_of
from mgdense.plan.programs.tasks import tasks_of
from mgdense.plan.steps import Plan, Value
from mgdense.runtime.base import Settings, logger
from mgdense.runtime.client.cluster_rpc import ClusterRpc
from mgdense.runtime.dask_internals import clients, servers
from mgdense.runtime.protocol.keys import Key, task_key
from mgdense.runtime.scheduler.lineage import Batch, Call

_DELAY_SECONDS, _DELAY_PER_WORKER = 0.1, 0.005
_ATTEMPTS = 3


class Remote:
    """A handle to a block on a cluster."""

    __slots__ = ("__weakref__", "_dropped", "future", "key")

    def __init__(self, key: Any, future: Future[Any] | None, dropped: deque[Key] | None) -> None:
        self.key = key
        self.future = future
        """None until the scheduler knows of the block."""
        self._dropped = dropped

    def __del__(self) -> None:
        if self.future is None and self._dropped is not None:
            self._dropped.append(self.key)


class _Entry(NamedTuple):
    tasks: Callable[[], bytes] | None
    """Pickles those that make the blocks again."""
    token: str
    homes: list[str]
    inputs: list[Any]
    """NumPy arrays, and the keys of blocks."""
    pinned: list[Future[Any]]
    """What the scheduler must not forget before it knows what was made from it."""
    blocks: dict[Key, tuple[ref[Remote], list[int] | None]]
    session: object = None


def pickled_tasks(plan: Plan) -> bytes:
    steps, inputs, _, kept, _ = plan.derived(lineage_of)
    return pickle.dumps((tasks_of(plan, steps, set(kept)), inputs), 5)


class LineageLog:
    def __init__(
        self, rpc: ClusterRpc, settings: Settings, on_move: WeakMethod[Callable[[int], None]]
    ) -> None:
        """`on_move` gets the new epoch, if blocks were made where their slots no longer are."""
        self._rpc, self._client = rpc, rpc.client
        self._settings, self._on_move = settings, on_move
        self._entries: list[_Entry] = []
        self._cuts: list[Any] = []
        self._dropped: defaultdict[str, deque[Key]] = defaultdict(deque)
        self._lock, self._reporting = threading.Lock(), asyncio.Lock()
        self._is_due = False

    def dropped(self, address: str) -> list[Key]:
        """The blocks on a worker that were dropped since it was last asked."""
        keys, queue = [], self._dropped.get(address)
        with self._lock:
            while queue:
                keys.append(queue.popleft())
        return keys

    def record(
        self,
        made: Lineage,
        tasks: Callable[[], bytes],
        token: str,
        homes: list[str],
        values: dict[Value, Any],
    ) -> None:
        """Adds handles to the blocks that a call has left to `values`."""
        (_, inputs, sources, kept, _), blocks = made, {}
        with self._lock:
            for value, (name, used) in zip(kept, sources.items(), strict=True):
                key = task_key(name, token)
                values[value] = Remote(key, None, self._dropped[homes[name.worker]])
                blocks[key] = ref(values[value]), used
            # The caller may change its arrays.
            given = [np.array(values[x]) if x.on_host else values[x].key for x in inputs]
            pinned = [values[x].future for x in inputs if not x.on_host]
            session = clients.session(self._client)
            self._entries.append(_Entry(tasks, token, homes, given, pinned, blocks, session))
            self._schedule(len(homes))

    def abort(self, token: str, homes: list[str]) -> None:
        """Has the workers stop a call, and free what it has made."""
        with self._lock:
            self._entries.append(_Entry(None, token, homes, [], [], {}))
        servers.call_soon(self._client, self.report)

    def cut(self, handles: Sequence[Remote]) -> None:
        """Forgets how these blocks were made, once the scheduler holds all that came of them."""
        with self._lock:
            self._cuts += [handle.key for handle in handles]
            self._schedule(0)

    def flush(self) -> None:
        """Waits until the scheduler knows of every block."""
        if self._entries or self._cuts or self._reporting.locked():
            self._rpc.call_workers(lambda: asyncio.shield(self.report()))

    def close(self, handles: list[Remote]) -> None:
        """Frees these blocks, and every one that has not been reported."""
        with self._lock:
            self._entries = [entry._replace(blocks={}) for entry in self._entries]
        if clients.is_running(self._client):
            servers.call_soon(self._client, self._release, handles)

    async def _release(self, handles: list[Remote]) -> None:
        async with self._reporting:  # or a batch that is on its way would claim them again
            _cancel(handles)

    def _schedule(self, n_workers: int) -> None:
        if not self._is_due:
            self._is_due = True
            delay = _DELAY_SECONDS + _DELAY_PER_WORKER * n_workers
            servers.call_later(self._client, delay, self.report)

    async def report(self) -> None:
        async with self._reporting:
            with self._lock:
                self._is_due = False
                if not clients.is_running(self._client):  # a reconnection flushes what is left
                    return
                entries, self._entries, cuts, self._cuts = self._entries, [], self._cuts, []
                self._dropped.clear()  # the batch frees those too
                session, handles = clients.session(self._client), list[Remote]()
                for n, entry in enumerate(entries):
                    alive = [handle for x, _ in entry.blocks.values() if (handle := x())]
                    for handle in alive:
                        handle.future = clients.new_future(handle.key, self._client)
                    if entry.session == session:
                        handles += alive
                    else:  # lost, like the blocks that Dask knew of
                        entries[n] = entry._replace(blocks={})
                        _cancel(alive)
            if not (entries or cuts):
                return
            batch = _batch(self._settings, entries, {handle.key for handle in handles}, cuts)
            if (reply := await self._send(batch, session)) is None:
                _cancel(handles)  # or their futures would never finish
            elif reply["epoch"] is not None and (on_move := self._on_move()):
                on_move(reply["epoch"])

    async def _send(self, batch: Batch, session: object) -> Any:
        client, name, pickled = self._client, uuid.uuid4().hex, pickle.dumps(batch, 5)
        for _ in range(_ATTEMPTS):
            try:
                if clients.is_running(client) and clients.session(client) == session:
                    record = servers.scheduler_rpc(client).mgdense_record_lineage
                    return await record(client=clients.name(client), name=name, batch=pickled)
            except (OSError, RuntimeError) as error:
                logger.info("could not tell the scheduler of new blocks: %r", error)
        return None


def _cancel(handles: list[Remote]) -> None:
    """Dask cancels a future that is released."""
    for handle in handles:
        if handle.future:
            handle.future.release()


def _batch(settings: Settings, entries: list[_Entry], alive: set[Key], cuts: list[Any]) -> Batch:
    needed, batch = set(alive), Batch([], defaultdict(list), defaultdict(list), cuts)
    for tasks, token, homes, inputs, _, blocks, _ in reversed(entries):
        for address in set(homes):
            batch.tokens[address].append(token)
        if tasks and (sources := {key: x for key, (_, x) in blocks.items() if key in needed}):
            needed.update(inputs[n] for used in sources.values() for n in used or ())
            batch.calls.append(Call(settings, token, tasks(), inputs, sources))
            for key in alive.intersection(sources):
                batch.keys[homes[key[1]]].append(key)
    batch.calls.reverse()
    return batch
