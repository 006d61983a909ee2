"""How a plan's steps are dealt out as jobs: one in all, or as the tasks of a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from mgdense.expr import work
from mgdense.plan.costs import scanned
from mgdense.plan.programs.spilling import for_spilling
from mgdense.plan.steps import CLIENT, Plan, Step, Value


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

    @cached_property
    def scans(self) -> dict[int, list[Value]]:
        """By step, the blocks that are worth bringing to the GPU for it."""
        return {n: blocks for n, step in enumerate(self.steps) if (blocks := scanned(step))}

    @cached_property
    def scanned(self) -> set[Value]:
        return {value for blocks in self.scans.values() for value in blocks}

    @cached_property
    def next_loads(self) -> dict[int, int]:
        """For each step that reads a block from a file, the next such step."""
        loads = (n for n, x in enumerate(self.steps) if type(x.work) is work.Load and not x.on_host)
        return dict(pairwise(loads))

    @cached_property
    def lasting(self) -> set[Value]:
        """The outputs, and the blocks that wait while other slots are worked on."""
        changes = (a.slot != b.slot for a, b in pairwise(self.steps))
        turns = [*accumulate(changes, initial=0)]
        made = {step.output: turn for step, turn in zip(self.steps, turns, strict=False)}
        ends = zip(self.read_last, turns, strict=False)
        return {*self.outputs, *(x for last, turn in ends for x in last if turn > made[x])}


class Name(NamedTuple):
    """What a step's result is known by, on every route."""

    label: str
    worker: int
    rank: int
    """Unique in the plan. Of a worker's ready steps the lowest runs first: urgent ones are < 0."""


def names(plan: Plan) -> dict[Value, Name]:
    count, n_workers = len(plan.steps), plan.limits.n_workers
    return {
        step.output: Name(step.label, (step.slot or 0) % n_workers, number - step.urgent * count)
        for number, step in enumerate(plan.steps)
    }


def job_of(plan: Plan, steps: Sequence[Step], outputs: list[Value] | None = None) -> Job:
    """By default it returns whatever the rest of the plan needs from it."""
    made = {step.output for step in steps}
    if outputs is None:
        inside, everywhere = Counter(x for step in steps for x in step.inputs), plan.derived(_uses)
        outputs = [step.output for step in steps if everywhere[step.output] > inside[step.output]]
    last = {x: number for number, step in enumerate(steps) for x in step.inputs}
    read_last: list[list[Value]] = [[] for _ in steps]
    for value in (private := made.difference(outputs)) & last.keys():
        read_last[last[value]].append(value)
    read = {x for step in steps if not isinstance(step.work, work.Describe) for x in step.inputs}
    stored = [x for x in last if x in read and x in plan.given and plan.given[x].kind == "block"]
    steps = [_in_place(step, private) for step in steps]
    return Job(steps, [x for x in last if x not in made], outputs, read_last, stored)


def _in_place(step: Step, private: Collection[Value]) -> Step:
    """Only the next panel reads a product's running total, so within a job it may add to it."""
    spec = step.work
    if isinstance(spec, work.Multiply) and spec.start is not None:
        return step._replace(work=replace(spec, overwrites=step.inputs[spec.start] in private))
    return step


def _uses(plan: Plan) -> Counter[Value]:
    return Counter([*plan.outputs, *(x for step in plan.steps for x in step.inputs)])


def one_job(plan: Plan) -> Job:
    return job_of(plan, plan.steps)


Tasks = dict[Name, Job]
"""Jobs with one output each, in an order in which they could run."""


class GraphParts(NamedTuple):
    before: Job
    """The client's steps before the graph."""
    tasks: Tasks
    gathered: list[Value]
    after: Job


def graph_parts(plan: Plan) -> GraphParts:
    """Client work between two workers' steps joins the graph, which saves a round trip."""
    plan = plan.derived(for_spilling)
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
        job_of(plan, [step for step in plan.steps if step.output not in waits]),
        tasks_of(plan, steps, needed),
        [step.output for step in steps if step.output in needed and step.output.on_host],
        job_of(plan, after),
    )


def tasks_of(plan: Plan, steps: list[Step], outputs: Collection[Value]) -> Tasks:
    """Joins each step to its only reader on the same worker, since a task costs a round trip."""
    readers, named = Counter(x for step in steps for x in step.awaited), plan.derived(names)
    chains: dict[Value, list[Step]] = {}
    for step in steps:
        made, chain = [x for x in step.inputs if x in chains], []
        if len(made) == 1 and readers[source := made[0]] == 1 and source not in outputs:
            paced = any(x.urgent or x.after for x in (chains[source][-1], step))
            if not paced and named[source].worker == named[step.output].worker:
                chain = chains.pop(source)
        chain.append(step)
        chains[step.output] = chain
    return {named[last]: job_of(plan, chain, [last]) for last, chain in chains.items()}
