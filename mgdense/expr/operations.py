"""The structural operations: a plan's inputs, and what the planner creates or looks through.

All other operations are in `primitives/`.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from typing import Any, ClassVar
from weakref import WeakSet

import numpy as np

from mgdense.expr.dtypes import HostArray
from mgdense.expr.nodes import UNFUSED_WEIGHT, Key, Node, Op, Placement
from mgdense.expr.window import Axis, Window, viewed_layout
from mgdense.layout import Layout, Region, Shape, intersection, region_shape

MOST_COMPARED_BYTES = 1 << 15
"""Up to this size, arrays on the client are compared by value to find repeated nodes."""


class Constant(Op):
    value: np.generic

    is_generated = True

    def key(self) -> Key:
        return (), self.value.tobytes()

    def data(self, part: Any) -> HostArray:
        return np.asarray(self.value)


class Side(IntEnum):
    """Where the work on a small value is done. A result takes the highest of its inputs' sides."""

    ANY = 0
    """In NumPy, until it meets another value."""
    GPU = 1
    """It comes from the first slot alone, and is worked on there."""
    HOST = 2
    """It has passed through NumPy, as the merged results of several blocks do."""


class Local(Op):
    """Values that the client holds."""

    value: HostArray
    side: Side = Side.ANY

    def key(self) -> Key:
        return self.side, self.value.tobytes() if self.value.nbytes <= MOST_COMPARED_BYTES else self

    def data(self, part: Any) -> Any:
        return self.value[part]


class Blocks(list[Any]):
    """The runtime's handles to an array's blocks, with the evaluator's notes on them."""

    readers: WeakSet[Op] | None = None
    """The operations that have these blocks, once a donation has made a second one."""
    trace: Any = None
    """The trace of a loop's step, if the handles only stand for what that step will be given."""

    def __init__(
        self, handles: Iterable[Any], epoch: int = 0, generation: int = 0, origin: str | None = None
    ) -> None:
        super().__init__(handles)
        self.epoch = epoch
        """The runtime's epoch when they were put on their slots."""
        self.generation = generation
        """How many stored arrays in a row they descend from, since lineage was last cut."""
        self.origin = origin
        """The ancestor that could not be made again, in words."""


class Stored(Op):
    """Blocks that the workers hold."""

    blocks: Blocks
    borrowed: bool = False

    is_blockwise = True

    def key(self) -> Key:
        return (), self

    def data(self, part: int) -> Any:
        return self.blocks[part]


class Resident(Op):
    """A small replicated array that the runtime holds. Plans treat it as they do a `Local`."""

    blocks: Blocks
    side: Side
    on_host: bool = False
    """Whether it will be in NumPy, which only a trace's can be."""

    def key(self) -> Key:
        return (self.side, self.on_host), self

    def data(self, part: int) -> Any:
        return self.blocks[part]


class Elementwise(Op):
    """An operation whose every element comes from one element of each argument."""

    fuses = is_transparent = True

    def windows(self, window: Window) -> list[tuple[Node, Window]]:
        """Each argument, with the window onto it that a window onto the result reads."""
        raise NotImplementedError

    def layout_for(self, node: Node, args: list[Node], preferred: list[Node]) -> Layout:
        """The layout for placed arguments. The planner chose that of the `preferred` ones."""
        raise NotImplementedError

    def regions_read(self, region: Region) -> list[tuple[Node, Region]]:
        return [(arg, window.region()) for arg, window in self.windows(Window.onto(region))]


class Apply(Elementwise):
    """A function from the elementwise table."""

    name: str

    @property
    def label(self) -> str:
        return self.name

    def key(self) -> Key:
        return self.name, None

    def own_weight(self, layout: Layout) -> int:
        for arg in self.args:
            if arg.layout is not layout and arg.layout.axis is not None:
                return UNFUSED_WEIGHT
        return 1

    def windows(self, window: Window) -> list[tuple[Node, Window]]:
        return [(arg, window.before_broadcast(arg.shape)) for arg in self.args]

    def layout_for(self, node: Node, args: list[Node], preferred: list[Node]) -> Layout:
        return next((arg.layout for arg in preferred if arg.shape == node.shape), node.layout)


