"""A worker's end of the direct route. It runs legs, and holds their blocks for the scheduler."""

from __future__ import annotations

import asyncio
import pickle
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, cast

from dask.utils import typename
from distributed import Status
from tornado.ioloop import PeriodicCallback

from mgdense.backends.base import Backend, Block, Device
from mgdense.plan.programs.stages import Leg
from mgdense.runtime.base import Recent
from mgdense.runtime.execution.executor import run_job
from mgdense.runtime.execution.legs import run_leg
from mgdense.runtime.protocol.connections import Listener
from mgdense.runtime.protocol.keys import Key, client_of, task_key, token_of
from mgdense.runtime.worker import memory_limit
from mgdense.runtime.worker.exchange import Desk, Post

UNKNOWN_LEG = "does not know the leg"
_SWEEP_SECONDS = 1.0
_NETWORKS = ("tcp", "tls", "ucx", "ucxx")
"""Beside any other transport, a port would be a way in that the cluster does not have."""

Reply = list[Any] | str
"""The values that a leg returns, or why it did not run to its end."""


class Request(NamedTuple):
    device: Device
    threads: int | None
    token: str
    name: str
    leg: Leg | None
    """None if the worker should have it already."""
    inputs: list[Any]
    """NumPy arrays, and the keys of blocks."""
    peers: Sequence[str]
    dropped: list[Key]
    """Waiting blocks that nobody wants any more."""


class _Refusal(Exception):
    """Says why tasks must do it: Dask spills and fetches between those."""


def _weight(store: Any) -> float:
    return float(store.fast.total_weight + store.fast.offset)


