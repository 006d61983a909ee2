"""How a plan's steps are dealt out as jobs: one in all, as direct calls, or as tasks of a graph."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mgdense.expr import work
from mgdense.plan.steps import CLIENT, Plan, Step, Value

MOST_DIRECT_WORKERS = 32
MOST_DIRECT_BYTES = 16 << 20
"""Past either, merging on the client is slower than a tree of tasks."""


@dataclass(frozen=True, eq=False)
class Job:
    """Steps for one process to run in a row."""

    steps: Sequence[Step]
    inputs: list[Value]
    outputs: list[Value]
    read_last: list[list[Value]]
    """For each step, the values that can go after it."""
    stored: list[Value]
    """The inputs that are stored blocks, whose shapes a recomputation must not have changed."""
    name: str = field(default_factory=lambda: uuid.uuid4().hex)


class Wave(NamedTuple):
    """The client's job, and then one concurrent call to each worker."""

    local: Job
    remote: dict[int, Job]


def _job(plan: Plan, steps: Sequence[Step], outputs: list[Value] | None = None) -> Job:
    """By default it returns whatever the rest of the plan needs from it."""
    made = {step.output for step in steps}
    if outputs is None:
        inside, everywhere = Counter(x for step in steps for x in step.inputs), plan.derived(_uses)
        outputs = [step.output for step in steps if everywhere[step.output] > inside[step.output]]
    last = {x: number for number, step in enumerate(steps) for x in step.inputs}
    read_last: list[list[Value]] = [[] for _ in steps]
    for value in made.difference(outputs) & last.keys():
        read_last[last[value]].append(value)
    read = {x for step in steps if not isinstance(step.work, work.Describe) for x in step.inputs}
    stored = [x for x in last if x in read and x in plan.given and plan.given[x].kind == "block"]
    return Job(steps, [x for x in last if x not in made], outputs, read_last, stored)


def _uses(plan: Plan) -> Counter[Value]:
    return Counter([*plan.outputs, *(x for step in plan.steps for x in step.inputs)])


def one_job(plan: Plan) -> Job:
    return _job(plan, plan.steps)


def direct_waves(plan: Plan) -> list[Wave] | str:
    """The plan as direct calls, or else why it cannot run that way."""
    if not all(value.on_host or value in plan.given for value in plan.outputs):
        return KEEPS_BLOCKS
    n_workers = plan.limits.n_workers
    ready: dict[Value, int] = {}  # the first wave in which the client has a value
    placed: dict[Value, tuple[int, int]] = {}  # the wave and worker of what a worker makes
    for step in plan.steps:
        wave = max((ready.get(x, 0) for x in step.inputs), default=0)
        if step.on_host:
            ready[step.output] = wave
            continue
        if isinstance(step.work, work.Load | work.Store):
            return "it reads or writes a file"
        if isinstance(step.work, work.UserFunction) and step.work.caller:
            return f"it runs a {step.work.caller} function"
        worker = (step.slot or 0) % n_workers
        held = [x for x in step.inputs if not x.on_host]
        if any((x.slot or 0) % n_workers != worker for x in held):
            return "blocks move between workers"
        if step.after:
            return "it works through an operand in panels"
        wave = max([wave, *(placed[x][0] for x in held if x in placed)])
        if any(placed[x][0] != wave for x in held if x in placed):
            return "a worker would have to hold a block from one round trip to the next"
        placed[step.output] = wave, worker
        if step.output.on_host:
            ready[step.output] = wave + 1
    sent = {x for step in plan.steps if step.output in placed for x in step.inputs if x.on_host}
    if (
        moved := sum(x.nbytes for x in {*sent, *(ready.keys() & placed.keys())})
    ) > MOST_DIRECT_BYTES:
        return f"{moved:,} bytes pass through the client, and {MOST_DIRECT_BYTES:,} is the most"
    if (count := len({worker for _, worker in placed.values()})) > MOST_DIRECT_WORKERS:
        return f"it takes {count} workers, and {MOST_DIRECT_WORKERS} is the most"
    local: list[list[Step]] = [[] for _ in range(max(ready.values(), default=0) + 1)]
    groups: dict[tuple[int, int], list[Step]] = {}
    for step in plan.steps:
        made = step.output
        (groups.setdefault(placed[made], []) if made in placed else local[ready[made]]).append(step)
    waves = [Wave(_job(plan, steps), {}) for steps in local]
    for (wave, worker), steps in groups.items():
        waves[wave].remote[worker] = _job(plan, steps)
    return waves


KEEPS_BLOCKS = "it leaves new blocks on the workers"


class GraphParts(NamedTuple):
    before: Job
    """The client's steps before the graph."""
    tasks: list[Job]
    gathered: list[Value]
    after: Job


def graph_parts(plan: Plan) -> GraphParts:
    """Client work between two workers' steps joins the graph, which saves a round trip."""
    waits: set[Value] = set()
    for step in plan.steps:
        if step.slot is not CLIENT or any(x in waits for x in step.inputs):
            waits.add(step.output)
    remote: set[Value] = set()
    for step in reversed(plan.steps):
        if step.slot is not CLIENT or step.output in remote:
            remote.update(x for x in (step.output, *step.inputs) if x in waits)
    after = [step for step in plan.steps if step.output in waits and step.output not in remote]
    needed = {*plan.outputs, *(x for step in after for x in step.inputs)}
    steps = [step for step in plan.steps if step.output in remote]
    return GraphParts(
        _job(plan, [step for step in plan.steps if step.output not in waits]),
        [_job(plan, x, [x[-1].output]) for x in _chains(steps, needed, plan.limits.n_workers)],
        [step.output for step in steps if step.output in needed and step.output.on_host],
        _job(plan, after),
    )


def _chains(steps: list[Step], outputs: Collection[Value], n_workers: int) -> list[list[Step]]:
    """Joins each step to its only reader on the same worker, since a task costs a round trip."""
    readers = Counter(x for step in steps for x in (*step.inputs, *step.after))
    chains: dict[Value, list[Step]] = {}
    for step in steps:
        made, chain = [x for x in step.inputs if x in chains], []
        if len(made) == 1 and readers[source := made[0]] == 1 and source not in outputs:
            paced = any(x.urgent or x.after for x in (chains[source][-1], step))
            if not paced and ((source.slot or 0) - (step.slot or 0)) % n_workers == 0:
                chain = chains.pop(source)
        chain.append(step)
        chains[step.output] = chain
    return list(chains.values())
