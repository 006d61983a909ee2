"""A worker's end of the direct route. It runs programs, and holds their blocks for Dask."""

from __future__ import annotations

import asyncio
import pickle
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from dask.utils import typename
from distributed import Status

from mgdense.backends.base import Block, Device
from mgdense.errors import MgdenseError
from mgdense.plan.programs.rounds import LoopProgram
from mgdense.plan.programs.stages import WorkerProgram
from mgdense.runtime.base import Recent
from mgdense.runtime.dask_internals import servers, stores, workers
from mgdense.runtime.execution.executor import Executor
from mgdense.runtime.execution.loops import Loop
from mgdense.runtime.protocol.connections import Connection, Listener
from mgdense.runtime.protocol.keys import Key, client_of, task_key, token_of
from mgdense.runtime.worker import memory_limit
from mgdense.runtime.worker.exchange import CallEnded, Exchange, Mailbox
from mgdense.runtime.worker.mesh import Endpoint, Mesh, PeerLost

UNKNOWN_PROGRAM = "does not know the program"
UNREACHABLE = "cannot reach a peer's direct port"
_SWEEP_SECONDS = 1.0
_NETWORKS = ("tcp", "tls", "ucx", "ucxx")
"""Beside any other transport, a port would be a way in that the cluster does not have."""

Reply = list[Any] | str | bytes
"""The values that a program returns, or why it must run as a graph, or its pickled error."""


class Segment(NamedTuple):
    """What a loop's program is to do in one call."""

    steps: int
    seconds: float
    mesh: str
    """The name of the connections to use."""
    peers: list[Endpoint]
    timeout: float


class Request(NamedTuple):
    device: Device
    threads: int | None
    token: str
    name: str
    program: WorkerProgram | LoopProgram | None
    """None if the worker should have it already."""
    inputs: list[Any]
    """NumPy arrays, and the keys of blocks."""
    addresses: Sequence[str]
    """Of all workers, if the program receives anything."""
    dropped: list[Key]
    """Waiting blocks that nobody wants any more."""
    segment: Segment | None = None


class _Declined(Exception):
    """Says why tasks must do the work: Dask spills and fetches between those."""


def drop_foreign_causes(error: BaseException) -> None:
    """If a library's exception behind ours cannot be pickled, Dask drops our type too."""
    if isinstance(error, MgdenseError):
        error.__cause__ = error.__context__ = None


