"""The planner: three passes, each a pure function of the one before."""

from __future__ import annotations

from typing import NamedTuple

from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.plan.fuse import Fusion, fuse
from mgdense.plan.graph import Graph
from mgdense.plan.lower.epilogues import with_epilogues
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.lower.sweeps import in_sweeps
from mgdense.plan.place import place
from mgdense.plan.primitive import Action
from mgdense.plan.steps import Goal, Limits, Plan, Value, with_offsets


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
    outputs += [*(value for values in results.values() for value in values), *copies.values()]
    outputs = list(dict.fromkeys(outputs))
    steps = with_epilogues(in_sweeps(lowering, lowering.depth_first(outputs), outputs), outputs)
    read = {*outputs, *(value for step in steps for value in step.inputs)}
    read.update(with_offsets(read))
    given = {value: source for value, source in lowering.given.items() if value in read}
    lowering.memo.clear()  # its cycles would keep dropped arrays' blocks until a collection
    moved = (lowering.exchanges.get(node, ()) for node in graph.nodes)
    pieces = enumerate([piece for piece in each if piece.value in read] for each in moved)
    exchanges = {position: each for position, each in pieces if each}
    return Plan(limits, steps, given, roots, results, copies, outputs, exchanges)


def _root(lowering: Lowering, root: Node, goal: Goal) -> list[Value]:
    if isinstance(root.op, Action):
        return root.op.lower_all(lowering)
    if goal == "fetch" or (goal == "persist" and root.placement is ON_CLIENT):
        return [lowering.fetch(root)]
    return lowering.store(root)
