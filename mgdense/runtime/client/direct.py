"""The direct route: one concurrent call to each worker, with no task.

It changes no stored block. So if a worker, a block or a connection is lost, or memory is short, the
same plan can run as a graph, with the same bits. Any other error on a worker is raised as it is.
"""

from __future__ import annotations

import asyncio
import pickle
import select
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from mgdense.plan.programs.rounds import LoopProgram
from mgdense.plan.programs.stages import WorkerProgram
from mgdense.plan.steps import Value
from mgdense.progress import tracked
from mgdense.runtime.base import Settings
from mgdense.runtime.client.cluster_rpc import ClusterRpc
from mgdense.runtime.client.endpoints import Endpoints
from mgdense.runtime.client.lineage import LineageLog
from mgdense.runtime.dask_internals import servers
from mgdense.runtime.protocol.connections import Connection
from mgdense.runtime.worker.server import UNKNOWN_PROGRAM, Reply, Request, Segment

Program = WorkerProgram | LoopProgram
RequestMaker = Callable[[Program, bool], Request]
"""Makes a program's request. Unless it is told to send the program, it may give only its name."""
Results = dict[Program, list[Any]]


class NeedsGraph(Exception):
    """Says why the call must run as a graph."""


class _StepFailed(Exception):
    """Carries a worker's pickled error, which must not be taken for a connection's `OSError`."""


class DirectRoute:
    def __init__(
        self, rpc: ClusterRpc, endpoints: Endpoints, lineage: LineageLog, settings: Settings
    ) -> None:
        self._rpc, self._lineage = rpc, lineage
        self._endpoints, self._settings = endpoints, settings
        self._known_at: WeakKeyDictionary[Program, set[str]] = WeakKeyDictionary()
        """The workers that have a program already, and need only its name."""

    def run(
        self,
        programs: Sequence[Program],
        values: dict[Value, Any],
        token: str,
        homes: list[str],
        segment: Segment | None = None,
    ) -> None:
        """Adds what the programs return to `values`."""

        def request(program: Program, in_full: bool) -> Request:
            address = homes[program.id.worker]
            if in_full := in_full or address not in self._known_at.get(program, ()):
                self._known_at.setdefault(program, set()).add(address)
            return Request(
                *self._settings,
                token,
                program.name,
                program if in_full else None,
                [values[x] if x.on_host else values[x].key for x in program.inputs],
                homes if program.exchanges else (),
                self._lineage.dropped(address),
                segment,
            )

        addresses = [homes[program.id.worker] for program in programs]
        try:
            if connections := self._endpoints.take(addresses):
                results = self._over_connections(programs, connections, request, homes)
                self._endpoints.give_back(addresses, connections)
            else:
                results = self._over_handlers(programs, request, homes)
        except _StepFailed as failed:
            raise servers.unpickle_error(*failed.args) from None
        except NeedsGraph:
            self._endpoints.forget_homes()
            raise
        except OSError as error:
            self._endpoints.forget()
            raise NeedsGraph(f"a worker was cut off ({error!r})") from None
        for program in programs:
            values.update(zip(program.returned, results[program], strict=True))

    def tracked(
        self, programs: Sequence[WorkerProgram], token: str, homes: list[str]
    ) -> AbstractContextManager[None]:
        async def steps_left() -> int:
            workers = (servers.rpc(self._rpc.client, x) for x in addresses)
            return sum(await asyncio.gather(*(x.mgdense_steps_left(token=token) for x in workers)))

        addresses = {homes[program.id.worker] for program in programs}
        labels = (step.label for program in programs for step in program.steps)
        return tracked(labels, lambda: self._rpc.call_scheduler(steps_left))

    def _over_connections(
        self,
        programs: Sequence[Program],
        connections: list[Connection],
        request: RequestMaker,
        homes: list[str],
    ) -> Results:
        watch, poller, pending, results = partial(self._check_workers, homes), select.poll(), {}, {}
        try:
            for program, connection in zip(programs, connections, strict=True):
                connection.send(request(program, False), watch)
                poller.register(connection.socket, select.POLLIN)
                pending[connection.socket.fileno()] = program, connection
            while pending:
                if not (events := poller.poll(1e3 * self._rpc.poll)):
                    watch()
                for descriptor, _ in events:
                    program, connection = pending[descriptor]
                    if (reply := connection.receive(watch)) == UNKNOWN_PROGRAM:
                        connection.send(request(program, True), watch)
                        continue
                    results[program] = _results_of(reply, homes[program.id.worker])
                    poller.unregister(descriptor)
                    del pending[descriptor]
        except BaseException:
            for connection in connections:  # a late reply would be taken for the next call's
                connection.close()
            raise
        return results

    def _over_handlers(
        self, programs: Sequence[Program], request: RequestMaker, homes: list[str]
    ) -> Results:
        async def call(program: Program) -> list[Any]:
            client, address = self._rpc.client, homes[program.id.worker]
            async with asyncio.timeout(self._rpc.timeout):  # Dask's own wait may be longer
                await servers.connect(client, address)
            run = servers.rpc(client, address).mgdense_run
            for in_full in (False, True):
                if (sent := await run(request=pickle.dumps(request(program, in_full), 5))) is None:
                    raise ConnectionError(f"{address} has restarted")
                if (reply := pickle.loads(sent)) != UNKNOWN_PROGRAM:
                    break
            return _results_of(reply, address)

        pending = self._rpc.start(lambda: asyncio.gather(*map(call, programs)))
        try:
            while not wait([pending], self._rpc.poll).done:
                self._check_workers(homes)
            return dict(zip(programs, pending.result(), strict=True))
        finally:
            pending.cancel()

    def _check_workers(self, homes: list[str]) -> None:
        self._rpc.check_network(self._rpc.status())
        if not self._rpc.live_workers() >= set(homes):
            raise NeedsGraph("a worker left during the call")


def _results_of(reply: Reply, address: str) -> list[Any]:
    if isinstance(reply, bytes):
        raise _StepFailed(reply)
    if isinstance(reply, str):
        raise NeedsGraph(f"{address} {reply}")
    return reply
