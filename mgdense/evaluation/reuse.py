"""Has a plan store a lazy array once, if that is much cheaper than making it for each reader.

A second evaluation may find some results cached, and so have fewer readers. It must still give the
same bits. So the readers that may be cached count only where storing changes no arithmetic.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple, cast

from mgdense.expr.nodes import ON_CLIENT, Node
from mgdense.expr.operations import Apply, Exchange, View
from mgdense.layout import region_shape, whole
from mgdense.plan.graph import Graph
from mgdense.plan.passes import Reducing
from mgdense.primitives.blocks import Materialize

_OPERATION_COST = 0.25
"""For each element, in reads of a stored one."""
_LEAST_GAIN = 1.5
"""Storing takes memory, so making the array for each reader must cost this many times as much."""


class _Use(NamedTuple):
    """One computation of a node's elements."""

    reader: Hashable
    """A pass, or a node that is stored."""
    may_be_cached: bool
    through: Node | None = None
    """The nearest slice or join on the way. Each gives other elements to the reader's formula."""


_Uses = dict[_Use, float]
"""With the number of elements that each one computes."""


def with_reuse(graph: Graph, most_bytes: int) -> Graph:
    """The graph with each such array of up to `most_bytes` behind a `Materialize`, if any."""
    readers = Counter([*graph.roots, *(x for node in graph.nodes for x in {*node.op.args})])
    if not any(count > 1 and _is_lazy(node) for node, count in readers.items()):
        return graph
    if any(type(x.op) is Exchange and x.op.has_gaps for x in graph.nodes):  # storing reads it all
        return graph
    if not (stored := _choose(graph, most_bytes)):
        return graph
    nodes, numbers, new = list[Node](), dict[Node, int](), dict[Node, Node]()
    for node in graph.nodes:
        nodes.append(made := node.with_args(tuple(new[arg] for arg in node.op.args)))
        numbers[made] = graph.numbers[node]
        if node in stored:
            nodes.append(made := Materialize.like(made))
        new[node] = made
    return graph._replace(nodes=nodes, roots=[new[x] for x in graph.roots], numbers=numbers)


def reads_most(node: Node) -> bool:
    """Whether it reads at least half of its arguments. If not, they are never stored for it.

    Under a smaller slice, only the slice's own elements may be valid: see `Shift`.
    """
    if type(op := node.op) is View:
        ((source, region),) = op.regions_read(whole(node.shape))
        return 2 * math.prod(region_shape(region)) >= source.size
    return op.is_transparent or op.scans_arguments or type(op) is Materialize


def _is_lazy(node: Node) -> bool:
    return node.op.is_transparent and node.placement is not ON_CLIENT


def _may_be_cached(node: Node) -> bool:
    if isinstance(node.op, Reducing) and node.size in node.shape and node.op.may_be_stored(node):
        return True
    return node.placement is ON_CLIENT


def _choose(graph: Graph, most_bytes: int) -> set[Node]:
    """Readers first, since a reader that is stored computes its own operands only once."""
    fixed, stored = _sensitive(graph), set[Node]()
    rounds, sure_rounds = _rounds(graph, sure=False), _rounds(graph, sure=True)
    found = defaultdict[Node, _Uses](dict, {x: {_Use(x, False): x.size} for x in graph.roots})
    for node in reversed(graph.nodes):
        op, uses = node.op, found.pop(node, {})
        sure = {use: count for use, count in uses.items() if not use.may_be_cached}
        if not _is_lazy(node):
            is_sure, reader = bool(sure) and not _may_be_cached(node), cast(Hashable, node)
            if isinstance(op, Reducing):  # those that do not wait for each other may share a pass
                reader = (sure_rounds if is_sure else rounds)[node]
            for arg in op.args:
                _add(found[arg], _Use(reader, not is_sure), arg.size * reads_most(node))
            continue
        if not reads_most(node):
            uses = dict.fromkeys(uses, 0)
        elif type(op) is not View and node.layout.axis is not None and node.nbytes <= most_bytes:
            if _pays(node, sure.values()):
                uses = {_Use(node, False): node.size}
                stored.add(node)
            elif node not in fixed and _pays(node, uses.values()):
                uses = sure | {_Use(node, True): node.size}
                stored.add(node)
        if type(op) is not Apply and (type(op) is not View or node.size < op.args[0].size):
            uses = _through(node, uses)
        for arg in op.args:
            share = min(arg.size / max(node.size, 1), 1)  # what is broadcast counts once
            for use, count in uses.items():
                _add(found[arg], use, count * share)
    return stored


def _through(node: Node, uses: _Uses) -> _Uses:
    total = defaultdict[_Use, float](float)
    for use, count in uses.items():
        total[use._replace(through=node)] += count
    return total


def _add(uses: _Uses, use: _Use, count: float) -> None:
    uses[use] = max(count, uses.get(use, 0))


def _rounds(graph: Graph, sure: bool) -> dict[Node, int]:
    """For each node, the longest chain of scans that it waits for.

    The scans are those that are `sure` to run, or else those that may be cached.
    """
    rounds: dict[Node, int] = {}
    for node in graph.nodes:
        args = [(x, _may_be_cached(x)) for x in node.op.args]
        waits = (
            rounds[x] + (x.op.scans_arguments and is_cached != sure)
            for x, is_cached in args
            if not (sure and is_cached)
        )
        rounds[node] = max(waits, default=0)
    return rounds


def _sensitive(graph: Graph) -> set[Node]:
    """The nodes whose storing could change the bits of what a second evaluation makes again."""
    repeated, fixed = {x for x in graph.roots if x.placement is not ON_CLIENT}, set[Node]()
    for node in reversed(graph.nodes):
        if node in repeated:
            repeated.update(x for x in node.op.args if x.placement is not ON_CLIENT)
            if node in fixed or not _is_lazy(node):
                fixed.update(node.op.args)
    after_products: set[Node] = set()  # whose readers decide how they are divided
    for node in graph.nodes:
        is_product = node in repeated and isinstance(node.op, Reducing) and node.ndim == 2
        if is_product or (_is_lazy(node) and not after_products.isdisjoint(node.op.args)):
            after_products.add(node)
    return fixed | after_products


def _pays(node: Node, counts: Iterable[float]) -> bool:
    """Storing makes the array once and writes it, and then each use reads it."""
    uses = sum(counts) / max(node.size, 1)
    cost = cost_to_make(node) if uses > _LEAST_GAIN else 0
    return uses * cost > _LEAST_GAIN * (cost + 1 + uses)


def cost_to_make(root: Node) -> float:
    """For each element, in reads of a stored one. It is 0 for what is best not stored."""
    total, stack = 0.0, list[tuple[Node, Node | None]]([(root, None)])
    seen = {*stack}
    while stack:
        node, view = stack.pop()
        if _is_lazy(node):
            total += _OPERATION_COST * (type(node.op) is Apply)
            below = {(x, node if type(node.op) is View else view) for x in node.op.args} - seen
            seen |= below
            stack += below
        elif node.op.scans_arguments and node.size > sum(x.size for x in node.op.args):
            return 0  # a product that outgrows its operands is left to be made in tiles
        else:
            total += (
                min(node.size / max(root.size, 1), 1) * node.dtype.itemsize / root.dtype.itemsize
            )
    return total
