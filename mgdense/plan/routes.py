"""How a plan's steps are dealt out to a cluster: as direct calls, or as the tasks of a graph."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mgdense.expr import work
from mgdense.layout import Shape
from mgdense.plan.steps import CLIENT, Given, Plan, Step, Value

MOST_DIRECT_WORKERS = 32
MOST_DIRECT_BYTES = 16 << 20
"""Past either, merging on the client is slower than a tree of tasks."""


@dataclass(frozen=True)
class Job:
    """Steps for one worker to run in a row. Values are numbered: the inputs, then each result."""

    steps: tuple[tuple[work.Work, bool, tuple[int, ...], tuple[int, ...]], ...]
    """Each step's work, whether NumPy does it, its inputs, and those that it reads last."""
    outputs: tuple[int, ...]
    stored: tuple[tuple[int, Shape], ...]
    """The inputs that are stored blocks, with the shapes that they had when they were made."""


@dataclass(eq=False)
class Call:
    job: Job
    inputs: list[Value]
    outputs: list[Step]
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    known_at: set[str] = field(default_factory=set)
    """The workers that have the job already, and need only its name."""


class Wave(NamedTuple):
    """The client's steps, and then one concurrent call to each worker."""

    local: Call
    calls: dict[int, Call]


def _call(steps: Sequence[Step], outputs: list[Step]) -> Call:
    made = set(steps)
    inputs = list(dict.fromkeys(x for step in steps for x in step.inputs if x not in made))
    numbers = {value: number for number, value in enumerate([*inputs, *steps])}
    last_reader: dict[Value, Step] = {x: step for step in steps for x in step.inputs if x in made}
    for output in outputs:
        last_reader.pop(output, None)
    listed = []
    for step in steps:
        finished = tuple(numbers[x] for x in step.inputs if last_reader.get(x) is step)
        listed.append((step.work, step.on_cpu, tuple(numbers[x] for x in step.inputs), finished))
    read = {x for step in steps if not isinstance(step.work, work.Describe) for x in step.inputs}
    held = (x for x in inputs if x in read and not x.in_numpy)
    leaves = (x for x in held if isinstance(x, Given) and x.leaf is not None)
    stored = tuple((numbers[x], x.shape) for x in leaves)
    return Call(Job(tuple(listed), tuple(numbers[x] for x in outputs), stored), inputs, outputs)


def _call_within(plan: Plan, steps: Sequence[Step]) -> Call:
    """A call that returns whatever the rest of the plan needs from it."""
    inside = set(steps)
    read = (x for step in plan.steps if step not in inside for x in step.inputs)
    needed = {*plan.keep, *plan.fetch, *read}
    return _call(steps, [step for step in steps if step in needed])


def one_call(plan: Plan) -> Call:
    return _call_within(plan, plan.steps)


def direct_waves(plan: Plan) -> list[Wave] | None:
    """The plan as direct calls, if it reads blocks where they lie and its results are small."""
    if plan.keep and not all(isinstance(value, Given) for value in plan.keep):
        return None
    n_workers = plan.n_workers
    ready: dict[Value, int] = {}  # the first wave in which the client has a value
    placed: dict[Value, tuple[int, int]] = {}  # a worker step's wave and worker
    for step in plan.steps:
        wave = max((ready.get(x, 0) for x in step.inputs), default=0)
        if step.on_cpu:
            ready[step] = wave
            continue
        if step.after or isinstance(step.work, work.Load | work.Store | work.Call):
            return None
        worker = (step.slot or 0) % n_workers
        held = [x for x in step.inputs if not x.in_numpy]
        wave = max([wave, *(placed[x][0] for x in held if x in placed)])
        if any((x.slot or 0) % n_workers != worker for x in held):
            return None
        if any(placed[x][0] != wave for x in held if x in placed):
            return None  # nothing stays on a worker from one call to the next
        placed[step] = wave, worker
        if step.in_numpy:
            ready[step] = wave + 1
    sent = {x for step in plan.steps if step in placed for x in step.inputs if x.in_numpy}
    moved = sum(value.nbytes for value in {*sent, *(ready.keys() & placed.keys())})
    if (
        moved > MOST_DIRECT_BYTES
        or len({worker for _, worker in placed.values()}) > MOST_DIRECT_WORKERS
    ):
        return None
    local: list[list[Step]] = [[] for _ in range(max(ready.values(), default=0) + 1)]
    groups: dict[tuple[int, int], list[Step]] = {}
    for step in plan.steps:
        (groups.setdefault(placed[step], []) if step in placed else local[ready[step]]).append(step)
    waves = [Wave(_call_within(plan, steps), {}) for steps in local]
    for (wave, worker), steps in groups.items():
        waves[wave].calls[worker] = _call_within(plan, steps)
    return waves


class GraphParts(NamedTuple):
    before: Call
    """The client's steps before the graph."""
    tasks: dict[Step, Call]
    """Each task, under the last of its steps."""
    gathered: list[Step]
    after: Call


def graph_parts(plan: Plan) -> GraphParts:
    """Client work between two workers' steps joins the graph, which saves a round trip."""
    waits: set[Value] = set()
    for step in plan.steps:
        if step.slot is not CLIENT or any(x in waits for x in step.inputs):
            waits.add(step)
    remote: set[Value] = set()
    for step in reversed(plan.steps):
        if step.slot is not CLIENT or step in remote:
            remote.update(x for x in (step, *step.inputs) if x in waits)
    after = [step for step in plan.steps if step in waits and step not in remote]
    needed = {*plan.fetch, *(x for step in after for x in step.inputs)}
    steps = [step for step in plan.steps if step in remote]
    return GraphParts(
        _call_within(plan, [step for step in plan.steps if step not in waits]),
        _chains(steps, {*needed, *plan.keep}, plan.n_workers),
        [step for step in steps if step in needed],
        _call_within(plan, after),
    )


def _chains(steps: list[Step], outputs: Collection[Value], n_workers: int) -> dict[Step, Call]:
    """Joins each step to its only reader on the same worker, since a task costs a round trip."""
    readers = Counter(x for step in steps for x in (*step.inputs, *step.after))
    chains: dict[Value, list[Step]] = {}
    for step in steps:
        made = [x for x in step.inputs if x in chains]
        chain = []
        if len(made) == 1 and readers[source := made[0]] == 1 and source not in outputs:
            paced = any(x.urgent or x.after for x in (chains[source][-1], step))
            if not paced and ((source.slot or 0) - (step.slot or 0)) % n_workers == 0:
                chain = chains.pop(source)
        chains[step] = [*chain, step]
    return {chain[-1]: _call(chain, chain[-1:]) for chain in chains.values()}
