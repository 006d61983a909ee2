"""Runs plans on a Dask cluster, by the direct route where it can and as a graph otherwise."""

from __future__ import annotations

import sys
import weakref
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from distributed import Client

from mgdense.backends.base import WorkerInfo
from mgdense.backends.machine.detect import choose_device, detect_gpus
from mgdense.callers import warn
from mgdense.errors import TransferLost
from mgdense.plan.costs import traffic
from mgdense.plan.programs.lineage import at_risk, lineage_of
from mgdense.plan.programs.loop_body import Body
from mgdense.plan.programs.program import Program
from mgdense.plan.programs.rounds import loop_programs
from mgdense.plan.programs.stages import Stage, direct_stages
from mgdense.plan.programs.tasks import graph_parts
from mgdense.plan.steps import Plan, Value
from mgdense.runtime.base import Item, Location, Runtime, Steps, logger
from mgdense.runtime.client import versions
from mgdense.runtime.client.backups import BackupRequests
from mgdense.runtime.client.cluster_rpc import ClusterRpc
from mgdense.runtime.client.direct import DirectRoute, NeedsGraph
from mgdense.runtime.client.endpoints import Endpoints
from mgdense.runtime.client.graph import GraphRoute
from mgdense.runtime.client.lineage import LineageLog, Remote, pickled_tasks
from mgdense.runtime.client.loops import LoopRoute
from mgdense.runtime.client.probe import describe_slow_link, probe_cluster
from mgdense.runtime.dask_internals import clients, servers
from mgdense.runtime.execution.executor import Executor
from mgdense.runtime.probes import Machine
from mgdense.runtime.protocol.keys import new_token
from mgdense.runtime.scheduler.plugin import Plugin
from mgdense.runtime.worker import inquiries, probes
from mgdense.tuning import DEFAULT

_MISSING, _OUT_OF_REACH = "a worker is missing or silent", "the client cannot reach the workers"


