"""What a plan will cost: its traffic, its memory and its passes over the data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mgdense.expr import block_primitives, work
from mgdense.expr.formula import Fused
from mgdense.expr.window import Window
from mgdense.layout import region_shape
from mgdense.plan.lower.pacing import PANELS_IN_FLIGHT
from mgdense.plan.steps import CLIENT, Plan, Role, Step, Value

_ROUTE_SCRATCH = 2
"""Times a route's own bytes: the order of its index, the ranks, and the sort's copies."""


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
        products = {x for formula in _formulas(step.work) for x in formula.products}
        tiles = sum(x.a.shape[0] * x.b.shape[1] * x.a.dtype.itemsize for x in products)
        passing = min(tiles, limits.tile_bytes) + _made_on_the_way(step)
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
    match step.work:
        case work.Load(lasting=False) | work.Select(count=None):
            return 0
        case work.Gather(ascending=True, picks=picks) if not sizes.get(step.inputs[picks]):
            return 0
        case work.Item() | work.Collect() | work.Join():
            return 0
        case work.Keep() | work.Reshape() | work.Pick() | work.Assemble(in_transit=True):
            return 0
        case work.House():
            return sizes.get(step.inputs[0], 0)
    return step.output.nbytes


def _allocated(step: Step) -> Footprint:
    """On the CPU. A lookup's pieces count as evenly spread."""
    spec, scratch = step.work, _made_on_the_way(step)
    if isinstance(spec, work.Keep | work.Reshape | work.Pick | work.Item):
        return Footprint(0, 0)
    is_piece = isinstance(spec, work.Collect) or (isinstance(spec, work.Join) and step.inputs[1:])
    least = step.output.nbytes if is_piece else sure_bytes(step, {})
    return Footprint(least + scratch, step.output.nbytes + scratch)


def footprint(steps: Sequence[Step]) -> Footprint:
    """Of a chain, in which each step reads the result of the one before."""
    least = most = 0
    held = Footprint(0, 0)
    for step in steps:
        made, scratch = _allocated(step), _made_on_the_way(step)
        least, most = max(least, held.least + made.least), max(most, held.most + made.most)
        held = Footprint(made.least - scratch, made.most - scratch) if made.most else held
    return Footprint(least, most)


def working_bytes(plan: Plan, copies: int = 1) -> int:
    """The most that one step of a CPU worker holds, with this many copies of its inputs."""
    sizes, most = {value: value.nbytes for value in plan.given}, 0
    for step in plan.steps:
        if step.slot is not CLIENT:
            made = _allocated(step).least
            most = max(most, made + copies * sum(sizes.get(x, 0) for x in set(step.inputs)))
            is_piece = step.role in (Role.SEND, Role.RECEIVE)  # it may be a view where it is made
            sizes[step.output] = step.output.nbytes if is_piece else made - _made_on_the_way(step)
    return most


def _made_on_the_way(step: Step) -> int:
    if isinstance(spec := step.work, work.Multiply) and spec.epilogue:  # if it cannot be fused
        return math.prod(spec.epilogue.shape) * spec.dtype.itemsize
    if isinstance(spec, work.RunRoutine) and isinstance(
        routine := spec.routine, block_primitives.Sort | block_primitives.Argsort
    ):
        length = spec.values.shape[routine.axis]
        is_the_result = type(routine) is block_primitives.Sort and math.prod(spec.shape) == length
        return 0 if is_the_result else length * spec.values.dtype.itemsize  # one whole fiber
    return _ROUTE_SCRATCH * step.output.nbytes * isinstance(spec, work.Route)


def passes(plan: Plan) -> int:
    """How many times the most-read block is read, among matrices that are stored or in files."""
    first: dict[int, Value] = {}  # a block that is loaded again has the same work
    loads = {
        step.output: first.setdefault(id(step.work), step.output)
        for step in plan.steps
        if isinstance(step.work, work.Load)
    }
    read: Counter[Value] = Counter()
    reshaped: dict[Value, Value] = {}
    for step in plan.steps:
        if isinstance(step.work, work.Reshape):
            reshaped[step.output] = reshaped.get(step.inputs[0], step.inputs[0])
        for value, count in _elements_read(step).items():
            source = reshaped.get(value, value)
            if not source.on_host and (source in plan.given or source in loads):
                read[loads.get(source, source)] += count
    ndim = max((len(x.shape) for x in read), default=0)  # a vector counts if there is no matrix
    counts = (
        math.ceil(n / max(1, math.prod(x.shape))) for x, n in read.items() if len(x.shape) == ndim
    )
    return max(counts, default=int(bool(loads)))


def scanned(step: Step) -> list[Value]:
    """The blocks of which a step's kernels read at least half."""
    spec, share = step.work, 1.0
    if step.on_host or isinstance(spec, work.Fetch | work.Store):
        return []
    if isinstance(spec, work.Gather):
        share = step.output.shape[spec.axis] / max(1, spec.values.shape[spec.axis])
    read = _elements_read(step).items()
    return [x for x, count in read if not x.on_host and 2 * share * count >= math.prod(x.shape)]


def _elements_read(step: Step) -> Counter[Value]:
    if isinstance(step.work, work.UserFunction):
        return Counter({source: math.prod(source.shape) for source in step.inputs})
    total: Counter[Value] = Counter()
    if isinstance(spec := step.work, work.Collect):
        listed, length = step.output.shape[spec.axis], sum(x.shape[spec.axis] for x in spec.parts)
        for source in step.inputs[:-1]:
            total[source] = math.prod(source.shape) * (listed - 1) // length
    for outer in _formulas(step.work):
        for formula in (outer, *(side for x in outer.products for side in (x.a, x.b))):
            once: Counter[Value] = Counter()
            for number, axes in (x for x in formula.reads if x.input < len(step.inputs)):
                count = math.prod(region_shape(Window(formula.shape, axes).region()))
                once[step.inputs[number]] = max(once[step.inputs[number]], count)
            total += once
    return total


def _formulas(spec: work.Work) -> Iterator[Fused]:
    if isinstance(spec, work.Assemble):
        yield from (piece for piece, _ in spec.pieces)
    elif isinstance(spec, work.RunRoutine):
        yield from (spec.values, *spec.tables)
    elif isinstance(spec, work.Factor):
        yield from spec.groups
    elif isinstance(spec, work.Multiply) and spec.symmetric:
        yield from filter(None, (spec.b, spec.epilogue))
    elif isinstance(spec, work.RowPass) and any(x.a == spec.matrix for x in spec.values.products):
        yield spec.values
    else:
        yield from (field for field in vars(spec).values() if isinstance(field, Fused))
