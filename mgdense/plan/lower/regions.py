"""Answers the one question of lowering: how does a slot get a region of a node's values?

Slicing, repartitioning and gathering are all answers to it, and only what is asked for moves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from mgdense.expr import work
from mgdense.expr.dtypes import HALVES, INT64
from mgdense.expr.elementwise import CAST
from mgdense.expr.formula import Fused, Multiplied, Uniform
from mgdense.expr.nodes import Node, behind_views, tiles_meeting
from mgdense.expr.operations import (
    ANYWHERE,
    ON_CLIENT,
    Apply,
    Blockwise,
    Constant,
    Exchange,
    LastMention,
    Local,
    Lookup,
    Op,
    Position,
    Product,
    Read,
    Stored,
    Take,
    Tiles,
    View,
)
from mgdense.expr.window import Axis, Window
from mgdense.layout import (
    Order,
    Region,
    as_index,
    as_slice,
    part_of,
    power_at_most,
    region_shape,
    replaced,
    slabs,
    whole,
)
from mgdense.plan.fuse import Fusion, Kernel, is_sent_whole
from mgdense.plan.graph import Graph, maker
from mgdense.plan.lower.binding import Binder, Supply
from mgdense.plan.lower.builder import Inputs, Ledger
from mgdense.plan.steps import CLIENT, Given, Limits, Piece, Role, Slot, Value


def _widens(node: Node) -> bool:
    """Whether it is stored half-precision data as float32, which travels best before the cast."""
    op = behind_views(node).op
    if type(op) is not Apply or op.name != CAST or op.args[0].dtype not in HALVES:
        return False
    return type(behind_views(op.args[0]).op) is Stored


class Lowering(Ledger):
    def __init__(
        self,
        graph: Graph,
        fusion: Fusion,
        limits: Limits,
        rules: Mapping[type[Op], Callable[..., Value]],
    ) -> None:
        """A rule makes one block of a node from its blockwise operation.

        Those of `Tiles` and `LastMention` make just the part that is read.
        """
        super().__init__(limits)
        self.graph, self.fusion, self._rules = graph, fusion, rules
        self.on_client: dict[Node, Value] = {}
        self.copies: dict[tuple[Node, int], Value] = {}
        self.exchanges: dict[Node, list[Piece]] = {}

    def values(
        self,
        of: Sequence[Node] | Kernel,
        region: Region,
        slot: Slot,
        inputs: Inputs,
        tiles: bool = False,
        unstored: Container[Node] = (),
    ) -> Fused:
        """The formula for a region of some nodes. With `tiles`, it may hold products to make.

        Those are the tiled ones, and the `unstored`.
        """

        def supply(node: Node, window: Window) -> Supply:
            if node in unstored:
                return self._multiplied(node, window, slot, inputs)
            return self._supply(slot, inputs if tiles else None, node, window)

        binder = Binder(supply, inputs)
        window = Window.onto(region)
        if not all(region):
            code = of.formula if isinstance(of, Kernel) else None
            kinds = [code.instructions[n] for n in code.outputs] if code else of
            outputs = [binder.operand(Uniform(x.dtype.type(0)), x.dtype) for x in kinds]  # type: ignore[union-attr]
        elif isinstance(of, Kernel):
            outputs = binder.kernel(of, window)
        else:
            outputs = [binder.node(node, window.before_broadcast(node.shape)) for node in of]
        return binder.fused(outputs, window.shape)

    def fetched(self, node: Node) -> Value:
        """All of a node on the host."""
        if type(node.op) is Local:
            return self._local(node, whole(node.shape))
        if node.placement is not ON_CLIENT:
            return self.materialize(node, whole(node.shape), CLIENT)
        if node not in self.on_client:
            with self.panel(None):
                if not (isinstance(node.op, Blockwise) and node.size):
                    value = self.materialize(node, whole(node.shape), CLIENT)
                elif not (value := self.block(node, 0)).on_host:
                    spec = work.Fetch(Inputs().reading(value), node.layout.order)
                    value = self.step("fetch", spec, [value], value.slot, fetch=True)
            self.on_client[node] = value
        return self.on_client[node]

    def stored(self, node: Node) -> list[Value]:
        """Each of a node's blocks, on its own worker."""
        layout = node.layout
        return [
            self.anchored(self.materialize(node, layout.region(slot), slot), slot, layout.order)
            for slot in self.each(range(layout.n_blocks))
        ]

    def anchored(self, value: Value, slot: int, order: Order) -> Value:
        """`value` as a block on the worker of `slot`."""
        if (step := self.steps.get(value)) and isinstance(step.work, work.Load):
            self.steps[value] = step._replace(work=replace(step.work, lasting=True))
        if not value.on_host and self.worker(value.slot) == self.worker(slot):
            return value
        spec = work.Upload(order) if value.on_host else work.Keep()
        return self.step("receive", spec, [value], slot, role=Role.RECEIVE)

    def block(self, node: Node, index: int) -> Value:
        """One block of a node with a blockwise operation."""
        rule = self._rules[type(op := maker(node))]
        with self.panel(None):
            return self.once(("block", node, index), partial(rule, self, node, op, index))

    def materialize(
        self, node: Node, region: Region, slot: Slot, order: Order | None = None
    ) -> Value:
        """A region of a node as one array that `slot` can read."""
        wanted = order or node.layout.order
        key = ("region", node, region, self.worker(slot), wanted, self._panel)
        return self.once(key, partial(self._assemble, node, region, slot, wanted))

    def _supply(self, slot: Slot, tiles: Inputs | None, node: Node, window: Window) -> Supply:
        op = node.op
        if type(op) is Constant:
            return (self._local(node, ()), ()) if node in self.graph.numbers else Uniform(op.value)
        if type(op) is Exchange and op.to:
            return op.args[0], window
        whole_at_once = slot is not CLIENT or isinstance(op, Blockwise | Local)
        if node.placement is ON_CLIENT and whole_at_once:
            if type(op) is View and not is_sent_whole(node):
                return op.args[0], window.through(op.axes)
            return self.fetched(node), window.axes
        region = window.region()
        if type(op) is Exchange:
            (tile, _, inside), *others = tiles_meeting(op, region)
            if not others:
                within = Window(window.shape, window.within_region())
                window = within.through(Window.onto(inside).axes)
                if op.args[1:] and tile.placement is ON_CLIENT and node.placement is not ON_CLIENT:
                    return self.fetched(tile), window.axes  # and so is cached, for a loop's sake
                return tile, window
        elif (copy := self._copy(node, region, slot)) is not None:
            return copy, window.axes
        elif type(op) is Local:
            part = self._local(node, region)
            if slot is not None:
                key = ("sent", part, self.worker(slot))
                part = self.once(key, partial(self.anchored, part, slot, node.layout.order))
            return part, window.within_region()
        elif self._homes(node, region, slot) is None or (slot is not CLIENT and _widens(node)):
            return self._made_here(node, window, slot, tiles)
        return self.materialize(node, region, slot), window.within_region()

    def _made_here(self, node: Node, window: Window, slot: Slot, tiles: Inputs | None) -> Supply:
        op, region = node.op, window.region()
        if node in self.fusion.kernels:
            return self.fusion.kernels[node], window
        if type(op) is Read:
            return self._loaded(node, op, region, slot), window.within_region()
        if type(op) is Take:
            return self.taken(node, op, region, slot), window.within_region()
        if type(op) is Lookup and not op.crosses(node.layout):
            return self.looked_up(node, op, region, slot), window.within_region()
        if type(op) is LastMention:
            span, (axis,) = (
                range(min(ends := (region[0][0], region[0][-1])), max(ends) + 1),
                window.axes,
            )
            make = partial(self._rules[LastMention], self, node, op, span, slot)
            within_span = (axis._replace(start=axis.start - span.start),)
            return self.once(("mentions", node, span), make), within_span
        if type(op) is Tiles and tiles is not None:
            return self._multiplied(node, window, slot, tiles)
        if type(op) is Tiles:
            make = partial(self._rules[Tiles], self, node, op, region, slot)
            return self.once(("tiles", node, region, slot), make), window.within_region()
        index = 0 if node.layout.axis is None or slot is None else slot
        pairs = zip(window.axes, node.layout.region(index), strict=True)
        within = tuple(axis._replace(start=axis.start - span.start) for axis, span in pairs)
        return self.block(node, index), within

    def _multiplied(self, node: Node, window: Window, slot: Slot, inputs: Inputs) -> Multiplied:
        op = node.op
        assert isinstance(op, Tiles | Product)
        (rows, cols), inner = window.region(), range(op.args[0].shape[1])
        a = self.values(op.args[:1], (rows, inner), slot, inputs)
        b = self.values(op.args[1:], (inner, cols), slot, inputs)
        axes, tile_bytes = window.within_region(), self.limits.tile_bytes
        return Multiplied(a, b, axes, op.precision, tile_bytes, op.distance)

    def _homes(self, node: Node, region: Region, slot: Slot) -> list[tuple[int, Region]] | None:
        """The slots that must make `region`, each with its positions. `None` if `slot` can."""
        source = behind_views(node)
        if ON_CLIENT in (node.placement, source.placement) or type(source.op) in (Exchange, Local):
            return None
        if node.placement is ANYWHERE and slot is not CLIENT:
            return None
        if source is not node and type(source.op) in (Constant, Position):
            return None
        everything, axis = whole(region_shape(region)), node.layout.axis
        if axis is None:
            elsewhere = isinstance(node.op, Blockwise) and self.worker(slot) != 0
            return [(0, everything)] if slot is CLIENT or elsewhere else None
        homes = [
            (home, replaced(everything, axis, positions))
            for home, positions in node.layout.blocks_meeting(region)
        ]
        # Slots, not workers, are compared: the bits must not depend on the number of workers.
        return None if [home for home, _ in homes] == [slot] else homes

    def _assemble(
        self, node: Node, region: Region, slot: Slot, order: Order, copy: bool = False
    ) -> Value:
        inputs, shape = Inputs(), region_shape(region)
        pieces = tuple(self._pieces(node, region, whole(shape), slot, inputs)) if all(shape) else ()
        if len(pieces) == 1 and not copy and len(inputs) == 1:
            (source,) = inputs
            ordered = source.order == order or sum(size > 1 for size in shape) < 2
            if ordered and self._reads_all(pieces[0][0], source):
                if source.shape == shape:
                    return source
                slot = CLIENT if source.on_host else source.slot
                return self.step("reshape", work.Reshape(shape), [source], slot)
        label = "cut" if copy else "map" if len(pieces) == 1 else "assemble"
        spec = work.Assemble(shape, node.dtype, order, pieces, in_transit=copy)
        role = Role.SEND if copy else None
        return self.step(label, spec, inputs, slot, after=self.gate, role=role)

    def _reads_all(self, values: Fused, source: Value) -> bool:
        """Whether `values` is `source` itself, but for axes of length 1."""
        if values.plain is None:
            return False
        ours = [(Axis(0, 1, dim), size) for dim, size in enumerate(values.shape) if size != 1]
        theirs = [x for x in zip(values.plain.axes, source.shape, strict=True) if x[1] != 1]
        is_load = source in self.steps and isinstance(self.steps[source].work, work.Load)
        return ours == theirs and (values.shape == source.shape or not is_load)

    def _pieces(
        self, node: Node, region: Region, target: Region, slot: Slot, inputs: Inputs
    ) -> Iterator[tuple[Fused, Region]]:
        """Formulas for `slot` that write a region of `node` to the positions `target`."""
        stack = [(node, region, target)]
        while stack:
            node, region, target = stack.pop()
            op, stays = node.op, slot is not CLIENT and node.placement is ON_CLIENT
            if type(op) is Exchange and (op.to or not stays):
                tiles = reversed(tiles_meeting(op, region))
                stack += [(tile, inside, part_of(target, at)) for tile, at, inside in tiles]
            else:
                yield from self._pieces_of_tile(node, region, target, slot, inputs)

    def _pieces_of_tile(
        self, node: Node, region: Region, target: Region, slot: Slot, inputs: Inputs
    ) -> Iterator[tuple[Fused, Region]]:
        if (homes := self._homes(node, region, slot)) is None:
            yield self.values([node], region, slot, inputs), target
        else:
            self.count_pieces(len(homes))
            # In a ring from our own slot on, so that no worker is asked by all the others at once.
            for home, positions in self.each(sorted(homes, key=lambda x: x[0] < (slot or 0))):
                part, part_target = part_of(region, positions), part_of(target, positions)
                if self.worker(home) == self.worker(slot):
                    yield self.values([node], part, home, inputs), part_target
                    continue
                for slab, value in self._moved(node, part, home, slot):
                    self.exchanges.setdefault(node, []).append(Piece(home, slot, value))
                    yield inputs.reading(value), part_of(part_target, slab)

    def _moved(
        self, node: Node, region: Region, home: int, slot: Slot
    ) -> Iterator[tuple[Region, Value]]:
        """Copies of a region from another worker, each with its positions in the region."""
        shape, order, itemsize = region_shape(region), node.layout.order, node.dtype.itemsize
        if slot is None or (self._panel is None and node.nbytes <= self.panel_bytes):
            yield whole(shape), self._cut(node, region, home, slot)
        elif self._panel is not None:
            yield whole(shape), self._received(node, region, home, slot)
        else:
            for slab in slabs(shape, order, self.panel_bytes // itemsize):
                receive = partial(self._received, node, part_of(region, slab), home, slot)
                yield slab, self.paced(slot, math.prod(region_shape(slab)) * itemsize, receive)

    def _received(self, node: Node, region: Region, home: int, slot: int) -> Value:
        """A step of its own starts the transfer while the last panel is being used."""
        return self.anchored(self._cut(node, region, home, slot), slot, node.layout.order)

    def _cut(self, node: Node, region: Region, home: int, reader: Slot) -> Value:
        """A copy under its own key: Dask may drop the home copy of a block read from afar."""
        if reader is not CLIENT:
            return self._assemble(node, region, home, node.layout.order, copy=True)
        inputs = Inputs()
        spec = work.Fetch(self.values([node], region, home, inputs), node.layout.order)
        return self.step("fetch", spec, inputs, home, fetch=True)

    def _copy(self, node: Node, region: Region, slot: Slot) -> Value | None:
        """The lasting copy of a large replicated array on a worker, made when all of it is read."""
        if slot is None or node.layout.axis is not None or not isinstance(node.op, Local | Stored):
            return None
        worker, order = slot % self.limits.n_workers, node.layout.order
        if worker == 0 and type(node.op) is Stored:
            return None
        if (node, worker) not in self.copies:
            if (number := self.graph.numbers[node], worker) in self.graph.copies:
                copy = self.leaf(Given("copy", number, worker), node.shape, node.dtype, order, slot)
            elif region != whole(node.shape):
                return None
            else:
                with self.panel(None):
                    copy = self._passed_on(node, slot)
            self.copies[node, worker] = copy
        return self.copies[node, worker]

    def _passed_on(self, node: Node, slot: int) -> Value:
        """A new copy. Each holder passes it on, so that their number doubles with each round."""
        holders = [copy for (of, _), copy in self.copies.items() if of is node]
        if type(node.op) is Stored:
            holders.insert(0, self.block(node, 0))
        if not holders:
            return self.anchored(self._local(node, whole(node.shape)), slot, node.layout.order)
        source = holders[len(holders) - power_at_most(len(holders))]
        cut = self.step("cut", work.Keep(), [source], source.slot, role=Role.SEND)
        return self.anchored(cut, slot, node.layout.order)

    def _local(self, node: Node, region: Region) -> Value:
        given = Given("local", self.graph.numbers[node], as_index(region))
        make = partial(self.leaf, given, region_shape(region), node.dtype, None, CLIENT)
        return self.once(("local", node, region), make)

    def taken(self, node: Node, op: Take, region: Region, slot: Slot) -> Value:
        """A region of listed rows or columns."""

        def gather() -> Value:
            order, inputs, picks = node.layout.order, Inputs(), op.picks[as_slice(region[op.axis])]
            span = range(picks.min(), picks.max() + 1)  # a lazy source makes no more than this
            values = self.values(op.args, replaced(region, op.axis, span), slot, inputs, tiles=True)
            given = Given("data", 0, picks - span.start)
            listed = self.leaf(given, picks.shape, INT64, "C", CLIENT)
            spec = work.Gather(values, inputs.number(listed), op.axis, order, ascending=False)
            return self.step("take", spec, inputs, slot, after=self.gate)

        return self.once(("take", node, region, slot, self._panel), gather)

    def looked_up(self, node: Node, op: Lookup, region: Region, slot: Slot) -> Value:
        """The same for an index that is an array, where the slot can read all that it may list."""

        def gather() -> Value:
            (source, index), axis, inputs = op.args, op.axis, Inputs()
            everything = replaced(region, axis, range(source.shape[axis]))
            values = self.values([source], everything, slot, inputs, tiles=True)
            picks = inputs.number(self.materialize(index, (region[axis],), slot))
            spec = work.Gather(values, picks, axis, node.layout.order, ascending=False)
            return self.step("take", spec, inputs, slot, after=self.gate)

        return self.once(("take", node, region, slot, self._panel), gather)

    def _loaded(self, node: Node, op: Read, region: Region, slot: Slot) -> Value:
        def load() -> Value:
            order = node.layout.order
            spec = work.Load(
                op.source.within(region), region, node.dtype, order, lasting=slot is CLIENT
            )
            return self.step("read", spec, [], slot, after=self.gate)

        return self.once(("load", node, region, self.worker(slot), self._panel), load)
