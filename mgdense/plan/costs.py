"""What a plan will cost: its traffic, its memory and its passes over the data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mgdense.expr.work import Reshape
from mgdense.plan.lower.pacing import PANELS_IN_FLIGHT
from mgdense.plan.steps import CLIENT, Plan, Role, Step, Value


class Traffic(NamedTuple):
    between_workers: int
    with_client: int


class Footprint(NamedTuple):
    """Bounds on the bytes that work allocates at once, beyond its inputs."""

    least: int
    most: int


def traffic(plan: Plan) -> Traffic:
    worker = plan.limits.worker
    reads = {(source, worker(step.slot)) for step in plan.steps for source in step.inputs}
    reads.update((output, None) for output in plan.outputs if output.on_host)
    moves = [(source, reader) for source, reader in reads if worker(source.slot) != reader]
    direct = sum(x.nbytes for x, reader in moves if CLIENT not in (x.slot, reader))
    return Traffic(direct, sum(x.nbytes for x, _ in moves) - direct)


def peak_bytes(plan: Plan, order: Sequence[Step] | None = None) -> int:
    """The most that one worker holds at once, beyond its stored blocks and a kernel's scratch."""
    limits = plan.limits
    steps = [step for step in order or plan.steps if step.role is not Role.TOKEN]
    uses = Counter([*plan.outputs, *(source for step in steps for source in step.inputs)])
    held: Counter[int | None] = Counter()
    peak, crossing, sent = held.copy(), held.copy(), set[tuple[Value, int | None]]()
    for step in steps:
        worker = limits.worker(step.slot)
        held[worker] += step.output.nbytes
        products = {x for formula in step.work.formulas for x in formula.products}
        tiles = sum(x.a.shape[0] * x.b.shape[1] * x.a.dtype.itemsize for x in products)
        passing = min(tiles, limits.tile_bytes) + step.temporary_bytes
        peak[worker] = max(peak[worker], held[worker] + passing)
        for source in step.inputs:
            if (home := limits.worker(source.slot)) != worker and (source, worker) not in sent:
                sent.add((source, worker))
                crossing.update({home: source.nbytes, worker: source.nbytes})
            uses[source] -= 1
            if not uses[source] and source not in plan.given:
                held[home] -= source.nbytes
    # A cluster runs ahead of this order, by the panels that may be coming in and going out.
    ahead = 2 * PANELS_IN_FLIGHT * limits.panel_bytes if limits.n_workers > 1 else 0
    return max((peak[w] + min(crossing[w], ahead) for w in peak if w is not CLIENT), default=0)


def sure_bytes(step: Step, sizes: dict[Value, int]) -> int:
    """A lower bound on what a step allocates for its result, given that of earlier steps."""
    if step.output.on_host:
        return 0
    return step.work.least_bytes(step.output.nbytes, [sizes.get(x, 0) for x in step.inputs])


def _result_bytes(step: Step) -> Footprint:
    """What a step's result allocates on the CPU. A lookup's pieces count as evenly spread."""
    nbytes = 0 if step.work.is_view else step.output.nbytes
    least = 0 if step.output.on_host else step.work.expected_bytes(nbytes, len(step.inputs))
    return Footprint(least, nbytes)


def footprint(steps: Sequence[Step]) -> Footprint:
    """The footprint of a chain, in which each step reads the result of the one before."""
    least = most = 0
    held = Footprint(0, 0)
    for step in steps:
        made, scratch = _result_bytes(step), step.temporary_bytes
        least = max(least, held.least + made.least + scratch)
        most = max(most, held.most + made.most + scratch)
        held = made if made.most or scratch else held
    return Footprint(least, most)


def working_bytes(plan: Plan, copies: int = 1) -> int:
    """The most that one step of a CPU worker holds, with this many copies of its inputs."""
    sizes, most = {value.base: value.nbytes for value in plan.given}, 0
    for step in plan.steps:
        if step.slot is not CLIENT:
            made = _result_bytes(step).least
            read = copies * sum(sizes.get(x, 0) for x in {x.base for x in step.inputs})
            most = max(most, made + step.temporary_bytes + read)
            is_piece = step.role in (Role.SEND, Role.RECEIVE)  # it may be a view where it is made
            sizes[step.output] = step.output.nbytes if is_piece else made
    return most


def passes(plan: Plan) -> int:
    """How many times the most-read block is read, among matrices that are stored or in files."""
    first: dict[int, Value] = {}  # a block that is loaded again has the same work
    loads = {
        step.output: first.setdefault(id(step.work), step.output)
        for step in plan.steps
        if step.work.reads_file
    }
    read: Counter[Value] = Counter()
    reshaped: dict[Value, Value] = {}
    for step in plan.steps:
        if isinstance(step.work, Reshape):
            reshaped[step.output] = reshaped.get(step.inputs[0], step.inputs[0])
        for value, count in step.work.elements_read(step.inputs).items():
            source = reshaped.get(value, value)
            if not source.on_host and (source in plan.given or source in loads):
                read[loads.get(source, source.base)] += count
    ndim = max((len(x.shape) for x in read), default=0)  # a vector counts if there is no matrix
    counts = (
        math.ceil(n / max(1, math.prod(x.shape))) for x, n in read.items() if len(x.shape) == ndim
    )
    return max(counts, default=int(bool(loads)))


def scanned(step: Step) -> list[Value]:
    """The blocks of which a step's kernels read at least half."""
    if step.on_host or not step.work.wants_gpu_inputs:
        return []
    read = step.work.elements_read(step.inputs).items()
    return [x for x, count in read if not x.on_host and 2 * count >= math.prod(x.shape)]
