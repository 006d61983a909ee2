"""Answers the one question of lowering: how does a slot get a region of a node's values?

Slicing, repartitioning and gathering are all answers to it, and only what is asked for moves.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import partial

from mgdense.expr import work
from mgdense.expr.dtypes import HALVES, INT64
from mgdense.expr.elementwise import CAST
from mgdense.expr.formula import Fused, Operand, Uniform
from mgdense.expr.nodes import ANYWHERE, ON_CLIENT, Node, Op
from mgdense.expr.operations import (
    Apply,
    Constant,
    Exchange,
    Local,
    Resident,
    Shift,
    Stored,
    View,
    behind_views,
)
from mgdense.expr.window import Axis, Window
from mgdense.layout import (
    Order,
    Region,
    as_index,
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
from mgdense.plan.lower.builder import Inputs, PlanBuilder
from mgdense.plan.steps import CLIENT, Crop, Given, Limits, Piece, Role, Slot, Value


def _widens(node: Node) -> bool:
    """Whether it is a cast of stored half-precision data, which is best moved before the cast."""
    op = behind_views(node).op
    if type(op) is not Apply or op.name != CAST or op.args[0].dtype not in HALVES:
        return False
    return type(behind_views(op.args[0]).op) is Stored


class Lowerable(Op):
    def lower(self, lowering: Lowering, node: Node, index: int) -> Value:
        """Adds the steps that make one block of the node."""
        raise NotImplementedError

    def supply(self, lowering: Lowering, node: Node, window: Window, slot: Slot) -> Supply:
        """What a formula at `slot` reads for a window. By default it is the slot's whole block."""
        return lowering.read_block(node, window, slot)

    def inline(
        self, lowering: Lowering, node: Node, window: Window, slot: Slot, inputs: Inputs
    ) -> Operand:
        """For a product, the operand with which the reader's own kernel computes a window."""
        raise NotImplementedError


