"""Divides a plan into the stages of a direct call, each of which is one round trip."""

from __future__ import annotations

import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from mgdense.plan.costs import peak_bytes, sure_bytes
from mgdense.plan.lower.pacing import PANELS_IN_FLIGHT
from mgdense.plan.lower.sweeps import is_swept
from mgdense.plan.programs.program import Program, program_of
from mgdense.plan.programs.tasks import Name, names
from mgdense.plan.steps import CLIENT, Plan, Role, Step, Value

URGENT, AWAITED_BY_PEER, OWN = range(3)
"""The priorities of steps that are ready, of which the lowest runs first."""


class ProgramId(NamedTuple):
    stage: int
    worker: int


class Sender(NamedTuple):
    """A worker program from which another one receives values."""

    id: ProgramId
    values: dict[int, Value]
    """By rank."""
    is_prompt: bool
    """Whether its first message is cut from stored blocks, and so waits for no other work."""


class Dependencies(NamedTuple):
    waiters: list[list[int]]
    """By register, the steps that wait for it."""
    missing: list[int]
    """By step, how many values it waits for."""
    uses: list[int]
    """By register, how often it is read. An output counts once more."""
    priorities: list[tuple[int, bool, int, int]]
    """By step. The last item is the step's own number."""


@dataclass(frozen=True, eq=False, kw_only=True)
class WorkerProgram(Program):
    """One worker's part in one stage. The client sends or names its inputs."""

    id: ProgramId
    sent: dict[Value, tuple[int, list[ProgramId]]]
    """For each value that other programs receive, its rank and those programs."""
    senders: list[Sender]
    """In the order in which they are needed."""
    returned: list[Value]
    kept: dict[Value, Name]
    peak_bytes: int
    panel_bytes: int
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    @cached_property
    def incoming_bytes(self) -> int:
        """The room to leave for messages that are on their way."""
        return min(sum(x.nbytes for x in self.received), PANELS_IN_FLIGHT * self.panel_bytes)

    @cached_property
    def dependencies(self) -> Dependencies:
        found = Dependencies(
            [[] for _ in self.values], [0] * len(self.steps), [0] * len(self.values), []
        )
        for number, step in enumerate(self.steps):
            for value in dict.fromkeys(step.awaited):
                if (register := self.registers.get(value, -1)) >= len(self.inputs):
                    found.waiters[register].append(number)
                    found.missing[number] += 1
            found.priorities.append((*self._priority(step), number))
        for register in (*self.output_registers, *(x for step in self.code for x in step.reads)):
            found.uses[register] += 1
        return found

    def _priority(self, step: Step) -> tuple[int, bool, int]:
        if step.urgent or step.output not in self.sent:
            return URGENT if step.urgent else OWN, False, 0
        # Receivers are served in a ring from this worker on, so that none is served last by all.
        receiver = self.sent[step.output][1][0].worker
        return AWAITED_BY_PEER, receiver < self.id.worker, receiver


class Stage(NamedTuple):
    """The client's program, and then one concurrent call to each worker."""

    local: Program
    remote: list[WorkerProgram]


def direct_stages(plan: Plan) -> list[Stage] | str:
    """The plan as a direct call, or else why it cannot run that way."""
    if obstacle := next(filter(None, (_obstacle(plan, step) for step in plan.steps)), None):
        return obstacle
    on_client, makers = _schedule(plan)
    last = max([0, *on_client.values(), *(maker.stage for maker in makers.values())])
    local: list[list[Step]] = [[] for _ in range(last + 1)]
    remote: dict[ProgramId, list[Step]] = defaultdict(list)
    for step in plan.steps:
        made = step.output
        (remote[makers[made]] if made in makers else local[on_client[made]]).append(step)
    stages = [Stage(program_of(plan, steps), []) for steps in local]
    wanted = {*plan.outputs, *(x for stage in stages for x in stage.local.inputs)}
    for program in _worker_programs(plan, remote, makers, wanted):
        carried = sum(x.nbytes for x in (*program.inputs, *program.returned) if x.on_host)
        if carried > program.tuning.carried_bytes:
            return f"{carried:,} bytes pass between the client and one worker"
        # While it waited for a peer, it would load its whole share, which Dask could not spill.
        if program.exchanges and any(step.work.reads_file for step in program.steps):
            return "it reads a file, and workers exchange values meanwhile"
        stages[program.id.stage].remote.append(program)
    return stages


