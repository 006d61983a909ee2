"""The direct calls that the scheduler has yet to hear of. It is told in batches, in the background.

Until then a block is the client's own business: one that is dropped is freed with the next call to
its worker, and never reaches the scheduler unless a living block descends from it.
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

from mgdense.backends.base import Device
from mgdense.plan.programs.jobs import tasks_of
from mgdense.plan.programs.lineage import recipe
from mgdense.plan.steps import Plan, Value
from mgdense.runtime.base import logger
from mgdense.runtime.client.cluster_rpc import ClusterRpc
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
        """None until the scheduler is told of the block."""
        self._dropped = dropped

    def __del__(self) -> None:
        if self.future is None and self._dropped is not None:
            self._dropped.append(self.key)


class _Entry(NamedTuple):
    plan: Plan
    token: str
    homes: list[str]
    inputs: list[Any]
    """The recipe's: NumPy arrays and keys."""
    pinned: list[Future[Any]]
    """What the scheduler must not forget before it knows what was made from it."""
    blocks: dict[Key, tuple[ref[Remote], list[int] | None]]
    session: object = None


def _pickled_tasks(plan: Plan) -> bytes:
    steps, inputs, _, kept, _ = plan.derived(recipe)
    return pickle.dumps((tasks_of(plan, steps, set(kept)), inputs), 5)


class LineageLog:
    def __init__(
        self,
        rpc: ClusterRpc,
        settings: tuple[Device, int | None],
        on_move: WeakMethod[Callable[[int], None]],
    ) -> None:
        """`on_move` gets the new epoch, if blocks were made where their slots no longer are."""
        self._rpc, self._settings, self._on_move = rpc, settings, on_move
        self._entries: list[_Entry] = []
        self._cuts: list[Any] = []
        self._dropped: defaultdict[str, deque[Key]] = defaultdict(deque)
        self._lock, self._telling = threading.Lock(), asyncio.Lock()
        self._is_due = False

    def dropped(self, address: str) -> list[Key]:
        """The blocks on a worker that were dropped since it was last asked."""
        keys, queue = [], self._dropped.get(address)
        with self._lock:
            while queue:
                keys.append(queue.popleft())
        return keys

    def record(self, plan: Plan, token: str, homes: list[str], values: dict[Value, Any]) -> None:
        """Adds handles to the blocks that a call has left to `values`."""
        _, inputs, sources, kept, _ = plan.derived(recipe)
        # The caller may change its arrays.
        given = [np.array(values[x]) if x.on_host else values[x].key for x in inputs]
        blocks = {}
        with self._lock:
            for value, (name, behind) in zip(kept, sources.items(), strict=True):
                key = task_key(name, token)
                values[value] = Remote(key, None, self._dropped[homes[name.worker]])
                blocks[key] = ref(values[value]), behind
            pinned = [values[x].future for x in inputs if not x.on_host]
            self._add(_Entry(plan, token, homes, given, pinned, blocks, self._rpc.session))

    def abort(self, plan: Plan, token: str, homes: list[str]) -> None:
        """Has the workers stop a call, and free what it has made."""
        with self._lock:
            self._entries.append(_Entry(plan, token, homes, [], [], {}))
        self._rpc.client.loop.add_callback(self._tell)

    def cut(self, handles: Sequence[Remote]) -> None:
        """Forgets how these blocks were made, once all that came of them is safe with Dask."""
        with self._lock:
            self._cuts += [handle.key for handle in handles]
            self._schedule(0)

    def flush(self) -> None:
        """Waits until the scheduler knows of every block."""
        if self._entries or self._cuts or self._telling.locked():
            self._rpc.call_workers(lambda: asyncio.shield(self._tell()))

    def close(self, handles: list[Remote]) -> None:
        """Gives up these blocks, and every one that the scheduler has not heard of."""
        with self._lock:
            self._entries = [entry._replace(blocks={}) for entry in self._entries]
        if self._rpc.client.status == "running":
            self._rpc.client.loop.add_callback(self._release, handles)

    async def _release(self, handles: list[Remote]) -> None:
        async with self._telling:  # or a batch that is on its way would claim them again
            _let_go(handles)

    def _add(self, entry: _Entry) -> None:
        self._entries.append(entry)
        self._schedule(len(entry.homes))

    def _schedule(self, n_workers: int) -> None:
        if not self._is_due:
            self._is_due, loop = True, self._rpc.client.loop
            delay = _DELAY_SECONDS + _DELAY_PER_WORKER * n_workers
            loop.add_callback(loop.call_later, delay, self._tell)

    async def _tell(self) -> None:
        client = self._rpc.client
        async with self._telling:
            with self._lock:
                self._is_due = False
                if client.status != "running":  # a client that reconnects settles what is left
                    return
                entries, self._entries, cuts, self._cuts = self._entries, [], self._cuts, []
                self._dropped.clear()  # the batch frees those too
                session, handles = self._rpc.session, list[Remote]()
                for n, entry in enumerate(entries):
                    alive = [handle for x, _ in entry.blocks.values() if (handle := x())]
                    for handle in alive:
                        handle.future = Future(handle.key, client)
                    if entry.session == session:
                        handles += alive
                    else:  # lost, like the blocks that Dask knew of
                        entries[n] = entry._replace(blocks={})
                        _let_go(alive)
            if not (entries or cuts):
                return
            batch = _batch(self._settings, entries, {handle.key for handle in handles}, cuts)
            if (reply := await self._send(batch, session)) is None:
                _let_go(handles)  # or their futures would never finish
            elif reply["epoch"] is not None and (on_move := self._on_move()):
                on_move(reply["epoch"])

    async def _send(self, batch: Batch, session: object) -> Any:
        client, name, pickled = self._rpc.client, uuid.uuid4().hex, pickle.dumps(batch, 5)
        for _ in range(_ATTEMPTS):
            try:
                if client.status == "running" and self._rpc.session == session:
                    adopt = client.scheduler.mgdense_adopt
                    return await adopt(client=client.id, name=name, batch=pickled)
            except (OSError, RuntimeError) as error:
                logger.info("could not tell the scheduler of new blocks: %r", error)
        return None


def _let_go(handles: list[Remote]) -> None:
    """Dask cancels a future that is released."""
    for handle in handles:
        if handle.future:
            handle.future.release()


def _batch(
    settings: tuple[Device, int | None], entries: list[_Entry], alive: set[Key], cuts: list[Any]
) -> Batch:
    needed, batch = set(alive), Batch([], defaultdict(list), defaultdict(list), cuts)
    for plan, token, homes, inputs, _, blocks, _ in reversed(entries):
        for address in set(homes):
            batch.tokens[address].append(token)
        if sources := {key: behind for key, (_, behind) in blocks.items() if key in needed}:
            needed.update(inputs[n] for behind in sources.values() for n in behind or ())
            batch.calls.append(Call(settings, token, plan.derived(_pickled_tasks), inputs, sources))
            for key in alive.intersection(sources):
                batch.keys[homes[key[1]]].append(key)
    batch.calls.reverse()
    return batch