class Lowering(PlanBuilder):
    def __init__(self, graph: Graph, fusion: Fusion, limits: Limits) -> None:
        super().__init__(limits)
        self.graph, self.fusion = graph, fusion
        self.on_client: dict[Node, Value] = {}
        self.copies: dict[tuple[Node, int], Value] = {}
        self.exchanges: dict[Node, list[Piece]] = {}

    def bind(
        self,
        of: Sequence[Node] | Kernel,
        region: Region,
        slot: Slot,
        inputs: Inputs,
        tiles: bool = False,
        inlined: Container[Node] = (),
    ) -> Fused:
        """The formula for a region of some nodes.

        It computes the `inlined` products itself, and with `tiles` the tiled ones too.
        """

        def supply(node: Node, window: Window) -> Supply:
            if node in inlined or (tiles and node.op.makes_tiles and slot is not CLIENT):
                assert isinstance(node.op, Lowerable)
                return node.op.inline(self, node, window, slot, inputs)
            return self._supply(node, window, slot)

        return Binder(supply, inputs).bind(of, Window.onto(region))

    def fetch(self, node: Node) -> Value:
        """All of a node on the host."""
        if type(node.op) is Local:
            return self._local(node, whole(node.shape))
        if node.placement is not ON_CLIENT:
            return self.materialize(node, whole(node.shape), CLIENT)
        if node not in self.on_client:
            with self.panel(None):
                if not ((node.op.is_blockwise or type(node.op) is Resident) and node.size):
                    value = self.materialize(node, whole(node.shape), CLIENT)
                elif not (value := self.block(node, 0)).on_host:
                    fetch = work.Fetch(Inputs().reading(value), node.layout.order)
                    value = self.step("fetch", fetch, [value], value.slot, fetch=True)
            self.on_client[node] = value
        return self.on_client[node]

    def store(self, node: Node) -> list[Value]:
        """Each of a node's blocks, on its own worker."""
        return [self.store_block(node, index) for index in self.each_block(node)]

    def store_block(self, node: Node, index: int) -> Value:
        block = self.materialize(node, node.layout.region(index), index)
        return self.on_worker(block, index, node.layout.order)

    def on_worker(self, value: Value, slot: int, order: Order) -> Value:
        """`value` as a block on the worker of `slot`."""
        if (step := self.steps.get(value)) and isinstance(step.work, work.Load):
            self.steps[value] = step._replace(work=replace(step.work, lasting=True))
        if not value.on_host and self.worker(value.slot) == self.worker(slot):
            return value
        receive = work.Upload(order) if value.on_host else work.Alias()
        return self.step("receive", receive, [value], slot, role=Role.RECEIVE)

    def copy_to(self, value: Value, slot: int, order: Order) -> Value:
        """Sends a value under a key of its own, or Dask may drop the copy that its maker needs."""
        sent = self.step("cut", work.Alias(), [value], value.slot, role=Role.SEND)
        return self.on_worker(sent, slot, order)

    def block(self, node: Node, index: int) -> Value:
        """One block of a node with a blockwise operation."""
        op = maker(node)
        make = op.lower if isinstance(op, Lowerable) else Lowering._stored_block
        with self.panel(None):
            return self.once(("block", node, index), partial(make, self, node, index))

    def _stored_block(self, node: Node, index: int) -> Value:
        given, layout = Given("block", self.graph.numbers[node], index), node.layout
        shape = region_shape(layout.region(index))
        if type(node.op) is Resident and node.op.on_host:
            return self.input(given._replace(kind="data"), shape, node.dtype, None, CLIENT)
        return self.input(given, shape, node.dtype, layout.order, index)

    def read_block(self, node: Node, window: Window, slot: Slot) -> Supply:
        index = 0 if node.layout.axis is None or slot is None else slot
        region = node.layout.region(index)
        if type(op := node.op) is Shift:
            region = tuple(x[0] if x else span for x, span in zip(op.moves, region, strict=True))
            block = self.once(("crop", node, index), partial(self._crop, node, index, region))
        else:
            block = self.block(node, index)
        pairs = zip(window.axes, region, strict=True)
        return block, tuple(axis._replace(start=axis.start - span.start) for axis, span in pairs)

    def _crop(self, node: Node, index: int, region: Region) -> Value:
        """A stored block as a further input, of which steps see the shifted `region`."""
        block, held = self.block(node.op.args[0], index), node.layout.region(index)
        starts = tuple(x.start - y.start for x, y in zip(region, held, strict=True))
        given = Given("data", self.graph.numbers[node], starts)
        make = partial(self.input, given, (node.ndim,), INT64, "C", CLIENT)
        crop = Crop(block, self.once(given, make), region_shape(region))
        cropped = Value(block.shape, block.dtype, block.order, index, False, crop)
        self.given[cropped] = self.given[block]
        return cropped

    def materialize(
        self, node: Node, region: Region, slot: Slot, order: Order | None = None
    ) -> Value:
        """A region of a node as one array that `slot` can read."""
        wanted = order or node.layout.order
        key = ("region", node, region, self.worker(slot), wanted)
        return self.once_per_panel(key, partial(self._assemble, node, region, slot, wanted))

    def _supply(self, node: Node, window: Window, slot: Slot) -> Supply:
        op = node.op
        if type(op) is Constant:
            return (self._local(node, ()), ()) if node in self.graph.numbers else Uniform(op.value)
        if op.is_generated:
            return self._made_here(node, window, slot)
        if op.destination:
            return op.args[0], window
        whole_at_once = slot is not CLIENT or op.is_blockwise or type(op) in (Local, Resident)
        if node.placement is ON_CLIENT and whole_at_once:
            if type(op) is View and not is_sent_whole(node):
                return op.args[0], window.through(op.axes)
            return self.fetch(node), window.axes
        region = window.region()
        if type(op) is Exchange:
            (arg, _, inside), *others = op.overlaps(region)
            if not others:
                within = Window(window.shape, window.within_region())
                window = within.through(Window.onto(inside).axes)
                if op.args[1:] and arg.placement is ON_CLIENT and node.placement is not ON_CLIENT:
                    return self.fetch(arg), window.axes  # which caches it, for a loop's sake
                return arg, window
        elif (copy := self._replica(node, region, slot)) is not None:
            return copy, window.axes
        elif type(op) is Local:
            part = self._local(node, region)
            if slot is not None:
                key = ("sent", part, self.worker(slot))
                part = self.once(key, partial(self.on_worker, part, slot, node.layout.order))
            return part, window.within_region()
        elif self._homes(node, region, slot) is None or (slot is not CLIENT and _widens(node)):
            return self._made_here(node, window, slot)
        return self.materialize(node, region, slot), window.within_region()

    def _made_here(self, node: Node, window: Window, slot: Slot) -> Supply:
        if node in self.fusion.kernels:
            return self.fusion.kernels[node], window
        if isinstance(node.op, Lowerable):
            return node.op.supply(self, node, window, slot)
        return self.read_block(node, window, slot)

    def _homes(self, node: Node, region: Region, slot: Slot) -> list[tuple[int, Region]] | None:
        """The slots that must make `region`, each with its positions. `None` if `slot` can."""
        source = behind_views(node)
        if ON_CLIENT in (node.placement, source.placement) or type(source.op) in (Exchange, Local):
            return None
        if node.placement is ANYWHERE and slot is not CLIENT:
            return None
        if source is not node and source.op.is_generated:
            return None
        everything, axis = whole(region_shape(region)), node.layout.axis
        if axis is None:
            elsewhere = node.op.is_blockwise and self.worker(slot) != 0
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
        assemble = work.Assemble(shape, node.dtype, order, pieces, in_transit=copy)
        role = Role.SEND if copy else None
        return self.step(label, assemble, inputs, slot, after=self.panel_waits, role=role)

    def _reads_all(self, values: Fused, source: Value) -> bool:
        """Whether `values` is `source` itself, but for axes of length 1."""
        if values.plain is None:
            return False
        ours = [(Axis(0, 1, dim), size) for dim, size in enumerate(values.shape) if size != 1]
        theirs = [x for x in zip(values.plain.axes, source.shape, strict=True) if x[1] != 1]
        is_load = source in self.steps and self.steps[source].work.reads_file
        return ours == theirs and (values.shape == source.shape or not is_load)

    def _pieces(
        self, node: Node, region: Region, target: Region, slot: Slot, inputs: Inputs
    ) -> Iterator[tuple[Fused, Region]]:
        """Formulas for `slot` that write a region of `node` to the positions `target`."""
        stack = [(node, region, target)]
        while stack:
            node, region, target = stack.pop()
            op, stays = node.op, slot is not CLIENT and node.placement is ON_CLIENT
            if type(op) is Exchange and (op.destination or not stays):
                overlaps = reversed(op.overlaps(region))
                stack += [(arg, inside, part_of(target, at)) for arg, at, inside in overlaps]
            else:
                yield from self._pieces_from_homes(node, region, target, slot, inputs)

    def _pieces_from_homes(
        self, node: Node, region: Region, target: Region, slot: Slot, inputs: Inputs
    ) -> Iterator[tuple[Fused, Region]]:
        if (homes := self._homes(node, region, slot)) is None:
            yield self.bind([node], region, slot, inputs), target
        else:
            self.count_pieces(len(homes))
            # Each slot starts with itself, so that no worker is asked by all the others at once.
            for home, positions in self.each(sorted(homes, key=lambda x: x[0] < (slot or 0))):
                part, part_target = part_of(region, positions), part_of(target, positions)
                if self.worker(home) == self.worker(slot):
                    yield self.bind([node], part, home, inputs), part_target
                    continue
                for slab, value in self._move(node, part, home, slot):
                    self.exchanges.setdefault(node, []).append(Piece(home, slot, value))
                    yield inputs.reading(value), part_of(part_target, slab)

    def _move(
        self, node: Node, region: Region, home: int, slot: Slot
    ) -> Iterator[tuple[Region, Value]]:
        """Copies of a region from another worker, each with its positions in the region."""
        shape, order, itemsize = region_shape(region), node.layout.order, node.dtype.itemsize
        if slot is None or (self._panel is None and node.nbytes <= self.panel_bytes):
            yield whole(shape), self._send(node, region, home, slot)
        elif self._panel is not None:
            yield whole(shape), self._receive(node, region, home, slot)
        else:
            for slab in slabs(shape, order, self.panel_bytes // itemsize):
                receive = partial(self._receive, node, part_of(region, slab), home, slot)
                yield slab, self.in_panel(slot, math.prod(region_shape(slab)) * itemsize, receive)

    def _receive(self, node: Node, region: Region, home: int, slot: int) -> Value:
        """A step of its own starts the transfer while the last panel is being used."""
        return self.on_worker(self._send(node, region, home, slot), slot, node.layout.order)

    def _send(self, node: Node, region: Region, home: int, reader: Slot) -> Value:
        """A copy with its own key, since Dask may drop a block that another worker has read."""
        if reader is not CLIENT:
            return self._assemble(node, region, home, node.layout.order, copy=True)
        inputs = Inputs()
        fetch = work.Fetch(self.bind([node], region, home, inputs), node.layout.order)
        return self.step("fetch", fetch, inputs, home, fetch=True)

    def _replica(self, node: Node, region: Region, slot: Slot) -> Value | None:
        """The lasting copy of a large replicated array on a worker, made when all of it is read."""
        if slot is None or node.layout.axis is not None or not isinstance(node.op, Local | Stored):
            return None
        worker, order = slot % self.limits.n_workers, node.layout.order
        if worker == 0 and type(node.op) is Stored:
            return None
        if (node, worker) not in self.copies:
            if (number := self.graph.numbers[node], worker) in self.graph.copies:
                given = Given("copy", number, worker)
                copy = self.input(given, node.shape, node.dtype, order, slot)
            elif region != whole(node.shape):
                return None
            else:
                with self.panel(None):
                    copy = self._new_replica(node, slot)
            self.copies[node, worker] = copy
        return self.copies[node, worker]

    def _new_replica(self, node: Node, slot: int) -> Value:
        """A new copy. Each holder passes it on, so that their number doubles with each round."""
        holders = [copy for (of, _), copy in self.copies.items() if of is node]
        if type(node.op) is Stored:
            holders.insert(0, self.block(node, 0))
        if not holders:
            return self.on_worker(self._local(node, whole(node.shape)), slot, node.layout.order)
        source = holders[len(holders) - power_at_most(len(holders))]
        return self.copy_to(source, slot, node.layout.order)

    def _local(self, node: Node, region: Region) -> Value:
        given = Given("data", self.graph.numbers[node], as_index(region))
        make = partial(self.input, given, region_shape(region), node.dtype, None, CLIENT)
        return self.once(("local", node, region), make)
