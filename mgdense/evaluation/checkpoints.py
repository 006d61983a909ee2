"""Cuts long chains. Building one only marks the cuts; a call stores what it needs of each."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import ClassVar, NamedTuple
from weakref import ref

from mgdense.evaluation.cache import Cache, cache_of
from mgdense.evaluation.snapshot import Snapshot
from mgdense.expr import operations as ops
from mgdense.expr.nodes import MOST_WEIGHT, Node, own_weight, tiles_meeting
from mgdense.expr.operations import ON_CLIENT, Checkpoint, Exchange
from mgdense.expr.window import Window, viewed_layout
from mgdense.layout import Region, intersection, region_shape, replaced, whole
from mgdense.runtime.base import Runtime

_MOST_REGIONS = 64
_MOST_FUSED_LEVELS = 16
_MOST_LOCAL_NODES = 4
_MOST_HOARDED = 4
"""In multiples of a cut's own size. One array counts for half at most, since it may be in use."""
_LEAST_COUNTED = 1 / 1024

_serials = count()


@dataclass(eq=False)
class Cell:
    """What lies behind a checkpoint: an expression, until that gives way to its value."""

    expression: Node
    value: Node | None = None
    parts: list[tuple[Region, Node]] = field(default_factory=list)
    """The regions that were last asked for, if not all was."""
    hoard: dict[int, float] = field(default_factory=dict)
    """What the arrays that the expression keeps alive count for, by their ids."""
    serial: int = field(default_factory=lambda: next(_serials))
    weight: int = 1
    depth: int = 0
    """What the checkpoint adds to the expressions that read it. More has them cut sooner."""
    is_function: ClassVar[bool] = False
    """Whether the expression is the call of a user's function, and no part of a long chain."""

    def fill(self, value: Node) -> None:
        self.value, self.expression, self.parts, self.hoard = value, value, [], {}


def cell_of(checkpoint: Node) -> Cell:
    assert type(checkpoint.op) is Checkpoint
    cell: Cell = checkpoint.op.cell
    return cell


def marked(runtime: Runtime, node: Node) -> Node:
    checkpoint = Node(node.layout, node.dtype, Checkpoint((), Cell(node)))
    cache_of(runtime).unreviewed.append(ref(checkpoint))
    return checkpoint


class Stage(NamedTuple):
    """A cut to evaluate ahead of a call."""

    checkpoint: Node
    expression: Node
    regions: list[Region]
    frees: list[Node]
    """The cuts whose parts nothing reads after this."""

    @property
    def is_whole(self) -> bool:
        return self.regions == [whole(self.checkpoint.shape)]

    def roots(self) -> list[Node]:
        node, itemsize = self.expression, self.expression.dtype.itemsize
        if self.is_whole:
            return [node]
        return [
            Node(viewed_layout(node.layout, x, itemsize), node.dtype, ops.View((node,), x.axes, 1))
            for x in map(Window.onto, self.regions)
        ]


def in_parts(checkpoint: Node, parts: list[tuple[Region, Node]]) -> Node:
    regions, nodes = zip(*parts, strict=True)
    return Node(checkpoint.layout, checkpoint.dtype, Exchange(nodes, regions))


def schedule(
    runtime: Runtime, cache: Cache, roots: Sequence[Node]
) -> tuple[list[Stage], dict[Node, Node]]:
    """The stages that these roots need, last first, and stand-ins for its other checkpoints."""
    stages, stand_ins = list[Stage](), dict[Node, Node]()
    asked, levels = defaultdict[Node, list[Region]](list), dict[Node, int]()
    needed_until: dict[Node, int] = {}  # the stage that reads it last, or -1 for the call itself
    weights: dict[Node, int] = {}  # of the functions' expressions that read it, in one plan
    queue: list[tuple[int, Node]] = []  # newest first, since a cut reads only older ones

    def note(
        reader: Snapshot, regions: list[Region] | None, level: int, stage: int, weight: int
    ) -> None:
        for checkpoint, wanted in _asked_of_checkpoints(reader, regions):
            if checkpoint not in levels:
                heapq.heappush(queue, (-cell_of(checkpoint).serial, checkpoint))
            needed_until[checkpoint] = min(stage, needed_until.get(checkpoint, stage))
            levels[checkpoint] = max(level, levels.get(checkpoint, 0))
            weights[checkpoint] = max(weight, weights.get(checkpoint, 0))
            asked[checkpoint] += wanted

    note(Snapshot(roots, cache, {}), None, 1, -1, 0)
    while queue:
        node = heapq.heappop(queue)[1]
        cell, regions, level = cell_of(node), _few(asked.pop(node)), levels[node]
        expression, parts = cell.expression, cell.parts
        if (last := needed_until[node]) >= 0:
            stages[last].frees.append(node)
        if not regions:
            stand_ins[node] = Node(node.layout, node.dtype, ops.Constant((), node.dtype.type(0)))
            continue
        if cell.is_function:  # it runs within its reader's plan, unless that would grow too deep
            stand_ins[node], weight = expression, weights[node]
            if weight > MOST_WEIGHT:
                last, level, weight = len(stages), level + 1, 0
                stages.append(Stage(node, node, [whole(node.shape)], []))
            note(Snapshot([expression], cache, {}), None, level, last, weight + expression.weight)
            continue
        if all(any(_covers(held, region) for held, _ in parts) for region in regions):
            stand_ins[node] = in_parts(node, parts)
            continue
        if node.nbytes <= runtime.panel_bytes or any(
            region_shape(x) == node.shape for x in regions
        ):
            regions = [whole(node.shape)]
        segment = Snapshot([expression], cache, {})
        needed = (
            2 * sum(math.prod(region_shape(region)) for region in regions) * node.dtype.itemsize
        )
        fuses = all(
            x.weight == 1 or not x.op.args or own_weight(x.layout, x.op) == 1 for x in segment.nodes
        )
        may_fuse = fuses and level <= _MOST_FUSED_LEVELS and node.placement is not ON_CLIENT
        # A longer kernel is slow to compile, but better than running out of memory.
        if may_fuse and needed > runtime.n_workers * runtime.room(needed):
            stand_ins[node] = expression
        else:
            last = len(stages)
            stages.append(Stage(node, expression, regions, []))
        note(segment, regions, level + 1, last, 0)
    return stages, stand_ins


