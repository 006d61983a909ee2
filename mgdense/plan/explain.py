"""What a plan will cost, and the text of `explain()`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mgdense.expr import work
from mgdense.expr.nodes import Product
from mgdense.expr.program import Elements, Fused
from mgdense.expr.window import Window
from mgdense.layout import box_shape
from mgdense.plan.pacing import PANELS_IN_FLIGHT
from mgdense.plan.planner import Planner
from mgdense.plan.steps import CLIENT, Given, Plan, Step, Value, is_load


class Traffic(NamedTuple):
    between_workers: int
    with_client: int


def traffic(plan: Plan) -> Traffic:
    """Bytes that cross between workers, and between workers and the client."""

    def worker(value: Value) -> int | None:
        return None if value.slot is None else value.slot % plan.n_workers

    reads = {(source, worker(step)) for step in plan.steps for source in step.inputs}
    reads.update((output, None) for output in plan.fetch)
    moves = [(source, reader) for source, reader in reads if worker(source) != reader]
    direct = sum(x.nbytes for x, reader in moves if CLIENT not in (x.slot, reader))
    return Traffic(direct, sum(x.nbytes for x, _ in moves) - direct)


def peak_bytes(steps: Sequence[Step], outputs: Sequence[Value], planner: Planner) -> int:
    """The most that one worker holds at once, beyond its stored blocks and a kernel's scratch."""
    steps = [step for step in steps if step.label != "token"]  # these run at once, and hold nothing
    uses = Counter([*outputs, *(source for step in steps for source in step.inputs)])
    held: Counter[int | None] = Counter()
    peak, crossing = held.copy(), held.copy()
    for step in steps:
        worker = planner.worker(step.slot)
        held[worker] += step.nbytes
        peak[worker] = max(peak[worker], held[worker])
        for source in step.inputs:
            if (home := planner.worker(source.slot)) != worker:
                crossing.update({home: source.nbytes, worker: source.nbytes})
        for source in step.inputs:
            uses[source] -= 1
            if not uses[source] and isinstance(source, Step):
                held[planner.worker(source.slot)] -= source.nbytes
    # A cluster runs ahead of this order, by the panels that may be coming in and going out.
    ahead = 2 * PANELS_IN_FLIGHT * planner.panel_bytes if planner.n_workers > 1 else 0
    return max((peak[w] + min(crossing[w], ahead) for w in peak if w is not CLIENT), default=0)


def passes(steps: Sequence[Step]) -> int:
    """How many times the most-read block is read, among those stored or read from files."""
    read: Counter[Value] = Counter()
    for step in steps:
        for source, count in _elements_read(step).items():
            if not source.in_numpy and (isinstance(source, Given) or is_load(source)):
                read[source] += count
    loads = any(map(is_load, steps))
    return max(
        (math.ceil(n / max(1, math.prod(x.shape))) for x, n in read.items()), default=int(loads)
    )


def _elements_read(step: Step) -> Counter[Value]:
    if isinstance(step.work, work.Call):
        return Counter({source: math.prod(source.shape) for source in step.inputs})
    total: Counter[Value] = Counter()
    for program in _programs(step.work):
        once: Counter[Value] = Counter()
        for operand in program.operands:
            if isinstance(operand, Elements):
                count = math.prod(box_shape(Window(program.shape, operand.axes).box()))
                once[step.inputs[operand.input]] = max(once[step.inputs[operand.input]], count)
        total += once
    return total


def _programs(job: work.Work) -> Iterator[Fused]:
    if isinstance(job, work.Assemble):
        yield from (piece for piece, _ in job.pieces)
    elif isinstance(job, work.Factor):
        yield from job.groups
    elif isinstance(job, work.Multiply) and job.symmetric:
        yield job.b
    else:
        yield from (field for field in vars(job).values() if isinstance(field, Fused))


def _variant(op: Product) -> str:
    return f"{op.stationary} stays in place" + ", and partial products are summed" * (
        len(op.inner_parts) > 1
    )


def explanation(planner: Planner, plan: Plan, route: str) -> str:
    steps, outputs = plan.steps, [*plan.keep, *plan.fetch]
    groups: dict[tuple[str, bool], list[Step]] = {}
    for step in steps:
        groups.setdefault((step.label, step.slot is CLIENT), []).append(step)
    lines = ["Steps:" if steps else "Steps: none, the values are in place"]
    for (label, on_client), group in groups.items():
        made = sum(step.nbytes for step in group)
        place = "client" if on_client else "workers"
        lines.append(f"  {label} x {len(group)} on the {place}, making {made:,} bytes")
    moved = traffic(plan)
    multiplies = any(isinstance(step.work, work.Multiply) for step in steps)
    peak = peak_bytes(steps, outputs, planner)
    lines += [
        *dict.fromkeys(
            f"Variant: {_variant(op)}"
            for op in planner.ops.values()
            if isinstance(op, Product) and multiplies
        ),
        f"Route: {route}",
        f"Passes: {passes(steps)}",
        f"Bytes moved: {moved.between_workers:,} between workers, "
        f"{moved.with_client:,} to or from the client",
        f"Peak bytes: {peak:,} on one worker, beyond its stored blocks",
    ]
    return "\n".join(lines)
