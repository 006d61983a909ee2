"""Runs a loop on a cluster, as one direct call for each *segment* of about a second.

Between segments, the state is backed up when that is due. After a failure, the loop resumes from
the last backed-up state. Only the final state gets lineage: the steps since that backup.
"""

from __future__ import annotations

import pickle
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from mgdense.plan.programs.lineage import Lineage
from mgdense.plan.programs.loop_body import Body, Unrolled
from mgdense.plan.programs.rounds import LoopProgram
from mgdense.plan.steps import Value
from mgdense.runtime.base import Steps
from mgdense.runtime.client.backups import BackupRequests
from mgdense.runtime.client.cluster_rpc import ClusterRpc
from mgdense.runtime.client.direct import DirectRoute, NeedsGraph
from mgdense.runtime.client.endpoints import Endpoints
from mgdense.runtime.client.lineage import LineageLog, Remote
from mgdense.runtime.dask_internals import clients
from mgdense.runtime.protocol.keys import new_token
from mgdense.runtime.worker.server import UNREACHABLE, Segment

_BLOCKED_SECONDS = 300.0
"""After a worker has found another's port blocked, no loop waits for one again this soon."""


class LoopRoute:
    def __init__(
        self,
        rpc: ClusterRpc,
        endpoints: Endpoints,
        direct: DirectRoute,
        lineage: LineageLog,
        backups: BackupRequests,
    ) -> None:
        self._rpc, self._endpoints, self._direct = rpc, endpoints, direct
        self._lineage, self._backups = lineage, backups
        self._idle_meshes: list[tuple[list[str], str]] = []
        self._blocked_until = 0.0

    def run(
        self,
        body: Body,
        programs: list[LoopProgram],
        inputs: list[Any],
        steps: int,
        show: Callable[[int], None],
        backs_up: bool,
    ) -> Steps:
        state, constants = inputs[: len(body.state)], inputs[len(body.state) :]
        tuning, safe = body.plan.limits.tuning, (now := Steps(state, 0))
        pending: tuple[Future[bool], Steps] | None = None
        while now.taken < steps and not now.is_done:
            if pending and pending[0].done():
                safe, pending = pending[1] if pending[0].result() else safe, None
            try:
                now = self._segment(body, programs, now, safe, constants, steps)
            except NeedsGraph as failure:
                return safe._replace(cause=str(failure), generations=0)
            show(now.taken)
            blocks = [now.state[n] for n in body.kept]
            if not blocks:
                safe = now
            elif not backs_up or (now.taken >= steps or now.is_done):
                continue
            elif not pending and (started := self._backups.start(blocks, True, tuning)):
                pending = started, now
        if backs_up and blocks and not _is_recomputable(body, now.generations):
            if not self._backups.wait_for(blocks, cut=True, insist=False):
                return safe._replace(cause="a worker left as the loop ended", generations=0)
            return now._replace(generations=0)
        return now

    def _segment(
        self,
        body: Body,
        programs: list[LoopProgram],
        now: Steps,
        safe: Steps,
        constants: Sequence[Any],
        steps: int,
    ) -> Steps:
        token, homes = new_token(clients.name(self._rpc.client)), list[str]()
        values = dict(zip(body.inputs, [*now.state, *constants], strict=True))
        try:
            self._rpc.renew_demand(body.plan.limits.n_workers)
            if not (homes := self._endpoints.homes(body.plan.limits.n_workers)):
                raise NeedsGraph("a worker is missing, or out of the client's reach")
            segment = self._described(body, steps - now.taken, homes, len(programs) > 1)
            self._direct.run(programs, values, token, homes, segment)
            if len(outcomes := {tuple(values[x.returned[0]].tolist()) for x in programs}) > 1:
                raise NeedsGraph("the workers disagreed on when it ends")
            taken, is_done = now.taken + (outcome := outcomes.pop())[0], bool(outcome[1])
            state, repeats = [values.get(x) for x in body.state], taken - safe.taken
            if body.kept:
                origin = dict(zip(body.inputs, [*safe.state, *constants], strict=True))
                is_last = is_done or taken >= steps
                for n, handle in self._record(body, origin, repeats * is_last, token, homes):
                    state[n] = handle
        except BaseException as error:
            self._lineage.abort(token, homes)
            if isinstance(error, NeedsGraph) and UNREACHABLE in str(error):
                self._blocked_until = time.monotonic() + _BLOCKED_SECONDS
            raise
        self._idle_meshes += [(homes, segment.mesh)] * bool(segment.peers)
        return Steps(state, taken, is_done, repeats)

    def _described(self, body: Body, steps: int, homes: list[str], exchanges: bool) -> Segment:
        peers, mesh = self._endpoints.ports(homes) if exchanges else [], uuid.uuid4().hex
        if exchanges and (not peers or time.monotonic() < self._blocked_until):
            raise NeedsGraph("the workers cannot reach each other's direct ports")
        with suppress(IndexError):
            if peers and (idle := self._idle_meshes.pop())[0] == homes:
                mesh = idle[1]
        seconds = body.plan.limits.tuning.segment_seconds
        return Segment(steps, seconds, mesh, peers, self._rpc.timeout)

    def _record(
        self, body: Body, values: dict[Value, Any], repeats: int, token: str, homes: list[str]
    ) -> list[tuple[int, Remote]]:
        """The kept blocks' handles. Their lineage is `repeats` steps from `values`; 0 is none."""
        inputs = body.inputs if _is_recomputable(body, repeats) else []
        stored = [n for n, x in enumerate(inputs) if not x.on_host] if inputs else None
        kept = [replace(body.state[n]) for n in body.kept]
        made = Lineage([], inputs, dict.fromkeys(body.kept.values(), stored), kept, False)
        tasks = partial(pickle.dumps, Unrolled(body, repeats) if inputs else None, 5)
        self._lineage.record(made, tasks, token, homes, values)
        return [*zip(body.kept, map(values.__getitem__, kept), strict=True)]


def _is_recomputable(body: Body, repeats: int) -> bool:
    tuning = body.plan.limits.tuning
    has_sent = any(x.on_host and x.nbytes > tuning.small_bytes for x in body.inputs)
    return 0 < repeats * max(len(body.plan.steps), 1) <= tuning.recomputed_tasks and not has_sent
