"""The graph route: a plan as Dask tasks, sent in one message."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any

from dask.task_spec import Task, TaskRef
from distributed import Future, KilledWorker

from mgdense.backends.base import Device
from mgdense.errors import DataLostError, DeviceError
from mgdense.layout import SMALL_BYTES, as_slice, spans
from mgdense.plan.routes import GraphParts
from mgdense.plan.steps import Value
from mgdense.runtime.jobs import run_each
from mgdense.runtime.placement import task_key
from mgdense.runtime.scheduler_link import POLL_SECONDS, SchedulerLink
from mgdense.runtime.worker import run_task

Futures = dict[Value, "Future[Any]"]


class GraphRoute:
    def __init__(
        self, link: SchedulerLink, device: Device, threads: int | None, n_workers: int
    ) -> None:
        self._link = link
        self._settings = (device, threads)
        self._n_workers = n_workers

    def run(self, parts: GraphParts, keep: list[Value], values: dict[Value, Any]) -> Futures:
        """Waits for the tasks, adds the gathered values to `values`, and gives `keep`'s futures."""
        futures = self._submit(parts, {*keep, *parts.gathered}, values)
        gathered = self._results(list(futures.values()), [futures[step] for step in parts.gathered])
        values.update(zip(parts.gathered, gathered, strict=True))
        return futures

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """One task for each worker, with a run of the items."""
        self._link.check_connected()
        token, graph = uuid.uuid4().hex, {}
        for slot, span in enumerate(spans(len(items), -(-len(items) // self._n_workers))):
            key = task_key("scan", slot, slot, token)
            graph[key] = Task(key, run_each, self._settings[1], function, items[as_slice(span)])
        futures = self._link.client.get(graph, list(graph), sync=False)
        return [result for results in self._results(futures, futures) for result in results]

    def _results(self, pending: list[Future[Any]], wanted: list[Future[Any]]) -> list[Any]:
        try:
            while pending:
                try:
                    pending[-1].exception(timeout=min(POLL_SECONDS, self._link.timeout))
                except TimeoutError:
                    self._link.await_workers()
                for future in pending:
                    if future.status in ("error", "cancelled"):
                        future.result()  # raises, with the worker's traceback
                pending = [future for future in pending if future.status != "finished"]
            return list(self._link.client.gather(wanted))
        except CancelledError as error:
            self._link.check_connected()
            raise _lost() from error
        except KilledWorker as error:
            raise DeviceError(f"a step killed every worker that ran it: {error}") from error

    def _submit(self, parts: GraphParts, outputs: set[Value], values: dict[Value, Any]) -> Futures:
        self._link.check_connected()
        token = uuid.uuid4().hex  # under an old key, Dask would serve an old result
        keys: dict[Value, Any] = {}
        graph = {}
        for number, (step, call) in enumerate(parts.tasks.items()):
            slot = (step.slot or 0) % self._n_workers
            inputs = [
                TaskRef(keys[x]) if x in keys else self._argument(x, values[x], slot)
                for x in call.inputs
            ]
            after: dict[str, Any] = {
                f"after_{n}": TaskRef(keys[x]) for n, x in enumerate(step.after)
            }
            rank = number - step.urgent * len(parts.tasks)
            keys[step] = key = task_key(step.label, slot, rank, token)
            graph[key] = Task(key, run_task, *self._settings, call.job, *inputs, **after)
        wanted = [step for step in parts.tasks if step in outputs]
        futures = self._link.client.get(graph, [keys[step] for step in wanted], sync=False)
        return dict(zip(wanted, futures, strict=True))

    def _argument(self, value: Value, data: Any, slot: int) -> Any:
        if not value.in_numpy:
            if data.cancelled():
                raise _lost()
            return data
        if value.nbytes <= SMALL_BYTES:
            return data
        # Inside the graph it would stay on the scheduler for as long as any result does.
        home = self._link.homes(self._n_workers)[slot]
        return self._link.client.scatter([data], workers=[home], hash=False)[0]


def _lost() -> DataLostError:
    return DataLostError(
        "blocks were lost with their worker and cannot be recomputed, because they were sent from "
        "the client or their lineage was cut after many updates; send the data again, or use "
        "ctx.read, whose blocks can be read again"
    )
