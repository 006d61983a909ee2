"""Decides which checkpoints a call evaluates first, and which regions of each it stores.

A checkpoint divides a long chain of lazy operations. Adding one evaluates nothing.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from weakref import ref

from mgdense.evaluation.cache import Cache, cache_of
from mgdense.evaluation.snapshot import Snapshot
from mgdense.expr.nodes import MOST_WEIGHT, ON_CLIENT, Node
from mgdense.expr.operations import Cell, Checkpoint, Constant, Exchange, Local, Stored, View
from mgdense.expr.recursion import post_order
from mgdense.expr.window import Window
from mgdense.layout import Region, intersection, region_shape, whole
from mgdense.runtime.base import Runtime

_MOST_REGIONS = 64
_MOST_FUSED_LEVELS = 16
_MOST_LOCAL_NODES = 4
_MOST_RETAINED = 4
"""In multiples of a checkpoint's size. One array counts for half at most, as it may be in use."""
_LEAST_COUNTED = 1 / 1024
LEAST_RETAINING_DEPTH = 2 * _MOST_RETAINED
"""A loop that adds one array at each step retains too much only from this depth on."""


def cell_of(checkpoint: Node) -> Cell:
    assert type(checkpoint.op) is Checkpoint
    return checkpoint.op.cell


def add_checkpoint(runtime: Runtime, node: Node) -> Node:
    checkpoint = Node(node.layout, node.dtype, Checkpoint((), Cell(node)), tuning=node.tuning)
    cache_of(runtime).to_review.append(ref(checkpoint))
    return checkpoint


class Prerequisite(NamedTuple):
    """A checkpoint to evaluate before a call."""

    checkpoint: Node
    expression: Node
    regions: list[Region]
    frees: list[Node]
    """The checkpoints whose stored parts nothing reads after this."""

    @property
    def is_whole(self) -> bool:
        return self.regions == [whole(self.checkpoint.shape)]

    def roots(self) -> list[Node]:
        if self.is_whole:
            return [self.expression]
        return [View.of(self.expression, Window.onto(region)) for region in self.regions]


def in_parts(checkpoint: Node, parts: list[tuple[Region, Node]]) -> Node:
    regions, nodes = zip(*parts, strict=True)
    return Node(checkpoint.layout, checkpoint.dtype, Exchange(nodes, regions, has_gaps=True))


def schedule(
    runtime: Runtime, cache: Cache, roots: Sequence[Node]
) -> tuple[list[Prerequisite], dict[Node, Node]]:
    """The prerequisites of these roots, last first, and substitutes for the other checkpoints."""
    prerequisites, substitutes = list[Prerequisite](), dict[Node, Node]()
    needs, levels = defaultdict[Node, list[Region]](list), dict[Node, int]()
    last_reader: dict[Node, int] = {}  # the number of a prerequisite, or -1 for the call itself
    weights: dict[Node, int] = {}  # of the functions' expressions that read it, in one plan
    queue: list[tuple[int, Node]] = []  # newest first, since a checkpoint reads only older ones

    def note(
        reader: Snapshot, regions: list[Region] | None, level: int, number: int, weight: int
    ) -> None:
        for checkpoint, wanted in _regions_needed(reader, regions):
            if checkpoint not in levels:
                heapq.heappush(queue, (-cell_of(checkpoint).serial, checkpoint))
            last_reader[checkpoint] = min(number, last_reader.get(checkpoint, number))
            levels[checkpoint] = max(level, levels.get(checkpoint, 0))
            weights[checkpoint] = max(weight, weights.get(checkpoint, 0))
            needs[checkpoint] += wanted

    note(Snapshot(roots, cache, {}), None, 1, -1, 0)
    while queue:
        node = heapq.heappop(queue)[1]
        cell, regions, level = cell_of(node), _limited(needs.pop(node)), levels[node]
        expression, parts = cell.expression, cell.parts
        if (last := last_reader[node]) >= 0:
            prerequisites[last].frees.append(node)
        if not regions:
            substitutes[node] = Node(node.layout, node.dtype, Constant((), node.dtype.type(0)))
            continue
        if cell.is_function:  # it runs within its reader's plan, unless that would grow too deep
            substitutes[node], weight = expression, weights[node]
            if weight > MOST_WEIGHT:
                last, level, weight = len(prerequisites), level + 1, 0
                prerequisites.append(Prerequisite(node, node, [whole(node.shape)], []))
            note(Snapshot([expression], cache, {}), None, level, last, weight + expression.weight)
            continue
        if all(any(_covers(held, region) for held, _ in parts) for region in regions):
            substitutes[node] = in_parts(node, parts)
            continue
        if node.nbytes <= runtime.panel_bytes or node.shape in map(region_shape, regions):
            regions = [whole(node.shape)]
        segment = Snapshot([expression], cache, {})
        needed = 2 * sum(math.prod(region_shape(x)) for x in regions) * node.dtype.itemsize
        inner = (x for x in segment.nodes if x.weight > 1 and x.op.args)
        fuses = all(x.op.own_weight(x.layout) == 1 for x in inner)
        may_fuse = fuses and level <= _MOST_FUSED_LEVELS and node.placement is not ON_CLIENT
        # A longer kernel is slow to compile, but better than running out of memory.
        if may_fuse and needed > runtime.n_workers * runtime.room(needed):
            substitutes[node] = expression
        else:
            last = len(prerequisites)
            prerequisites.append(Prerequisite(node, expression, regions, []))
        note(segment, regions, level + 1, last, 0)
    return prerequisites, substitutes