def _asked_of_checkpoints(
    snapshot: Snapshot, regions: list[Region] | None
) -> list[tuple[Node, list[Region]]]:
    """For these regions of the roots: regions of each checkpoint that cover all that is read."""
    asked: defaultdict[int, list[Region]] = defaultdict(list)
    for number in snapshot.roots:
        asked[number] += regions or [whole(snapshot.nodes[number].shape)]
    for number, node in reversed([*enumerate(snapshot.nodes)]):
        for region in [whole(node.shape)] if node.placement is ON_CLIENT else _few(asked[number]):
            for arg, part in _reads(node, region):
                asked[snapshot.numbers[arg]].append(part)
    return [
        (x, [whole(x.shape)] if x.placement is ON_CLIENT else asked[snapshot.numbers[x]])
        for x in snapshot.pending
    ]


def _reads(node: Node, region: Region) -> list[tuple[Node, Region]]:
    match op := node.op:
        case ops.Apply():
            return [
                (arg, Window.onto(region).before_broadcast(arg.shape).region()) for arg in op.args
            ]
        case ops.View():
            return [(op.args[0], Window.onto(region).through(op.axes).region())]
        case Exchange():
            return [(tile, inside) for tile, _, inside in tiles_meeting(op, region)]
        case ops.Take() if op.picks.size:
            span = range(op.picks.min(), op.picks.max() + 1)
            return [(op.args[0], replaced(whole(op.args[0].shape), op.axis, span))]
    return [(arg, whole(arg.shape)) for arg in op.args]


def _few(regions: list[Region]) -> list[Region]:
    """The same regions, or one that holds them all."""
    if (
        len(regions := [region for region in dict.fromkeys(regions) if all(region)])
        <= _MOST_REGIONS
    ):
        return regions
    ends = (
        [end for span in spans for end in (span[0], span[-1])]
        for spans in zip(*regions, strict=True)
    )
    return [tuple(range(min(x), max(x) + 1) for x in ends)]


def _covers(outer: Region, inner: Region) -> bool:
    return all(len(intersection(x, y)[0]) == len(x) for x, y in zip(inner, outer, strict=True))


def overdue(cache: Cache) -> Iterator[Node]:
    """The checkpoints that no call asks for, but whose value would free more than it takes.

    A solver's solution is one: each step adds a vector to it, and only the last call reads it.
    """
    while cache.unreviewed:
        try:
            node = cache.unreviewed.popleft()()
        except IndexError:  # another thread took the last
            return
        if node is None or (cell := cell_of(node)).value:
            continue
        if known := cache.values.get(ref(cell.expression)):
            cell.fill(known)
            continue
        segment = Snapshot([cell.expression], cache, {})
        held = (x for x in segment.nodes if type(x.op) in (ops.Stored, ops.Local))
        shares = ((id(x.op), min(0.5, x.nbytes / max(1, node.nbytes))) for x in held)
        hoard = {key: share for key, share in shares if share >= _LEAST_COUNTED}
        for older in segment.pending:
            hoard = cell_of(older).hoard | hoard
        cell.hoard = hoard
        # So is a long one on the client, which each later call would otherwise work through.
        is_local = segment.reusable and all(x.placement is ON_CLIENT for x in segment.nodes)
        if sum(hoard.values()) >= _MOST_HOARDED or (
            is_local and len(segment.nodes) > _MOST_LOCAL_NODES
        ):
            yield node