class Cluster(Runtime):
    _is_open = False

    def __init__(
        self,
        client: Client,
        device: str,
        threads: int | None,
        timeout: float,
        on_close: Callable[[], None] | None = None,
        n_workers: int = 1,
    ) -> None:
        """Waits until the cluster has `n_workers`."""
        if not isinstance(client, Client) or client.asynchronous:
            raise TypeError(
                f"client must be a synchronous distributed.Client, got {client!r}; "
                "wrap a cluster or an address in Client(...), or leave it out to run embedded"
            )
        self.client = client
        self._on_close = on_close
        self._held: weakref.WeakSet[Remote] = weakref.WeakSet()
        self._links_checked = False
        self._rpc = rpc = ClusterRpc(client, timeout, weakref.WeakMethod(self._set_up))
        rpc.check_connected()
        status = rpc.await_workers(n_workers)
        found = [] if device == "cpu" else [*rpc.on_workers(detect_gpus).values()]
        chosen = "cpu" if device == "cpu" else choose_device(device, found)
        super().__init__(chosen, threads, status.workers)
        self.epoch = status.epoch
        self._executor = Executor(self.cpu, self.cpu)
        self._settings = settings = chosen, threads
        self._endpoints = Endpoints(rpc)
        self._lineage = LineageLog(rpc, settings, weakref.WeakMethod(self._moved))
        self._direct = DirectRoute(rpc, self._endpoints, self._lineage, settings)
        self._graph = GraphRoute(rpc, settings)
        self._backups = BackupRequests(rpc, self._lineage, settings)
        self._loop = LoopRoute(rpc, self._endpoints, self._direct, self._lineage, self._backups)
        self._is_open = True
        self._set_up_workers()
        self._memory = min((x.memory for x in self.workers()), default=sys.maxsize)
        if chosen == "cuda":
            self._host_memory = min(rpc.on_workers(inquiries.host_room).values(), default=0)
        else:
            self.tasks_at_once = max(rpc.call_scheduler(client.nthreads).values(), default=1)
            self._cpu_panel_room = 3 * self._block_bytes // 4
            self.room_bytes = min(rpc.on_workers(inquiries.step_room).values(), default=None)

    def _set_up(self) -> None:
        rpc, client = self._rpc, self.client
        versions.check(
            "the scheduler", rpc.call_scheduler(lambda: client.run_on_scheduler(versions.probe()))
        )
        rpc.call_scheduler(lambda: client.register_plugin(Plugin()))
        servers.shorten_logs(client)
        if self._is_open:  # it has reconnected, perhaps to a new scheduler, or been restarted
            self._set_up_workers()
            self._endpoints.forget()
            self._lineage.flush()

    def _set_up_workers(self) -> None:
        plugin = versions.worker_setup(self.device)
        self._rpc.call_workers(lambda: self.client.register_plugin(plugin))

    def run(self, plan: Plan, values: dict[Value, Any]) -> None:
        self._rpc.renew_demand(self.n_workers)
        self._warn_of_slow_links(plan)
        stages = self._stages(plan)
        if cause := stages if isinstance(stages, str) else self._try_directly(plan, stages, values):
            self._run_as_graph(plan, values, cause)
        handles = [values[x] for x in plan.outputs if not x.on_host]
        if any(map(self.lost, handles)):  # a plan may hand on blocks that no step reads
            raise TransferLost("the call's blocks were lost as it ended; run it again")
        self._held.update(handles)
        if self.backs_up:
            copies, results, is_quick = plan.derived(at_risk)
            self._back_up([values[x] for x in copies])
            if is_quick or self.backup is True:
                self._back_up([values[x] for x in results])
            else:
                self._backups.start([values[x] for x in results], False, self.tuning)

    def _back_up(self, handles: Sequence[Remote]) -> None:
        if not self._backups.wait_for(handles, cut=False, insist=self.backup is True):
            raise TransferLost(
                "blocks were lost with a worker before they could be backed up; run the call "
                "again, and see the workers' logs for the cause"
            )

    def repeat(
        self, body: Body, inputs: list[Any], steps: int, show: Callable[[int], None]
    ) -> Steps:
        if isinstance(programs := loop_programs(body), str):
            return Steps(inputs, 0, cause=programs)
        if not self._endpoints.dask_ports.are_open:
            return Steps(inputs, 0, cause=_OUT_OF_REACH)
        taken = self._loop.run(body, programs, inputs, steps, show, self.backs_up)
        self._held.update(x for x in taken.state if type(x) is Remote)
        return taken

    def _try_directly(self, plan: Plan, stages: list[Stage], values: dict[Value, Any]) -> str:
        """Returns why the plan must run as a graph after all, or else an empty string."""
        token, homes = new_token(clients.name(self.client)), list[str]()
        try:
            for local, remote in stages:
                self._run_on_client(local, values)
                if remote:
                    if not (homes := homes or self._endpoints.homes(plan.limits.n_workers)):
                        is_open = self._endpoints.dask_ports.are_open
                        raise NeedsGraph(_MISSING if is_open else _OUT_OF_REACH)
                    bar = self._direct.tracked(remote, token, homes) if self.progress else None
                    with bar or nullcontext():
                        self._direct.run(remote, values, token, homes)
            if not (made := plan.derived(lineage_of)).kept:
                return ""
            self._lineage.record(made, partial(plan.derived, pickled_tasks), token, homes, values)
        except BaseException as error:
            self._lineage.abort(token, homes)
            if isinstance(error, NeedsGraph):
                return str(error)
            raise
        if made.has_only_copy:  # which Dask must know of, to save it from a worker that retires
            self._lineage.flush()
        return ""

    def _run_as_graph(self, plan: Plan, values: dict[Value, Any], cause: str) -> None:
        logger.info("running as a graph, since %s", cause)
        parts = plan.derived(graph_parts)
        self._run_on_client(parts.before, values)
        if parts.tasks:
            self._lineage.flush()
            self._graph.run(plan, parts, values, self.progress)
        self._run_on_client(parts.after, values)

    def _run_on_client(self, program: Program, values: dict[Value, Any]) -> None:
        if program.steps:
            outputs = self._executor.run(program, [values[x] for x in program.inputs])
            values.update(zip(program.outputs, outputs, strict=True))

    def map(self, function: Callable[[Any], Item], items: Sequence[Any]) -> list[Item]:
        self._rpc.renew_demand(self.n_workers)
        return self._graph.map(function, items, self.n_workers, self.progress)

    def route(self, plan: Plan) -> str:
        if isinstance(stages := self._stages(plan), str):
            return f"one graph of {len(plan.derived(graph_parts).tasks)} tasks, since {stages}"
        trips = sum(bool(stage.remote) for stage in stages)
        return f"direct, in {trips} round trip{'s' * (trips != 1)}" if trips else "on the client"

    @property
    def _block_bytes(self) -> int:
        return max(self.block_bytes, self.tuning.least_block_bytes)

    def default_parts(self, nbytes: int) -> int:
        return self.bounded_parts(nbytes, self._block_bytes)

    def workers(self) -> tuple[WorkerInfo, ...]:
        return tuple(self._rpc.on_workers(inquiries.worker_info, self.device).values())

    def probe(self) -> Machine:
        return probe_cluster(self._rpc, self.device)

    def pools(self) -> list[tuple[int, int]]:
        """What each GPU worker may take, and the size of its GPU."""
        return [*self._rpc.on_workers(inquiries.pool_and_gpu_bytes).values()]

    def holds(self, handle: Remote) -> bool:
        return handle.future is None or handle.future.status in ("finished", "pending")

    def lost(self, handle: Remote) -> bool:
        return bool(handle.future and handle.future.cancelled() and clients.is_running(self.client))

    def futures(self, handles: Sequence[Remote]) -> list[Any]:
        self._lineage.flush()
        return [handle.future for handle in handles]

    def spread(self) -> None:
        self.check_open()
        workers, epoch = self._rpc.ask("spread")
        if epoch != self.epoch or workers > self.n_workers:
            self._rpc.check_versions(epoch)
            self._endpoints.forget_homes()
            # The count never shrinks, so that a death changes no default.
            self.n_workers, self.epoch = max(self.n_workers, workers), epoch

    def _moved(self, epoch: int) -> None:
        self._endpoints.forget_homes()
        self.epoch = epoch

    def misplaced(self, handles: Sequence[Any]) -> list[int]:
        keys = [future.key for future in self.futures(handles)]
        return list(self._rpc.ask("misplaced", keys=keys, n_workers=self.n_workers))

    def room_to_keep(self, needed: int) -> int:
        if needed <= (memory := self.n_workers * (self.worker_memory + self.host_memory)):
            return memory
        return memory + sum(self._rpc.on_workers(inquiries.spill_room).values())

    def can_hold(self, nbytes: int) -> bool:
        self._lineage.flush()
        held: int = self._rpc.ask("held_bytes")
        share = DEFAULT.gpu_held_share if self.device == "cuda" else DEFAULT.host_held_share
        return held + nbytes <= self.n_workers * (share * self.worker_memory + self.host_memory)

    def would_store(self, nbytes: int, scratch: int) -> bool:
        """Dask can spill what is stored already, so only the total counts."""
        return nbytes <= self.n_workers * (self.worker_memory + self.host_memory)

    def locations(self, handles: Sequence[Remote]) -> list[Location | None]:
        keys = [handle.key for handle in handles]
        found = ChainMap(*self._rpc.on_workers(inquiries.locations, keys).values())
        return [found.get(key) for key in keys]

    def cut_lineage(self, handles: Sequence[Any], is_overdue: bool) -> bool:
        if self.backup is True:
            self._backups.wait_for(handles, cut=True, insist=True)
        elif self.backs_up:
            return self._backups.start(handles, True, self.tuning, is_overdue) is not None
        else:
            self._lineage.cut(handles)
        return True

    def close(self) -> None:
        self.closed = True
        self._endpoints.close()
        self._lineage.close(list(self._held))
        if self._on_close:
            self._on_close()

    def _stages(self, plan: Plan) -> list[Stage] | str:
        return plan.derived(direct_stages) if self._endpoints.dask_ports.are_open else _OUT_OF_REACH

    def _warn_of_slow_links(self, plan: Plan) -> None:
        moved = 0 if self._links_checked else plan.derived(traffic).between_workers
        if moved >= self.tuning.warned_traffic_bytes:
            self._links_checked = True
            ends = self._rpc.on_workers(probes.link_end, self.device)
            if slow := describe_slow_link(ends.values()):
                warn(
                    f"this call moves {moved / 1e9:.1f} GB between workers {slow}. "
                    "explain() shows what moves",
                    RuntimeWarning,
                )
