"""Runs a plan as one Dask graph."""

from __future__ import annotations

import asyncio
import math
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any

from dask.task_spec import Task, TaskRef
from distributed import Client, Future, KilledWorker

from mgdense.backends.base import WorkerInfo
from mgdense.backends.detect import choose_device, detect_gpus
from mgdense.errors import DataLostError, DeviceError
from mgdense.expr.dtypes import HostArray
from mgdense.layout import SMALL_BYTES
from mgdense.plan.explain import traffic
from mgdense.plan.pacing import panel_bytes
from mgdense.plan.steps import CLIENT, Given, Step, Value, in_order
from mgdense.runtime.base import Runtime, run_here
from mgdense.runtime.placement import Placement, task_key
from mgdense.runtime.worker import GpuSetup, run_step, worker_info

# Blocks are few, since each costs a task, yet small enough to spill.
_MOST_BLOCK_BYTES = {"cuda": 4 << 30, "cpu": 256 << 20}
_BLOCKS_PER_MEMORY = 8
_POLL_SECONDS = 1.0
_SLOW_OVER_TCP = 10**9


class Graph(Runtime):
    def __init__(
        self,
        client: Client,
        device: str,
        threads: int | None,
        timeout: float,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        if not isinstance(client, Client) or client.asynchronous:
            raise TypeError(
                f"client must be a synchronous distributed.Client, got {client!r}; "
                "wrap a cluster or an address in Client(...), or leave it out to run embedded"
            )
        self.client = client
        self._threads = threads
        self._timeout = timeout
        self._on_close = on_close
        self._held: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        self._check_connected()
        client.register_plugin(Placement())
        n_workers = self._await_workers()
        chosen = (
            "cpu" if device == "cpu" else choose_device(device, [*client.run(detect_gpus).values()])
        )
        super().__init__(chosen, threads, n_workers)
        self._block_bytes = _MOST_BLOCK_BYTES[chosen]
        self._warned_of_tcp = False
        if chosen == "cuda":
            client.register_plugin(GpuSetup())
            memory = min(worker.memory for worker in self.workers())
            self.panel_bytes = panel_bytes(memory)
            # A power of two, so that the default parts do not follow small changes in free memory.
            share = memory // _BLOCKS_PER_MEMORY
            self._block_bytes = min(self._block_bytes, 1 << max(share.bit_length() - 1, 24))

    def run(
        self, keep: Sequence[Value], fetch: Sequence[Value]
    ) -> tuple[list[Any], list[HostArray]]:
        steps = in_order([*keep, *fetch])
        before, remote, after = _by_place(steps)
        values: dict[Value, Any] = {}
        wanted = {*fetch, *(x for step in (*remote, *after) for x in step.inputs)}
        self._run_on_client(before, values, wanted)
        futures: dict[Value, Future[Any]] = {}
        if remote:
            self._warn_of_tcp(remote)
            needed = {*fetch, *(x for step in after for x in step.inputs)}
            gathered = [step for step in remote if step in needed]
            futures = self._submit(remote, {*keep, *gathered}, values)
            values.update(zip(gathered, self._finish(futures, gathered), strict=True))
        self._run_on_client(after, values, set(fetch))
        self._held.update(futures[x] for x in keep if x in futures)
        handles = [x.data if isinstance(x, Given) else futures[x] for x in keep]
        return handles, [x.data if isinstance(x, Given) else values[x] for x in fetch]

    def default_parts(self, nbytes: int) -> int:
        return self.n_workers * max(1, math.ceil(nbytes / (self.n_workers * self._block_bytes)))

    def workers(self) -> tuple[WorkerInfo, ...]:
        return tuple(self.client.run(worker_info, self.device).values())

    def holds(self, handle: Future[Any]) -> bool:
        return bool(handle.status == "finished")

    def close(self) -> None:
        self.closed = True
        for future in list(self._held):
            future.release()
        if self._on_close:
            self._on_close()

    def _warn_of_tcp(self, steps: list[Step]) -> None:
        moved = 0 if self._warned_of_tcp else traffic(steps, [], self.n_workers).between_workers
        if moved >= _SLOW_OVER_TCP:
            self._warned_of_tcp = True
            if not self._ask("mgdense_homes", count=1)[0].startswith("ucx"):
                faster = "; UCX (the cu12-ucx or cu13-ucx extra) is about 100 times faster"
                warnings.warn(
                    f"this call moves {moved / 1e9:.1f} GB between workers over TCP"
                    f"{faster if self.device == 'cuda' else ''}. explain() shows what moves",
                    RuntimeWarning,
                    stacklevel=6,
                )

    def _run_on_client(
        self, steps: list[Step], values: dict[Value, Any], wanted: set[Value]
    ) -> None:
        with self.cpu.active():
            run_here(steps, values, wanted, self.cpu, self.cpu, lambda given: given.data)

    def _submit(
        self, steps: list[Step], outputs: set[Value], values: dict[Value, Any]
    ) -> dict[Value, Future[Any]]:
        self._check_connected()
        token = uuid.uuid4().hex  # under an old key, Dask would serve an old result
        keys: dict[Value, Any] = {}
        graph = {}
        for number, step in enumerate(steps):
            slot = (step.slot or 0) % self.n_workers
            inputs = [
                TaskRef(keys[x]) if x in keys else self._argument(x, values, slot)
                for x in step.inputs
            ]
            keys[step] = key = task_key(step.label, token, slot, number - step.urgent * len(steps))
            after: dict[str, Any] = {
                f"after_{n}": TaskRef(keys[x]) for n, x in enumerate(step.after)
            }
            device = "cpu" if step.on_cpu else self.device
            graph[key] = Task(key, run_step, device, self._threads, step.work, *inputs, **after)
        wanted = [step for step in steps if step in outputs]
        futures = self.client.get(graph, [keys[step] for step in wanted], sync=False)
        return dict(zip(wanted, futures, strict=True))

    def _argument(self, value: Value, values: dict[Value, Any], slot: int) -> Any:
        data = value.data if isinstance(value, Given) else values[value]
        if not value.in_numpy:
            if data.cancelled():
                raise _lost()
            return data
        if value.nbytes <= SMALL_BYTES:
            return data
        # Inside the graph it would stay on the scheduler for as long as any result does.
        self._await_workers()
        home = self._ask("mgdense_homes", count=self.n_workers)[slot]
        return self.client.scatter([data], workers=[home], hash=False)[0]

    def _finish(self, futures: dict[Value, Future[Any]], gathered: list[Step]) -> list[Any]:
        pending = list(futures.values())
        try:
            while pending:
                try:
                    pending[-1].exception(timeout=min(_POLL_SECONDS, self._timeout))
                except TimeoutError:
                    self._await_workers()
                for future in pending:
                    if future.status in ("error", "cancelled"):
                        future.result()  # raises, with the worker's traceback
                pending = [future for future in pending if future.status != "finished"]
            return list(self.client.gather([futures[step] for step in gathered]))
        except CancelledError as error:
            self._check_connected()
            raise _lost() from error
        except KilledWorker as error:
            raise DeviceError(f"a step killed every worker that ran it: {error}") from error

    def _await_workers(self) -> int:
        deadline = time.monotonic() + self._timeout
        while not (count := self._ask("mgdense_live_workers", timeout=self._timeout)):
            if time.monotonic() > deadline:
                raise DeviceError(
                    f"the cluster has had no workers for {self._timeout:g} s; "
                    "start some, or raise timeout="
                )
            time.sleep(0.1)
        return int(count)

    def _ask(self, handler: str, **arguments: Any) -> Any:
        self._check_connected()

        async def ask() -> Any:
            answer = getattr(self.client.scheduler, handler)(**arguments)
            return await asyncio.wait_for(answer, self._timeout)

        try:
            return self.client.sync(ask)
        except OSError as error:
            raise DeviceError(f"the scheduler did not answer within {self._timeout:g} s") from error

    def _check_connected(self) -> None:
        if self.client.status != "running":
            raise DeviceError(
                f"the Dask client is {self.client.status}, not connected to a scheduler; "
                "make a new Client and a new Context"
            )


def _lost() -> DataLostError:
    return DataLostError(
        "blocks sent from the client were lost with their worker and cannot be recomputed; "
        "send the data again, or use ctx.read, whose blocks can be read again"
    )


def _by_place(steps: list[Step]) -> tuple[list[Step], list[Step], list[Step]]:
    """Splits steps into the client's before the graph, the graph's, and the client's after it.

    Client work between two workers' steps joins the graph, which saves a round trip.
    """
    waits: set[Value] = set()
    for step in steps:
        if step.slot is not CLIENT or any(x in waits for x in step.inputs):
            waits.add(step)
    remote: set[Value] = set()
    for step in reversed(steps):
        if step.slot is not CLIENT or step in remote:
            remote.update(x for x in (step, *step.inputs) if x in waits)
    return (
        [step for step in steps if step not in waits],
        [step for step in steps if step in remote],
        [step for step in steps if step in waits and step not in remote],
    )
