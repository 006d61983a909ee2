"""Rewrites a plan whose workers cannot hold it, so that Dask can spill between its steps.

Only copies and the order of steps change, so the bits stay the same.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from mgdense.expr import work
from mgdense.expr.formula import Fused
from mgdense.plan.costs import peak_bytes, working_bytes
from mgdense.plan.lower.builder import Inputs
from mgdense.plan.lower.pacing import PANELS_IN_FLIGHT
from mgdense.plan.steps import CLIENT, Plan, Role, Step, Value
from mgdense.tuning import DEFAULT


def step_bytes(plan: Plan) -> int:
    """The room that a worker needs for the largest step."""
    if (spilled := plan.derived(for_spilling)) is plan or not (piece := _largest_piece(plan)):
        return working_bytes(spilled)
    # A block from disk or from a peer is copied to align it, while further pieces come and go.
    in_flight = min(PANELS_IN_FLIGHT * piece, _input_bytes(plan))
    return working_bytes(spilled, copies=2) + in_flight


def _input_bytes(plan: Plan) -> int:
    return int(plan.limits.tuning.task_input_share * (plan.limits.room_bytes or 0))


def _largest_piece(plan: Plan) -> int:
    return max((x.value.nbytes for pieces in plan.exchanges.values() for x in pieces), default=0)


def for_spilling(plan: Plan) -> Plan:
    """Returns the plan itself if it fits."""
    if (room := plan.limits.room_bytes) is None:
        return plan
    stored = Counter[int | None]()
    for value in {x.base for x in plan.given}:
        stored[plan.limits.worker(value.slot)] += value.nbytes * (not value.on_host)
    needed = max(stored.values(), default=0) + plan.derived(peak_bytes)
    if needed <= DEFAULT.host_held_share * room:
        return plan
    steps = [x for step in plan.steps for x in _split_into_cuts(step, _input_bytes(plan))]
    return replace(plan, steps=_group_cuts_by_source(steps), _derived={})


def _split_into_cuts(step: Step, most: int) -> Iterator[Step]:
    """A block that takes a part of many others is assembled from copies of those parts."""
    assemble = step.work
    if (
        not isinstance(assemble, work.Assemble)
        or step.on_host
        or len(assemble.pieces) < 2
        or sum(x.nbytes for x in step.inputs) <= max(most, step.output.nbytes)
    ):
        yield step
        return
    inputs, pieces = Inputs(), []
    for piece, region in assemble.pieces:
        own = Inputs()
        alone = _renumber_inputs(piece, step, own)
        part = Value(piece.shape, assemble.dtype, assemble.order, step.slot, False)
        if sum(x.nbytes for x in own) <= part.nbytes:
            pieces.append((_renumber_inputs(piece, step, inputs), region))
            continue
        copy = work.Assemble.of(alone, assemble.order)
        yield Step("cut", copy, tuple(own), part, False, step.after, Role.SEND)
        pieces.append((inputs.reading(part), region))
    yield step._replace(work=replace(assemble, pieces=tuple(pieces)), inputs=tuple(inputs))


def _renumber_inputs(values: Fused, step: Step, inputs: Inputs) -> Fused:
    return values.with_reads(lambda x: x._replace(input=inputs.number(step.inputs[x.input])))


def _group_cuts_by_source(steps: list[Step]) -> list[Step]:
    """Cuts all of a block's pieces at once, so that it is read from disk once and not for each."""
    cuts: dict[Value, list[Step]] = defaultdict(list)
    for step in steps:
        is_cut = step.role is Role.SEND or step.work.is_piece
        if is_cut and step.inputs and step.slot is not CLIENT:
            cuts[max(step.inputs, key=lambda x: x.nbytes)].append(step)
    turns = {step.output: number for number, step in enumerate(steps)}
    unpaced = set[Value]()
    for source, group in cuts.items():
        # A product's panels go to every reader, and would fill the disk if all were cut at once.
        if group[1:] and sum(x.output.nbytes for x in group) <= 2 * source.nbytes:
            unpaced.update(x.output for x in group)
            turns.update((x.output, turns[group[0].output]) for x in group)
    awaited, kept = set[Value](), []
    for step in reversed(steps):
        if step.role is not Role.TOKEN or step.output in awaited:
            kept.append(step := step._replace(after=()) if step.output in unpaced else step)
            awaited.update(step.awaited)
            for source in (x for x in step.awaited if x in turns):
                turns[source] = min(turns[source], turns[step.output])
    kept.reverse()  # so that steps with the same turn keep their order
    return sorted(kept, key=lambda step: turns[step.output])