class Station:
    def __init__(self, worker: Any, backends: Callable[[Device, int | None], Backend]) -> None:
        self._worker, self._backends = worker, backends
        self._legs: Recent[Leg] = Recent(512)
        self._post = Post(worker)
        self._listener: Listener | None = None
        self._waiting: set[Key] = set()
        """The blocks in the worker's store that Dask's state does not list yet."""
        self._lock = threading.Lock()
        self._reserved = 0
        """The bytes that running legs may come to hold."""
        self._turns = threading.Semaphore(worker.state.nthreads)
        self._seen: set[str] = set()
        # A leg that exchanges must not queue: the one ahead may wait for it through a third worker.
        self._threads = ThreadPoolExecutor(sys.maxsize, "mgdense-direct")
        worker.executors["mgdense-direct"] = self._threads  # which the worker then shuts down
        worker.extensions["mgdense"] = self  # which it closes
        worker.handlers.update(
            mgdense_endpoint=self._line, mgdense_run=self._handle, mgdense_settle=self._settle
        )
        for name, chore in {"mgdense": self._sweep, "mgdense-peers": self._report_peers}.items():
            worker.periodic_callbacks[name] = PeriodicCallback(chore, 1e3 * _SWEEP_SECONDS)
            worker.periodic_callbacks[name].start()

    def close(self) -> None:
        self._post.end(self._post.tokens())
        if self._listener:
            self._listener.close()

    def _line(self) -> tuple[int, bytes] | tuple[()]:
        """The port and the secret for lines, if there can be any."""
        worker, scheme = self._worker, self._worker.address.partition(":")[0]
        if self._listener is None and scheme in _NETWORKS:
            tls = worker.security.get_listen_args("worker")["ssl_context"]
            with suppress(OSError):  # its address may be one that a router forwards to it
                self._listener = Listener(worker.ip, tls if scheme == "tls" else None, self.run)
        return (self._listener.port, self._listener.secret) if self._listener else ()

    async def _handle(self, request: bytes) -> bytes:
        def answer() -> bytes:
            return pickle.dumps(self.run(pickle.loads(request)), 5)

        return await asyncio.wrap_future(self._threads.submit(answer))

    def run(self, request: Request) -> Reply:
        device, threads, token, name, leg, inputs, peers, dropped = request
        self._drop(dropped)
        if leg is not None:
            self._legs.put(name, leg)
        elif (leg := self._legs.get(name)) is None:
            return UNKNOWN_LEG
        try:
            with self._turns if leg.is_alone else nullcontext(), self._room(leg, device):
                given = self._given(leg, inputs, device)
                backends = self._backends(device, threads), self._backends("cpu", threads)
                with Desk(self._post, token, leg, peers) as desk:
                    if leg.is_alone:
                        outputs = run_job(leg.job, given, *backends, desk.begin_step)
                    else:
                        outputs = run_leg(leg, given, *backends, desk)
                made = dict(zip(leg.job.outputs, outputs, strict=True))
                if leg.kept:
                    self._keep(token, {task_key(x, token): made[v] for v, x in leg.kept.items()})
            return [made[value] for value in leg.returned]
        except _Refusal as refusal:
            return str(refusal)
        except Exception as error:  # the graph runs it again, and raises with the traceback
            return f"failed with {error!r}"

    @contextmanager
    def _room(self, leg: Leg, device: Device) -> Iterator[None]:
        data, needed = self._worker.data, leg.peak_bytes
        if needed and self._worker.status is not Status.running:
            raise _Refusal(f"is {self._worker.status.name}")
        room = self._worker.extensions.get(memory_limit.NAME) if device == "cpu" else None
        if room and not room.fits(needed):
            raise _Refusal("is short of memory")
        store = getattr(data, "device_buffer" if device == "cuda" else "host_buffer", data)
        with self._lock:
            is_bounded = needed and hasattr(store, "n")
            if is_bounded and _weight(store) + self._reserved + needed > store.n:
                raise _Refusal("would have to spill")
            self._reserved += needed
        try:
            yield
        finally:
            with self._lock:
                self._reserved -= needed

    def _given(self, leg: Leg, inputs: list[Any], device: Device) -> list[Block]:
        """The inputs, with blocks for keys."""
        data = self._worker.data
        unspilled = getattr(data, "device" if device == "cuda" else "fast", data)
        tiers = self._worker.extensions.get("mgdense-tiers") if device == "cuda" else None
        is_at_hand = tiers.is_at_hand if tiers else unspilled.__contains__
        pairs = [*zip(leg.given, inputs, strict=True)]
        with self._lock:
            if not all(value.on_host or is_at_hand(item) for value, item in pairs):
                raise _Refusal("has spilled or lost a block")
            blocks = {item: data[item] for value, item in pairs if not value.on_host}
        if tiers:
            tiers.protect([*blocks])
            if cast(Any, self._backends(device, None)).uses_host:
                scanned = {key: blocks[key] for value, key in pairs if value in leg.job.scanned}
                blocks |= tiers.recalled(scanned, leg.peak_bytes, whole=True)
        return [item if value.on_host else blocks[item] for value, item in pairs]

    def _keep(self, token: str, blocks: dict[Key, Block]) -> None:
        with self._lock:
            if token not in self._post.ended:
                self._waiting.update(blocks)
                for key, block in blocks.items():
                    self._worker.data[key] = block

    def _drop(self, keys: Collection[Key]) -> None:
        with self._lock:
            for key in self._waiting.intersection(keys):
                self._waiting.remove(key)
                with suppress(KeyError):
                    del self._worker.data[key]

    def _settle(self, tokens: Collection[str], keys: Collection[Key]) -> list[tuple[Key, int, str]]:
        """Ends these calls, and hands `keys` to Dask. Gives the size and type of those it found."""
        self._post.end(tokens := set(tokens))
        worker, blocks = self._worker, {}
        with self._lock:
            for key in self._waiting.intersection(keys):
                self._waiting.remove(key)
                with suppress(KeyError, MemoryError):  # the scheduler then has it made again
                    blocks[key] = worker.data[key]
                with suppress(KeyError):
                    del worker.data[key]
            sizes = worker.update_data(blocks)["nbytes"] if blocks else {}
            unwanted = [key for key in self._waiting if token_of(key) in tokens]
        self._drop(unwanted)
        return [(key, sizes[key], typename(type(block))) for key, block in blocks.items()]

    async def _report_peers(self) -> None:
        """Names the workers that it has yet to connect to. Dask would try for ever."""
        worker, pool = self._worker, self._worker.rpc
        peers = [x for x in pool._connecting if not (pool.available.get(x) or pool.occupied.get(x))]
        if peers and not pool.semaphore.locked():
            with suppress(OSError, RuntimeError):  # the worker is closing
                await worker.scheduler.mgdense_unreached(address=worker.address, peers=peers)

    async def _sweep(self) -> None:
        """Frees what a client has left that has gone."""
        with self._lock:
            tokens = {*map(token_of, self._waiting)} | self._post.tokens()
        old, self._seen = tokens & self._seen, tokens
        if old:
            with suppress(OSError):
                present = await self._worker.scheduler.mgdense_clients()
                self._settle([token for token in old if client_of(token) not in present], ())
