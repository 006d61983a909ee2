"""How the blocks that a direct call leaves could be made again, by tasks."""

from __future__ import annotations

from typing import NamedTuple

from mgdense.expr.calls import call_of
from mgdense.plan.programs.stages import direct_stages
from mgdense.plan.programs.tasks import Name
from mgdense.plan.steps import CLIENT, Plan, Step, Value, with_offsets

_MOST_GROWTH = 4


class Lineage(NamedTuple):
    """The steps start from stored blocks, and from the small values that the client had."""

    steps: list[Step]
    inputs: list[Value]
    sources: dict[Name, list[int] | None]
    """For each block, which inputs are the stored blocks behind it. None if it cannot be made."""
    kept: list[Value]
    has_only_copy: bool
    """Whether a result cannot be made again. A copy of an array on the client does not count."""


def lineage_of(plan: Plan) -> Lineage:
    stages = plan.derived(direct_stages)
    assert not isinstance(stages, str)
    programs = [program for stage in stages for program in stage.remote]
    kept = {value: name for program in programs for value, name in program.kept.items()}
    # Large data from the client would stay on the scheduler for as long as any result does.
    given = (x for program in programs for x in program.inputs)
    unrecoverable = {x for x in given if x.on_host and x.nbytes > plan.limits.tuning.small_bytes}
    remote = {step.output for program in programs for step in program.steps}
    steps = [step for step in plan.steps if step.output in remote]
    sent = {*unrecoverable}
    for step in steps:
        if not sent.isdisjoint(step.awaited):
            sent.add(step.output)
    # A worker's lasting copy of such data counts as a stored block, whose backup is enough.
    copies = sent.intersection(plan.copies.values())
    kept = dict(sorted(kept.items(), key=lambda item: item[0] not in copies))
    steps, remote = [step for step in steps if step.output not in copies], remote - copies
    for step in steps:
        if not unrecoverable.isdisjoint(step.awaited):
            unrecoverable.add(step.output)
    needed = set(kept) - unrecoverable
    for step in reversed(steps):
        if step.output in needed:
            needed.update(step.awaited)
    steps = [step for step in steps if step.output in needed]
    inputs = with_offsets(
        dict.fromkeys(x for step in steps for x in step.awaited if x not in remote)
    )
    behind = {x: frozenset([n] * (not x.on_host)) for n, x in enumerate(inputs)}
    for step in steps:
        behind[step.output] = frozenset().union(*map(behind.__getitem__, step.awaited))
    made = behind.keys() - copies
    sources = {name: sorted(behind[x]) if x in made else None for x, name in kept.items()}
    has_only_copy = any(x in kept and x in sent for root in plan.roots for x in root)
    return Lineage(steps, inputs, sources, list(kept), has_only_copy)


def unrepeatable(plan: Plan) -> list[Value]:
    """The stored blocks that only a user's code could make again, perhaps with other values."""
    stored, found = {x for x in plan.outputs if not x.on_host}, set[Value]()
    for step in plan.steps:
        call = call_of(step.work)
        if (call and call.needs_backup) or any(x in found and x not in stored for x in step.inputs):
            found.add(step.output)
    return [x for x in plan.outputs if x in found and x in stored]


class AtRisk(NamedTuple):
    """What Dask may be unable to make again. With the copies backed up, the results often can."""

    copies: list[Value]
    results: list[Value]
    is_quick: bool = True
    """Whether backing up the results takes about as long as bringing the data in did."""


def at_risk(plan: Plan) -> AtRisk:
    results = [x for made in (*plan.roots, *plan.results.values()) for x in made if not x.on_host]
    if not results:
        return AtRisk([], [])
    remote = [step for step in plan.steps if step.slot is not CLIENT]
    read = {x for step in remote for x in step.inputs if x.on_host}
    taken = sum(x.nbytes for x in read if x.nbytes > plan.limits.tuning.small_bytes)
    taken += sum(step.output.nbytes for step in remote if step.work.imports_data)
    copies = [x for x, given in plan.given.items() if given.kind == "copy"]
    if not taken:
        return AtRisk(copies, [])
    is_quick = sum(x.nbytes for x in results) <= _MOST_GROWTH * taken
    return AtRisk([*copies, *plan.copies.values()], results, is_quick)
