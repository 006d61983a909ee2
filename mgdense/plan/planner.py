"""Decides where each part of an expression is made, and what moves.

Everything rests on one question: how does a slot get a box of a node's values? Alignment,
slicing, repartitioning and gathering are all answers to it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mgdense.expr import work
from mgdense.expr.dtypes import INT64
from mgdense.expr.nodes import Blockwise, Local, Mosaic, Node, Op, Read, Stored, Take, View
from mgdense.expr.program import Fused
from mgdense.expr.window import Axis, Window
from mgdense.layout import (
    Box,
    Order,
    Shape,
    as_index,
    as_slice,
    box_shape,
    intersection,
    part_of,
    replaced,
    slabs,
    whole,
)
from mgdense.plan.fusion import Supply, fuse
from mgdense.plan.ledger import Ledger
from mgdense.plan.snapshot import Snapshot
from mgdense.plan.steps import CLIENT, Given, Inputs, Slot, Step, Value, is_load, step

BlockRule = Callable[["Planner", Node, Any, int], Value]
"""Plans one block of a node from the node's blockwise operation."""


class Planner(Ledger):
    """Plans one call."""

    def __init__(
        self,
        snapshot: Snapshot,
        n_workers: int,
        panel_bytes: int,
        rules: Mapping[type[Op], BlockRule],
    ) -> None:
        super().__init__(snapshot, n_workers, panel_bytes)
        self._rules = rules

    def fuse(self, nodes: Sequence[Node], box: Box, slot: Slot, inputs: Inputs) -> Fused:
        return fuse(self, nodes, Window.onto(box), slot, inputs)

    def fetched(self, node: Node) -> Value:
        """All of a node as a NumPy array. A small node keeps it afterwards."""
        op = self.op(node)
        if isinstance(op, Local):
            return self._given(node, whole(node.shape))
        if not node.small:
            return self.region(node, whole(node.shape), CLIENT)
        if node not in self.settled:
            if isinstance(op, Blockwise) and node.size:
                value = self.block(node, 0)
                if not value.in_numpy:
                    inputs = Inputs()
                    value = _fetch(inputs.reading(value), inputs, value.slot, node.layout.order)
            else:
                value = self._shared(lambda: self.region(node, whole(node.shape), CLIENT))
            self.settled[node] = value
        return self.settled[node]

    def stored(self, node: Node) -> list[Value]:
        """Each of a node's blocks, on its own worker."""
        layout, blocks = node.layout, []
        for slot in range(layout.n_blocks):
            blocks.append(
                self.anchored(self.region(node, layout.box(slot), slot), slot, layout.order)
            )
            if slot:  # the first blocks tell how many pieces all will take
                self._count_pieces(0, layout.n_blocks / (slot + 1))
        return blocks

    def anchored(self, value: Value, slot: int, order: Order) -> Value:
        """`value` as a block on the worker of `slot`."""
        if isinstance(value, Step) and isinstance(value.work, work.Load):
            value.work = replace(value.work, lasting=True)
        if not value.in_numpy and self.worker(value.slot) == self.worker(slot):
            return value
        job = work.Upload(order) if value.in_numpy else work.Keep()
        return step("receive", job, [value], slot, value.shape, value.dtype, order)

    def block(self, node: Node, index: int) -> Value:
        """One block of a node with a blockwise operation."""
        node = self.original(node)
        op = self.op(node)
        rule = self._rules[type(op)]
        return self._shared(
            lambda: self.once(("block", node, index), lambda: rule(self, node, op, index))
        )

    def region(self, node: Node, box: Box, slot: Slot, order: Order | None = None) -> Value:
        """A box of a node as one array that `slot` can read."""
        wanted = order or node.layout.order
        key = ("region", node, box, self.worker(slot), wanted, self._panel)
        value: Value = self.once(key, lambda: self._assemble(node, box, slot, wanted))
        return value

    def supply(self, node: Node, window: Window, slot: Slot) -> Supply:
        op = self.op(node)
        if isinstance(op, View) and (not node.small or op.args[0].small):
            return None
        if node.small and (slot is not CLIENT or isinstance(op, Blockwise | Local)):
            return self.fetched(node), window.axes
        if isinstance(op, View):
            return None
        box = window.box()
        if isinstance(op, Mosaic):
            (tile, _, inside), *others = _tiles_meeting(op, box)
            if not others:
                return tile, _window_onto(inside, window)
        elif isinstance(op, Local):
            return self._sent(node, op, window, slot)
        elif (copy := self._copy(node, op, box, slot)) is not None:
            return copy, window.axes
        elif self._homes(node, op, box, slot) is None:
            if isinstance(op, Read):
                return self._loaded(node, op, box, slot), window.within_box()
            if isinstance(op, Take):
                return self.taken(node, op, box, slot), window.within_box()
            if not isinstance(op, Blockwise):
                return None
            index = 0 if node.layout.axis is None or slot is None else slot
            return self.block(node, index), _relative(window.axes, node.layout.box(index))
        return self.region(node, box, slot), window.within_box()

    def _homes(self, node: Node, op: Op, box: Box, slot: Slot) -> list[tuple[int, Box]] | None:
        """The slots that must make `box`, each with its positions. `None` if `slot` itself can."""
        if node.small or isinstance(op, View | Mosaic | Local):
            return None
        if node.portable and slot is not CLIENT:
            return None
        everything, axis = whole(box_shape(box)), node.layout.axis
        if axis is None:
            elsewhere = isinstance(op, Blockwise) and self.worker(slot) != 0
            return [(0, everything)] if slot is CLIENT or elsewhere else None
        homes = [
            (home, replaced(everything, axis, positions))
            for home, positions in node.layout.blocks_meeting(box)
        ]
        # Slots, not workers, are compared: the bits must not depend on the number of workers.
        return None if [home for home, _ in homes] == [slot] else homes

    def _assemble(
        self, node: Node, box: Box, slot: Slot, order: Order, copy: bool = False
    ) -> Value:
        inputs, shape = Inputs(), box_shape(box)
        pieces = tuple(self._pieces(node, box, whole(shape), slot, inputs)) if all(shape) else ()
        if len(pieces) == 1 and not copy and len(inputs) == 1:
            (source,) = inputs
            ordered = source.order == order or sum(size > 1 for size in shape) < 2
            if ordered and _reads_all(pieces[0][0], source):
                return source if source.shape == shape else _reshaped(source, shape, order)
        label = "cut" if copy else "map" if len(pieces) == 1 else "assemble"
        assemble = work.Assemble(shape, node.dtype, order, pieces, in_transit=copy)
        return self._gated(step(label, assemble, inputs, slot, shape, node.dtype, order))

    def _pieces(
        self, node: Node, box: Box, target: Box, slot: Slot, inputs: Inputs
    ) -> Iterator[tuple[Fused, Box]]:
        """Programs for `slot` that write a box of `node` to the positions `target`."""
        op = self.op(node)
        if isinstance(op, Mosaic) and (slot is CLIENT or not node.small):
            for tile, positions, inside in _tiles_meeting(op, box):
                yield from self._pieces(tile, inside, part_of(target, positions), slot, inputs)
        elif (homes := self._homes(node, op, box, slot)) is None:
            yield self.fuse([node], box, slot, inputs), target
        else:
            self._count_pieces(len(homes))
            # In a ring from our own slot on, so that no worker is asked by all the others at once.
            for home, positions in sorted(homes, key=lambda pair: pair[0] < (slot or 0)):
                part, part_target = part_of(box, positions), part_of(target, positions)
                if self.worker(home) == self.worker(slot):
                    yield self.fuse([node], part, home, inputs), part_target
                    continue
                for slab, value in self._moved(node, part, home, slot):
                    yield inputs.reading(value), part_of(part_target, slab)

    def _moved(self, node: Node, box: Box, home: int, slot: Slot) -> Iterator[tuple[Box, Value]]:
        """Copies of a box from another worker, each with its positions in the box."""
        shape, order = box_shape(box), node.layout.order
        if slot is None or (self._panel is None and node.nbytes <= self.panel_bytes):
            yield whole(shape), self._cut(node, box, home, slot)
        elif self._panel is not None:
            # A step of its own starts the transfer while the last panel is being multiplied.
            yield whole(shape), self.anchored(self._cut(node, box, home, slot), slot, order)
        else:
            for slab in slabs(shape, order, self.panel_bytes // node.dtype.itemsize):
                nbytes = math.prod(box_shape(slab)) * node.dtype.itemsize
                with self.panel(self.pacer.admit(slot, nbytes)):
                    value = self.anchored(
                        self._cut(node, part_of(box, slab), home, slot), slot, order
                    )
                self.pacer.used_by(value, slot, nbytes)
                yield slab, value

    def _cut(self, node: Node, box: Box, home: int, reader: Slot) -> Value:
        """A copy under its own key: Dask may drop the home copy of a block read from afar."""
        if reader is not CLIENT:
            return self._assemble(node, box, home, node.layout.order, copy=True)
        inputs = Inputs()
        return _fetch(self.fuse([node], box, home, inputs), inputs, home, node.layout.order)

    def _copy(self, node: Node, op: Op, box: Box, slot: Slot) -> Value | None:
        """The lasting copy of a large replicated array on a worker, made when all of it is read."""
        if slot is None or node.layout.axis is not None or not isinstance(op, Local | Stored):
            return None
        worker, order = slot % self.n_workers, node.layout.order
        if worker == 0 and isinstance(op, Stored):
            return None
        if (node, worker) not in self.copies:
            if (handle := node.copies.get(worker)) is not None:
                copy: Value = Given(node.shape, node.dtype, order, slot, False, None, handle)
            elif box != whole(node.shape):
                return None
            elif isinstance(op, Local):
                copy = self.anchored(self._given(node, box), slot, order)
            else:
                copy = self.anchored(
                    self._shared(lambda: self._cut(node, box, 0, slot)), slot, order
                )
            self.copies[node, worker] = copy
        return self.copies[node, worker]

    def _given(self, node: Node, box: Box) -> Value:
        value: Value = self.once(
            ("given", node, box), lambda: self.leaf(node, box_shape(box), CLIENT, as_index(box))
        )
        return value

    def _sent(self, node: Node, op: Local, window: Window, slot: Slot) -> Supply:
        box = window.box()
        if (copy := self._copy(node, op, box, slot)) is not None:
            return copy, window.axes
        part = self._given(node, box)
        if slot is not None:
            key = ("sent", part, self.worker(slot))
            part = self.once(key, lambda: self.anchored(part, slot, node.layout.order))
        return part, window.within_box()

    def taken(self, node: Node, op: Take, box: Box, slot: Slot) -> Value:
        """A box of listed rows or columns."""

        def gather() -> Value:
            order, inputs, picks = node.layout.order, Inputs(), op.picks[as_slice(box[op.axis])]
            span = range(picks.min(), picks.max() + 1)  # a lazy source makes no more than this
            values = self.fuse(op.args, replaced(box, op.axis, span), slot, inputs)
            listed = Given(picks.shape, INT64, "C", CLIENT, True, None, picks - span.start)
            job = work.Gather(values, inputs.number(listed), op.axis, order, ascending=False)
            return self._gated(step("take", job, inputs, slot, box_shape(box), node.dtype, order))

        value: Value = self.once(("take", self.original(node), box, slot, self._panel), gather)
        return value

    def _loaded(self, node: Node, op: Read, box: Box, slot: Slot) -> Value:
        order = node.layout.order
        load = work.Load(op.source.within(box), box, node.dtype, order, lasting=slot is CLIENT)
        value: Value = self.once(
            ("load", node, box, self.worker(slot), self._panel),
            lambda: self._gated(step("read", load, [], slot, box_shape(box), node.dtype, order)),
        )
        return value


def _fetch(values: Fused, inputs: Inputs, slot: Slot, order: Order) -> Step:
    fetch = work.Fetch(values, order)
    return step("fetch", fetch, inputs, slot, values.shape, values.dtype, order, to_host=True)


def _relative(axes: tuple[Axis, ...], block: Box) -> tuple[Axis, ...]:
    pairs = zip(axes, block, strict=True)
    return tuple(Axis(start - span.start, step, dim) for (start, step, dim), span in pairs)


def _window_onto(box: Box, like: Window) -> Window:
    """A window that moves over `box` as `like` moves over its own."""
    return Window(like.shape, like.within_box()).through(Window.onto(box).axes)


def _reads_all(values: Fused, source: Value) -> bool:
    """Whether `values` is `source` itself, but for axes of length 1."""
    if values.plain is None:
        return False
    ours = [(Axis(0, 1, dim), size) for dim, size in enumerate(values.shape) if size != 1]
    theirs = [pair for pair in zip(values.plain.axes, source.shape, strict=True) if pair[1] != 1]
    return ours == theirs and (values.shape == source.shape or not is_load(source))


def _reshaped(source: Value, shape: Shape, order: Order) -> Step:
    slot = CLIENT if source.in_numpy else source.slot
    return step("reshape", work.Reshape(shape), [source], slot, shape, source.dtype, order)


def _tiles_meeting(mosaic: Mosaic, box: Box) -> list[tuple[Node, Box, Box]]:
    """The tiles that show in `box`, with the shared part's positions in the box and in the tile."""
    tiles: list[tuple[Node, Box, Box]] = []
    for tile, tile_box in zip(mosaic.args, mosaic.boxes, strict=True):
        shared = [intersection(*pair) for pair in zip(box, tile_box, strict=True)]
        positions, inside = tuple(here for here, _ in shared), tuple(there for _, there in shared)
        if box_shape(positions) == box_shape(box):
            tiles.clear()
        if all(positions):
            tiles.append((tile, positions, inside))
    return tiles
