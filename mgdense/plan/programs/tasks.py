"""Divides a plan into the tasks of a Dask graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from mgdense.plan.programs.program import Program, program_of
from mgdense.plan.programs.spilling import for_spilling
from mgdense.plan.steps import CLIENT, Plan, Step, Value


class Name(NamedTuple):
    """What the key of a step's result is made from, on either route."""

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


Tasks = dict[Name, Program]
"""Programs with one output each, in an order in which they could run."""


class GraphParts(NamedTuple):
    before: Program
    """The client's steps before the graph."""
    tasks: Tasks
    gathered: list[Value]
    """The results that come to the client."""
    after: Program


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
        program_of(plan, [step for step in plan.steps if step.output not in waits]),
        tasks_of(plan, steps, needed),
        [step.output for step in steps if step.output in needed and step.output.on_host],
        program_of(plan, after),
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
    return {named[last]: program_of(plan, chain, [last]) for last, chain in chains.items()}
