"""The graph route: a plan as Dask tasks, sent in one message."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task
from distributed import Future, KilledWorker

from mgdense.errors import DeviceError, MgdenseError, OutOfMemoryError, TransferLost
from mgdense.layout import as_slice, spans
from mgdense.plan.programs.tasks import GraphParts, Name
from mgdense.plan.steps import Plan, Value
from mgdense.progress import tracked
from mgdense.runtime.base import Settings
from mgdense.runtime.client.cluster_rpc import ClusterRpc
from mgdense.runtime.client.lineage import Remote
from mgdense.runtime.dask_internals import clients
from mgdense.runtime.dask_internals.graphs import in_our_span
from mgdense.runtime.execution.executor import run_each
from mgdense.runtime.protocol.keys import new_token, task_key
from mgdense.runtime.worker.plugin import dask_tasks
from mgdense.tuning import Tuning


class GraphRoute:
    def __init__(self, rpc: ClusterRpc, settings: Settings) -> None:
        self._rpc, self._settings = rpc, settings

    def run(self, plan: Plan, parts: GraphParts, values: dict[Value, Any], shown: bool) -> None:
        """Waits for the tasks, and adds the gathered values and handles to the rest to `values`."""
        token = new_token(clients.name(self._rpc.client))
        with self._tracked([name.label for name in parts.tasks], token, shown):
            futures = self._submit(plan, parts, token, values)
            gathered = self._results([*futures.values()], [futures[x] for x in parts.gathered])
        values.update((x, Remote(y.key, y, None)) for x, y in futures.items() if not x.on_host)
        values.update(zip(parts.gathered, gathered, strict=True))

    def map(
        self, function: Callable[[Any], Any], items: Sequence[Any], n_workers: int, shown: bool
    ) -> list[Any]:
        """One task for each worker, with a run of the items."""
        self._rpc.check_connected()
        token, graph = new_token(clients.name(self._rpc.client)), {}
        for slot, span in enumerate(spans(len(items), -(-len(items) // n_workers))):
            key = task_key(Name("scan", slot, slot), token)
            graph[key] = Task(key, run_each, self._settings[1], function, items[as_slice(span)])
        with self._tracked(["scan"] * len(graph), token, shown):
            futures = self._send(graph, list(graph))
            return [result for results in self._results(futures, futures) for result in results]

    def _tracked(self, labels: list[str], token: str, shown: bool) -> AbstractContextManager[None]:
        def count_left() -> int:
            left: int | None = self._rpc.ask("tasks_left", token=token)
            return len(labels) if left is None else left

        return tracked(labels, count_left) if shown else nullcontext()

    def _results(self, futures: list[Future[Any]], wanted: list[Future[Any]]) -> list[Any]:
        try:
            self._await(futures)
            return self._rpc.call_workers(lambda: self._rpc.client.gather(wanted)) if wanted else []
        except BaseException as error:
            # A traceback keeps the futures alive, and with them the work.
            for future in futures:
                future.release()
            if isinstance(error, CancelledError | asyncio.CancelledError):
                self._rpc.check_connected()
                raise _lost() from None
            if isinstance(error, KilledWorker):
                self._rpc.await_workers()  # which finds a worker with another mgdense
                raise self._death(error) from error
            raise

    def _death(self, killed: KilledWorker) -> MgdenseError:
        rpc = self._rpc
        address, nbytes, why = rpc.call_scheduler(lambda: clients.death_record(rpc.client, killed))
        if nbytes:
            return OutOfMemoryError(
                f"a step took the worker {address} to {nbytes:,} bytes, and Dask killed it for "
                "that; use more parts, or raise the workers' memory_limit"
            )
        if any(reason.startswith("silent") for reason in why):
            return DeviceError(
                "every worker that ran a step fell silent (if a step can hold the GIL for "
                f"{rpc.timeout:g} s, raise timeout=): {killed}"
            )
        return DeviceError(
            f"every worker that ran a step died, as from a crash or a host out of memory: {killed}"
        )

    def _await(self, pending: list[Future[Any]]) -> None:
        while pending:
            self._rpc.renew_demand()
            try:
                pending[-1].exception(timeout=self._rpc.poll)
            except TimeoutError:
                self._rpc.check_health()
            for future in pending:
                if future.status in ("error", "cancelled"):
                    future.result()  # raises, with the worker's traceback
            pending = [future for future in pending if future.status != "finished"]

    def _submit(
        self, plan: Plan, parts: GraphParts, token: str, values: dict[Value, Any]
    ) -> dict[Value, Future[Any]]:
        """The graph ends with this call, and so Dask may free scattered inputs after their use."""
        self._rpc.check_connected()
        argument = partial(self._argument, plan.limits.tuning, values)
        graph, keys = dask_tasks(parts.tasks, token, self._settings, argument)
        outputs = {*plan.outputs, *parts.gathered}
        wanted = {value: key for value, key in keys.items() if value in outputs}
        return dict(zip(wanted, self._send(graph, [*wanted.values()]), strict=True))

    def _send(self, graph: dict[Any, Task], keys: list[Any]) -> list[Future[Any]]:
        # Dask would hash every task of a plain dict, which takes longer than sending them.
        layered = HighLevelGraph({"mgdense": graph}, {"mgdense": set()})
        with in_our_span():
            return list(self._rpc.client.get(layered, keys, sync=False))

    def _argument(self, tuning: Tuning, values: dict[Value, Any], value: Value, slot: int) -> Any:
        data = values[value]
        if not value.on_host:
            future: Any = data.future if isinstance(data, Remote) else data
            if future.cancelled():
                raise _lost()
            return future
        if value.nbytes <= tuning.small_bytes:
            return data
        # Inside the graph it would stay on the scheduler for as long as any result does.
        self._rpc.await_workers()
        home, client = self._rpc.ask("homes", count=slot + 1)[slot], self._rpc.client
        try:
            sent = self._rpc.call_workers(lambda: client.scatter([data], [home], hash=False), home)
            return sent[0]
        except (OSError, KeyError) as error:
            raise _lost() from error


def _lost() -> TransferLost:
    return TransferLost(
        "data that the client sent was lost with a worker before it could be used; send it again, "
        "and see the workers' logs for the cause"
    )
