"""Lowers a call's roots, with a rule for each blockwise operation."""

from __future__ import annotations

from collections.abc import Callable

from mgdense.expr import operations as ops
from mgdense.expr import work
from mgdense.expr.calls import call_of
from mgdense.expr.nodes import Node
from mgdense.expr.operations import ON_CLIENT
from mgdense.layout import region_shape
from mgdense.plan.fuse import Fusion
from mgdense.plan.graph import Graph
from mgdense.plan.lower.actions import acted
from mgdense.plan.lower.compaction import filtered_block
from mgdense.plan.lower.epilogues import with_epilogues
from mgdense.plan.lower.factoring import triangle_block
from mgdense.plan.lower.lookups import last_mentions, lookup_block
from mgdense.plan.lower.products import product_block, product_region
from mgdense.plan.lower.reductions import reduced_block
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.lower.routines import routine_block
from mgdense.plan.lower.sweeps import swept
from mgdense.plan.steps import CLIENT, Given, Goal, Limits, Plan, Value


def lower(graph: Graph, fusion: Fusion, goal: Goal, limits: Limits) -> Plan:
    lowering = Lowering(graph, fusion, limits, _RULES)
    kept: dict[int, list[Value]] = {}
    for node in graph.nodes:  # in order, so that a loop's history takes no recursion
        blockwise = isinstance(node.op, ops.Blockwise) and not isinstance(node.op, ops.Action)
        if blockwise and node.placement is ON_CLIENT:
            lowering.fetched(node)
        if (call := call_of(node.op)) and call.is_kept:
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
                results[number] = lowering.stored(node)
    copies = {(numbers[x], worker): v for (x, worker), v in lowering.copies.items() if v in made}
    outputs += [*(value for values in results.values() for value in values), *copies.values()]
    outputs = list(dict.fromkeys(outputs))
    steps = with_epilogues(swept(lowering, lowering.depth_first(outputs), outputs), outputs)
    read = {*outputs, *(value for step in steps for value in step.inputs)}
    given = {value: source for value, source in lowering.given.items() if value in read}
    lowering.memo.clear()  # its cycles would keep dropped arrays' blocks until a collection
    moved = (lowering.exchanges.get(node, ()) for node in graph.nodes)
    pieces = enumerate([piece for piece in each if piece.value in read] for each in moved)
    exchanges = {position: each for position, each in pieces if each}
    return Plan(limits, steps, given, roots, results, copies, outputs, exchanges)


def _root(lowering: Lowering, root: Node, goal: Goal) -> list[Value]:
    if isinstance(root.op, ops.Action):
        return acted(lowering, root)
    if goal == "fetch" or (goal == "persist" and root.placement is ON_CLIENT):
        return [lowering.fetched(root)]
    return lowering.stored(root)


def _stored(lowering: Lowering, node: Node, op: ops.Stored, index: int) -> Value:
    given, layout = Given("block", lowering.graph.numbers[node], index), node.layout
    return lowering.leaf(given, region_shape(layout.region(index)), node.dtype, layout.order, index)


def _adopted(lowering: Lowering, node: Node, op: ops.Adopt, index: int) -> Value:
    facts = (region_shape(node.layout.region(index)), node.dtype, node.layout.order)
    part = lowering.leaf(Given("data", 0, op.parts[index]), *facts, index)
    return lowering.step("from_dask", work.Adopt(*facts), [part], index)


def _once(lowering: Lowering, node: Node, op: ops.Once, index: int) -> Value:
    slot = CLIENT if node.placement is ON_CLIENT else index
    return lowering.materialize(op.args[0], node.layout.region(index), slot, node.layout.order)


def _housed(lowering: Lowering, node: Node, op: ops.Housed, index: int) -> Value:
    block = lowering.materialize(op.args[0], node.layout.region(index), index)
    block = lowering.anchored(block, index, node.layout.order)
    return lowering.step(f"keep_on_{op.where}", work.House(op.where), [block], index)


def _called(lowering: Lowering, node: Node, op: ops.MapBlocks, index: int) -> Value:
    facts = (region_shape(node.layout.region(index)), node.dtype, node.layout.order)
    function = call.of_block(index) if (call := call_of(op)) else op.function
    spec = work.UserFunction(function, op.caller, *facts, op.cast)
    if op.caller is None and node.placement is ON_CLIENT:
        return lowering.step("check", spec, map(lowering.fetched, op.args), CLIENT)
    inputs = [
        lowering.anchored(
            lowering.materialize(x, x.layout.region(index), index), index, x.layout.order
        )
        for x in op.args
    ]
    return lowering.step(op.caller or "check", spec, inputs, index)


def _taken(lowering: Lowering, node: Node, op: ops.Take, index: int) -> Value:
    slot = CLIENT if node.placement is op.args[0].placement is ON_CLIENT else index
    return lowering.taken(node, op, node.layout.region(index), slot)


def _reshaped(lowering: Lowering, node: Node, op: ops.Reshaped, index: int) -> Value:
    (source,), slot = op.args, CLIENT if node.placement is ON_CLIENT else index
    block = lowering.materialize(source, source.layout.region(index), slot, "C")
    if slot is not CLIENT:
        block = lowering.anchored(block, index, "C")
    spec = work.Reshape(region_shape(node.layout.region(index)))
    return lowering.step("reshape", spec, [block], slot)


def _multiplied(lowering: Lowering, node: Node, op: ops.Product, index: int) -> Value:
    rule = reduced_block if node in lowering.fusion.passes.of else product_block
    return rule(lowering, node, op, index)


_RULES: dict[type[ops.Op], Callable[..., Value]] = {
    ops.Stored: _stored,
    ops.Adopt: _adopted,
    ops.Once: _once,
    ops.Housed: _housed,
    ops.Take: _taken,
    ops.Filtered: filtered_block,
    ops.Lookup: lookup_block,
    ops.LastMention: last_mentions,
    ops.Reshaped: _reshaped,
    ops.MapBlocks: _called,
    ops.ByBlock: routine_block,
    ops.Reduce: reduced_block,
    ops.Product: _multiplied,
    ops.Tiles: product_region,
    ops.Triangle: triangle_block,
}