def _obstacle(plan: Plan, step: Step) -> str | None:
    """Long work, and a user's, is left to tasks, between which Dask can spill and report."""
    if step.slot is CLIENT:
        return None
    if step.work.reads_file and not plan.derived(_only_sweeps):
        return "it reads or writes a file"
    if reason := step.work.needs_task:
        return reason
    return "a stored block changes its worker" if changes_worker(plan, step) else None


def changes_worker(plan: Plan, step: Step) -> bool:
    worker = plan.limits.worker
    stored = (x for x in step.inputs if x in plan.given and not x.on_host)
    return step.role is Role.MOVE or any(worker(x.slot) != worker(step.slot) for x in stored)


def _only_sweeps(plan: Plan) -> bool:
    """Such a plan stores nothing, and a worker can read each block while it works on the last."""
    keeps = any(not value.on_host for value in plan.outputs)
    return not keeps and is_swept(plan.steps, plan.outputs, plan.limits)


def _schedule(plan: Plan) -> tuple[dict[Value, int], dict[Value, ProgramId]]:
    """The stage in which the client makes each of its values, and the makers of the others."""
    merges_on_client, named = _merges_on_client(plan), plan.derived(names)
    ready: dict[Value, int] = {}
    makers: dict[Value, ProgramId] = {}
    for step in plan.steps:
        if step.slot is CLIENT or (step.on_host and merges_on_client):
            stages = (makers[x].stage + 1 if x in makers else ready.get(x, 0) for x in step.inputs)
            ready[step.output] = max(stages, default=0)
        else:
            stages = (makers[x].stage if x in makers else ready.get(x, 0) for x in step.awaited)
            makers[step.output] = ProgramId(max(stages, default=0), named[step.output].worker)
    return ready, makers


def _merges_on_client(plan: Plan) -> bool:
    """Whether the client does all NumPy work. The tree of merges is the same either way."""
    partials = [step.output for step in plan.steps if step.output.on_host and not step.on_host]
    tuning = plan.limits.tuning
    return sum(max(x.nbytes, tuning.partial_bytes) for x in partials) <= tuning.merged_bytes


def _makes_large_blocks(plan: Plan) -> bool:
    """A pass that makes whole blocks on its way could take a CPU worker past its limit."""
    made = (sure_bytes(step, {}) for step in plan.steps)
    return plan.limits.room_bytes is not None and max(made, default=0) > plan.limits.panel_bytes


def _worker_programs(
    plan: Plan,
    groups: dict[ProgramId, list[Step]],
    makers: dict[Value, ProgramId],
    wanted: set[Value],
) -> list[WorkerProgram]:
    named, made_by = plan.derived(names), {step.output: step for step in plan.steps}
    received: dict[ProgramId, dict[ProgramId, dict[int, Value]]] = defaultdict(dict)
    sent: dict[ProgramId, dict[Value, tuple[int, list[ProgramId]]]] = defaultdict(dict)
    holders: dict[tuple[Value, int], ProgramId] = {}  # so that nothing travels to a worker twice
    for own in sorted(groups):
        for value in dict.fromkeys(x for step in groups[own] for x in step.awaited):
            if makers.get(value, own) != own:
                sender, rank = holders.get((value, own.worker), makers[value]), named[value].rank
                received[own].setdefault(sender, {})[rank] = value
                sent[sender].setdefault(value, (rank, []))[1].append(own)
                holders[value, own.worker] = own

    def is_prompt(sender: ProgramId, values: dict[int, Value]) -> bool:
        cuts = (made_by[x] for x in values.values() if makers[x] == sender)
        return any(cut.urgent and makers.keys().isdisjoint(cut.awaited) for cut in cuts)

    programs, peak = [], 0
    keeps = any(x in makers and not x.on_host for x in plan.outputs)
    if sent or keeps or _makes_large_blocks(plan):
        peak = peak_bytes(plan, sorted(plan.steps, key=lambda x: makers.get(x.output, (0,))[0]))
    for own, steps in groups.items():
        alone = program_of(plan, steps, [step.output for step in steps if step.output in wanted])
        program = WorkerProgram(
            steps,
            [x for x in alone.inputs if x not in makers],
            alone.outputs,
            alone.stored,
            alone.tuning,
            received=[x for values in received[own].values() for x in values.values()],
            id=own,
            sent=sent[own],
            senders=[Sender(*pair, is_prompt(*pair)) for pair in received[own].items()],
            returned=[x for x in alone.outputs if x.on_host],
            kept={x: named[x] for x in alone.outputs if not x.on_host},
            peak_bytes=peak,
            panel_bytes=plan.limits.panel_bytes,
        )
        programs.append(program)
    return programs
