"""The planner: three passes, each a pure function of the one before."""

from __future__ import annotations

from itertools import chain
from typing import Any, NamedTuple

from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.operations import Local, Resident, Side
from mgdense.expr.recursion import post_order
from mgdense.plan.fuse import Fusion, fuse
from mgdense.plan.graph import Graph
from mgdense.plan.lower.epilogues import with_epilogues
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.lower.small_values import SmallValues
from mgdense.plan.lower.sweeps import in_sweeps
from mgdense.plan.place import place
from mgdense.plan.primitive import Action
from mgdense.plan.steps import Goal, Limits, Plan, Step, Value, with_offsets


class Planned(NamedTuple):
    placed: Graph
    fusion: Fusion
    plan: Plan


def planned(graph: Graph, goal: Goal, limits: Limits) -> Planned:
    placed = place(graph, goal, limits)
    fusion = fuse(placed)
    return Planned(placed, fusion, _lower(placed, fusion, goal, limits))


def _lower(graph: Graph, fusion: Fusion, goal: Goal, limits: Limits) -> Plan:
    lowering = Lowering(graph, fusion, limits)
    kept: dict[int, list[Value]] = {}
    for node in graph.nodes:  # in order, so that a loop's history takes no recursion
        if node.op.is_blockwise and node.placement is ON_CLIENT and not isinstance(node.op, Action):
            lowering.fetch(node)
        if node.op.stays_stored():
            kept[graph.numbers[node]] = _root(lowering, node, "persist")
    roots = [_root(lowering, root, goal) for root in graph.roots]
    outputs = [value for values in (*roots, *kept.values()) for value in values]
    steps, numbers = lowering.depth_first(outputs), graph.numbers
    made = {step.output for step in steps}
    results = {numbers[x]: [v] for x, v in lowering.on_client.items() if x in numbers and v in made}
    results |= kept
    for node, number in numbers.items():
        if number in graph.to_store:
            blocks = [lowering.memo.get(("block", node, n)) for n in range(node.layout.n_blocks)]
            if all(block in made for block in blocks):
                results[number] = lowering.store(node)
    copies = {(numbers[x], worker): v for (x, worker), v in lowering.copies.items() if v in made}
    outputs = _outputs(roots, results, copies)
    steps = with_epilogues(in_sweeps(lowering, lowering.depth_first(outputs), outputs), outputs)
    sides: dict[Value, Side] = {}
    if limits.stay != "never":
        steps, sides = _with_small_values(lowering, steps, roots, results, goal)
        outputs = _outputs(roots, results, copies)
    read = {*outputs, *(value for step in steps for value in step.inputs)}
    read.update(with_offsets(read))
    given = {value: source for value, source in lowering.given.items() if value in read}
    lowering.memo.clear()  # its cycles would keep dropped arrays' blocks until a collection
    moved = (lowering.exchanges.get(node, ()) for node in graph.nodes)
    pieces = enumerate([piece for piece in each if piece.value in read] for each in moved)
    exchanges = {position: each for position, each in pieces if each}
    return Plan(limits, steps, given, roots, results, copies, outputs, exchanges, sides)


def _outputs(
    roots: list[list[Value]], results: dict[int, list[Value]], copies: dict[Any, Value]
) -> list[Value]:
    return [*dict.fromkeys(chain(*roots, *results.values(), copies.values()))]


def _with_small_values(
    lowering: Lowering,
    steps: list[Step],
    roots: list[list[Value]],
    results: dict[int, list[Value]],
    goal: Goal,
) -> tuple[list[Step], dict[Value, Side]]:
    """The steps, and the small outputs' sides. It puts what stays in `roots` and `results`."""
    graph, stay = lowering.graph, lowering.limits.stay
    ops = {number: node.op for node, number in graph.numbers.items()}
    given = {
        value: op.side if isinstance(op, Local | Resident) else Side.ANY
        for value, source in lowering.given.items()
        if type(op := ops.get(source.node)) is Resident or value.on_host
    }
    staying = [
        values
        for root, values in zip(graph.roots, roots, strict=True)
        if goal == "persist" and root.placement is ON_CLIENT and not isinstance(root.op, Action)
        if stay == "loop" or (stay == "calls" and root.ndim)
    ]
    fetched = {*chain(*roots)}.difference(*staying)
    small = SmallValues(steps, given, {*chain(*staying)}, lowering.limits)
    sides, owned = small.sides, {x: small.owned(x) for x in dict.fromkeys(chain(*staying))}
    for values in staying:
        values[0] = owned[values[0]]
    for number, (value, *_) in [*results.items()] if stay != "plan" else ():
        if value.on_host and value not in fetched:
            if kept := owned.get(value) or small.cached(value):
                results[number], owned[value] = [kept], kept
            else:
                del results[number]
    sides |= {kept: sides[value] for value, kept in owned.items()}
    wanted = chain(*roots, *results.values(), lowering.copies.values())
    needed = {*post_order([*wanted], lambda x: small.steps[x].awaited if x in small.steps else ())}
    return [step for value, step in small.steps.items() if value in needed], sides


def _root(lowering: Lowering, root: Node, goal: Goal) -> list[Value]:
    if isinstance(root.op, Action):
        return root.op.lower_all(lowering)
    if goal == "fetch" or (goal == "persist" and root.placement is ON_CLIENT):
        return [lowering.fetch(root)]
    return lowering.store(root)