class Server:
    def __init__(self, worker: Any, executors: Callable[[Device, int | None], Executor]) -> None:
        self._worker, self._executors = worker, executors
        self._programs: Recent[WorkerProgram | LoopProgram] = Recent(512)
        self._meshes: WeakValueDictionary[tuple[str, int], Mesh] = WeakValueDictionary()
        self._recent_meshes: Recent[Mesh] = Recent(32)
        """It keeps those alive that no loop is using."""
        self._looping: list[str] = []
        """The tokens of the loops that are running."""
        self.exchange = Exchange(worker)
        self._listener: Listener | None = None
        self._waiting: set[Key] = set()
        """The blocks in the worker's store that Dask's state does not list yet."""
        self._lock = threading.RLock()
        self._reserved = 0
        """The bytes that running programs may come to hold."""
        self._turns = threading.Semaphore(workers.task_threads(worker))
        self._seen: set[str] = set()
        self._threads = servers.new_threads(worker, "mgdense-direct", sys.maxsize)
        workers.extensions(worker)["mgdense"] = self
        servers.handlers(worker).update(
            mgdense_endpoint=self._endpoint, mgdense_run=self._handle, mgdense_settle=self._settle
        )
        servers.call_periodically(worker, "mgdense", _SWEEP_SECONDS, self._free_abandoned)
        servers.call_periodically(worker, "mgdense-peers", _SWEEP_SECONDS, self._report_peers)

    def close(self) -> None:
        self.exchange.end({*self.exchange.tokens(), *self._looping})
        if self._listener:
            self._listener.close()

    def _endpoint(self) -> tuple[int, bytes] | tuple[()]:
        """The port and the secret for connections, if there can be any."""
        worker, scheme = self._worker, self._worker.address.partition(":")[0]
        if self._listener is None and scheme in _NETWORKS:
            tls = servers.listening_tls(worker) if scheme == "tls" else None
            with suppress(OSError):  # its address may be one that a router forwards to it
                self._listener = Listener(worker.ip, tls, self.answer, self._join)
        return (self._listener.port, self._listener.secret) if self._listener else ()

    def _mesh(self, name: str, slot: int) -> Mesh:
        """After a death, one worker may have several slots."""
        with self._lock:
            mesh = self._meshes.get((name, slot)) or Mesh(name, slot)
            self._meshes[name, slot] = mesh
            self._recent_meshes.put((name, slot), mesh)
        return mesh

    def _join(self, to: tuple[str, int, int], connection: Connection) -> None:
        name, receiver, sender = to
        self._mesh(name, receiver).accept(sender, connection)

    async def _handle(self, request: bytes) -> bytes:
        def answer() -> bytes:
            return pickle.dumps(self.answer(pickle.loads(request)), 5)

        return await asyncio.wrap_future(self._threads.submit(answer))

    def answer(self, request: Request) -> Reply:
        """An error tells the peers nothing: they wait until the client has it and ends the call."""
        self._drop(request.dropped)
        if (program := request.program) is not None:
            self._programs.put(request.name, program)
        elif (program := self._programs.get(request.name)) is None:
            return UNKNOWN_PROGRAM
        try:
            # A program with peers must not queue: the one ahead may wait for it through a third.
            with nullcontext() if program.exchanges else self._turns:
                self._reserve(program.peak_bytes, request.device)
                try:
                    if isinstance(program, LoopProgram):
                        return self._repeat(program, request)
                    return self._run(program, request)
                finally:
                    with self._lock:
                        self._reserved -= program.peak_bytes
        except _Declined as declined:
            return str(declined)
        except (CallEnded, MemoryError) as error:
            return f"failed with {error!r}"
        except Exception as error:
            if self._worker.status in (Status.closing, Status.closed):
                return "is closing"
            drop_foreign_causes(error)
            return servers.pickle_error(error)

    def _run(self, program: WorkerProgram, request: Request) -> list[Any]:
        executor, token = self._executors(request.device, request.threads), request.token
        inputs = self._read_blocks(program, request)
        if executor.memory:
            executor.memory.prepare(program, inputs, lambda: program.peak_bytes, is_whole=True)
        with Mailbox(self.exchange, token, program, request.addresses) as mailbox:
            outputs = executor.run(program, inputs, mailbox.begin_step, mailbox)
        made = dict(zip(program.outputs, outputs, strict=True))
        if program.kept:
            self._keep(token, {task_key(name, token): made[x] for x, name in program.kept.items()})
        return [made[value] for value in program.returned]

    def _repeat(self, program: LoopProgram, request: Request) -> list[Any]:
        token, segment, mesh = request.token, request.segment, None
        assert segment is not None

        def watch() -> None:
            if token in self.exchange.ended:
                raise CallEnded("the call was given up")

        def tick(count: int) -> bool:
            watch()
            return time.monotonic() < deadline

        executor = self._executors(request.device, request.threads)
        inputs, deadline = self._read_blocks(program, request), time.monotonic() + segment.seconds
        if program.exchanges:
            is_secure = self._worker.address.startswith("tls:")
            tls = servers.connecting_tls(self._worker) if is_secure else None
            mesh = self._mesh(segment.mesh, program.id.worker)
            mesh.begin(segment.peers, tls, segment.timeout, watch)
        self._looping.append(token)
        try:
            returned, kept = Loop(executor, program, inputs, mesh).run(segment.steps, tick)
        except PeerLost as error:
            raise _Declined(UNREACHABLE if error.is_silent else f"lost a peer ({error})") from None
        finally:
            self._looping.remove(token)
        names = zip(program.kept.values(), kept, strict=True)
        self._keep(token, {task_key(name, token): block for name, block in names})
        return returned

    def _reserve(self, needed: int, device: Device) -> None:
        if not needed:
            return
        if self._worker.status is not Status.running:
            raise _Declined(f"is {self._worker.status.name}")
        limiter = workers.extensions(self._worker).get(memory_limit.NAME)
        if device == "cpu" and limiter and not limiter.fits(needed):
            raise _Declined("is short of memory")
        with self._lock:
            if self._reserved + needed > stores.room_before_spilling(self._worker, device):
                raise _Declined("would have to spill")
            self._reserved += needed

    def _read_blocks(self, program: WorkerProgram | LoopProgram, request: Request) -> list[Any]:
        """The request's inputs, with blocks in place of keys."""
        worker, pairs = self._worker, [*zip(program.inputs, request.inputs, strict=True)]
        keys = (key for value, key in pairs if not value.on_host)
        with self._lock, suppress(KeyError):  # Dask's own thread may drop a block meanwhile
            if all(stores.is_readable_in_place(worker, key, request.device) for key in keys):
                return [item if value.on_host else worker.data[item] for value, item in pairs]
        raise _Declined("has spilled or lost a block")

    def _keep(self, token: str, blocks: dict[Key, Block]) -> None:
        with self._lock:
            if token not in self.exchange.ended:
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
        self.exchange.end(tokens := set(tokens))
        worker, blocks = self._worker, {}
        with self._lock:
            for key in self._waiting.intersection(keys):
                with suppress(KeyError, MemoryError):  # the scheduler then has it made again
                    blocks[key] = worker.data[key]
                self._drop([key])
            sizes = workers.store(worker, blocks) if blocks else {}
            self._drop([key for key in self._waiting if token_of(key) in tokens])
        return [(key, sizes[key], typename(type(block))) for key, block in blocks.items()]

    async def _report_peers(self) -> None:
        """Names the workers that it has yet to connect to. Dask would try for ever."""
        if peers := servers.unconnected_peers(worker := self._worker):
            with suppress(OSError, RuntimeError):  # the worker is closing
                report = servers.scheduler_rpc(worker).mgdense_unreached
                await report(address=worker.address, peers=peers)

    async def _free_abandoned(self) -> None:
        """Ends the calls of clients that have gone, and frees their blocks."""
        with self._lock:
            tokens = {*map(token_of, self._waiting), *self._looping} | self.exchange.tokens()
        old, self._seen = tokens & self._seen, tokens
        if old:
            with suppress(OSError):
                present = await servers.scheduler_rpc(self._worker).mgdense_clients()
                self._settle([token for token in old if client_of(token) not in present], ())