class View(Elementwise):
    """Any mix of slicing, transposing and broadcasting."""

    axes: tuple[Axis, ...]
    branches: int
    """How many windows onto stored data a formula needs for one window onto this view."""

    @staticmethod
    def of(source: Node, window: Window, branches: int = 1) -> Node:
        layout = viewed_layout(
            source.layout, window, source.dtype.itemsize, source.tuning.large_bytes
        )
        return Node(layout, source.dtype, View((source,), window.axes, branches))

    def key(self) -> Key:
        return self.axes, None

    def own_weight(self, layout: Layout) -> int:
        return 1

    def windows(self, window: Window) -> list[tuple[Node, Window]]:
        return [(self.args[0], window.through(self.axes))]

    def layout_for(self, node: Node, args: list[Node], preferred: list[Node]) -> Layout:
        window, large = Window(node.shape, self.axes), node.tuning.large_bytes
        return viewed_layout(args[0].layout, window, node.dtype.itemsize, large)


Move = tuple[range, int]
"""Consecutive indices along an axis, and how much further on the values for them lie."""
Moves = tuple[Move | None, ...]


class Shift(Op):
    """A stored array, read at offsets that are bound at each run, for `ops/indexing/offsets.py`.

    Along an axis with a move, only the move's indices may be read, and they lie in one block.
    """

    moves: Moves

    def key(self) -> Key:
        spans: tuple[range | None, ...] = ()
        for move in self.moves:  # a comprehension would cost each evaluation a call
            spans += (move[0] if move else None,)
        return spans, self.moves

    def data(self, part: Shape) -> HostArray:
        """The offsets in the block, given those before the moves."""
        offsets = [*part]
        for axis, move in enumerate(self.moves):
            offsets[axis] += move[1] if move else 0
        return np.array(offsets, np.int64)

    def own_weight(self, layout: Layout) -> int:
        return 0


def behind_views(node: Node) -> Node:
    while type(node.op) in (View, Shift):
        node = node.op.args[0]
    return node


class Exchange(Op):
    """Moves each argument into its region of the result. A later one overwrites an earlier one."""

    regions: tuple[Region, ...]
    joined: int | None = None
    """The axis along which the regions follow each other, if they do."""
    destination: Placement | None = None
    has_gaps: bool = False
    """Whether some elements are in no region, and so must not be read."""

    is_transparent = picks_one_argument = True

    def copies_when_read(self, layout: Layout) -> bool:
        return len(self.args) > 1

    def regions_read(self, region: Region) -> list[tuple[Node, Region]]:
        return [(arg, inside) for arg, _, inside in self.overlaps(region)]

    def overlaps(self, region: Region) -> list[tuple[Node, Region, Region]]:
        """The arguments that show in `region`, with the overlap's positions in it and in them."""
        near = slice(None)
        if (axis := self.joined) is not None and region[axis]:
            low, high = (
                bisect_right(self.regions, end, key=lambda filled: filled[axis].stop)
                for end in sorted((region[axis][0], region[axis][-1]))
            )
            near = slice(low, high + 1)
        found: list[tuple[Node, Region, Region]] = []
        for arg, filled in zip(self.args[near], self.regions[near], strict=True):
            shared = [intersection(*pair) for pair in zip(region, filled, strict=True)]
            positions, inside = tuple(x for x, _ in shared), tuple(x for _, x in shared)
            if region_shape(positions) == region_shape(region):
                found.clear()
            if all(positions):
                found.append((arg, positions, inside))
        return found


class Merge(Op):
    """Brings the partial results of its argument's blocks together, in a fixed order."""

    is_blockwise = True


@dataclass(eq=False)
class Cell:
    """The mutable contents of a checkpoint: an expression, until its value replaces that."""

    expression: Node
    value: Node | None = None
    parts: list[tuple[Region, Node]] = field(default_factory=list)
    """The regions that were stored last, if the whole value was not needed."""
    retained: dict[int, float] = field(default_factory=dict)
    """By id, the arrays that the expression keeps alive, each with its size relative to ours."""
    has_failed: bool = False
    """Whether storing it unasked has failed, which is then not tried again."""
    serial: int = field(default_factory=count().__next__)
    is_function: ClassVar[bool] = False
    """Whether the expression calls a user's function. Otherwise it is part of a long chain."""

    def fill(self, value: Node) -> None:
        self.value, self.expression, self.parts, self.retained = value, value, [], {}


class Checkpoint(Op):
    """A leaf that stands for an expression, which the evaluator frees once it has the value."""

    cell: Cell
    leaf_weight: int = 1
    leaf_depth: int = 0
    """With more weight or depth, the expressions that read it get their own checkpoints sooner."""

    is_blockwise = True

    def key(self) -> Key:
        return None if self.cell.is_function else (), self