def _regions_needed(
    snapshot: Snapshot, regions: list[Region] | None
) -> list[tuple[Node, list[Region]]]:
    """For these regions of the roots: regions of each checkpoint that cover all that is read."""
    needs: defaultdict[int, list[Region]] = defaultdict(list)
    for number in snapshot.roots:
        needs[number] += regions or [whole(snapshot.nodes[number].shape)]
    for number, node in reversed([*enumerate(snapshot.nodes)]):
        if node.placement is ON_CLIENT:  # it is always made whole
            needs[number] = [whole(node.shape)]
        for region in needs[number] if node.placement is ON_CLIENT else _limited(needs[number]):
            for arg, part in node.op.regions_read(region):
                needs[snapshot.numbers[arg]].append(part)
    return [(x, needs[snapshot.numbers[x]]) for x in snapshot.pending]


def _limited(regions: list[Region]) -> list[Region]:
    """The distinct regions that are not empty, or if they are many, one that covers them all."""
    regions = [region for region in dict.fromkeys(regions) if all(region)]
    if len(regions) <= _MOST_REGIONS:
        return regions
    ends = ([x[n] for x in spans for n in (0, -1)] for spans in zip(*regions, strict=True))
    return [tuple(range(min(x), max(x) + 1) for x in ends)]


def _covers(outer: Region, inner: Region) -> bool:
    return all(len(intersection(x, y)[0]) == len(x) for x, y in zip(inner, outer, strict=True))


def _retained(root: Node, nodes: Iterable[Node]) -> dict[int, float]:
    held = (x for x in nodes if type(x.op) in (Stored, Local))
    shares = ((id(x.op), min(0.5, x.nbytes / max(1, root.nbytes))) for x in held)
    return {key: share for key, share in shares if share >= _LEAST_COUNTED}


def retains_copies(root: Node) -> bool:
    """Whether it holds many copies of NumPy operands. Unlike stored arrays, only it has those."""
    nodes = post_order([root], lambda x: () if x.placement is ON_CLIENT else x.op.args)
    copies = (x for x in nodes if type(x.op) is Local)
    return sum(_retained(root, copies).values()) >= _MOST_RETAINED


def worth_storing(cache: Cache) -> Iterator[Node]:
    """The checkpoints that no call has needed, but whose value would free more than it takes.

    A solver's solution is one: each step adds a vector to it, and only the last call reads it.
    """
    while cache.to_review:
        try:
            node = cache.to_review.popleft()()
        except IndexError:  # another thread took the last
            return
        if node is None or (cell := cell_of(node)).value or cell.has_failed:
            continue
        if known := cache.values.get(ref(cell.expression)):
            cell.fill(known)
            continue
        segment = Snapshot([cell.expression], cache, {})
        retained = _retained(node, segment.nodes)
        for older in segment.pending:
            retained = cell_of(older).retained | retained
        cell.retained = retained
        # A long chain on the client is worth storing too, or each later call would evaluate it.
        is_local = segment.reusable and all(x.placement is ON_CLIENT for x in segment.nodes)
        is_long = len(segment.nodes) > _MOST_LOCAL_NODES
        if sum(retained.values()) >= _MOST_RETAINED or (is_local and is_long):
            yield node
