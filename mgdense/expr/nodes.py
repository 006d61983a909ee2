"""The nodes of a lazy expression."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from mgdense.expr.dtypes import DType, HostArray
from mgdense.expr.files import Source
from mgdense.expr.reducers import Reducer
from mgdense.expr.window import Axis
from mgdense.expr.work import Precision
from mgdense.layout import SMALL_BYTES, Box, Layout, Shape

MAX_NODES = 96
"""An operand with more nodes is materialized, which bounds kernel size and planning depth."""


@dataclass(frozen=True, eq=False)
class Op:
    args: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """One value everywhere."""

    value: np.generic


@dataclass(frozen=True, eq=False)
class Position(Op):
    """Each element's index in row-major order."""


@dataclass(frozen=True, eq=False)
class Local(Op):
    """Values that the client holds."""

    value: HostArray


@dataclass(frozen=True, eq=False)
class Read(Op):
    """Values in a file, which any worker can read any part of."""

    source: Source


@dataclass(frozen=True, eq=False)
class Apply(Op):
    """A row of the elementwise table."""

    name: str


@dataclass(frozen=True, eq=False)
class View(Op):
    axes: tuple[Axis, ...]
    branches: int
    """How many windows onto stored data a program needs for one window onto this view."""


@dataclass(frozen=True, eq=False)
class Mosaic(Op):
    """Each argument fills its box; later ones cover earlier ones."""

    boxes: tuple[Box, ...]


@dataclass(frozen=True, eq=False)
class Blockwise(Op):
    """An operation that makes whole blocks, and so ends fusion."""


@dataclass(frozen=True, eq=False)
class Stored(Blockwise):
    """The runtime's handles to finished blocks."""

    blocks: tuple[Any, ...]
    borrowed: bool = False
    generation: int = 0
    """How many stored arrays in a row lie behind this one, since the last cut of lineage."""
    epoch: int = 0
    """The runtime's epoch, when these blocks were put on their slots."""
    origin: str | None = None
    """What they descend from that could not be made again."""


@dataclass(frozen=True, eq=False)
class Once(Blockwise):
    """Its argument, evaluated a single time however many steps read it."""


@dataclass(frozen=True, eq=False)
class MapBlocks(Blockwise):
    function: Callable[[Any], Any]
    cast: bool


@dataclass(frozen=True, eq=False)
class Take(Blockwise):
    """Listed rows or columns. Along the partitioned axis, the list must not decrease."""

    picks: HostArray
    axis: int


@dataclass(frozen=True, eq=False)
class Reduce(Blockwise):
    reducer: Reducer
    parameter: float
    axis: int | None


@dataclass(frozen=True, eq=False)
class Product(Blockwise):
    """A matrix product, divided as a `Variant` says."""

    stationary: Literal["A", "B", "C"]
    inner_parts: tuple[int, ...]
    symmetric: bool
    precision: Precision


@dataclass(frozen=True, eq=False)
class Triangle(Blockwise):
    """The R of a QR factorization of the arguments side by side."""


class Node:
    """An array's layout and type, and the operation that gives its values."""

    __slots__ = (
        "copies",
        "depth",
        "dtype",
        "layout",
        "light",
        "nbytes",
        "ndim",
        "op",
        "patchwork",
        "portable",
        "shape",
        "short",
        "size",
        "small",
        "token",
        "uses",
        "weight",
    )

    def __init__(self, layout: Layout, dtype: DType, op: Op) -> None:
        self.layout = layout
        self.shape: Shape = layout.shape
        self.dtype = dtype
        self.op = op
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)
        self.nbytes: int = self.size * dtype.itemsize
        self.small: bool = layout.axis is None and self.nbytes <= SMALL_BYTES
        # A vector or a scalar that would be small if it were replicated.
        self.short: bool = self.ndim < 2 and self.nbytes <= SMALL_BYTES
        portable, light, patchwork = True, True, isinstance(op, Mosaic) and len(op.args) > 1
        for arg in op.args:
            portable, patchwork = portable and arg.portable, patchwork or arg.patchwork
            light = light and arg.light
        fuses = not isinstance(op, Blockwise)
        # Any worker can make any part of a portable node without fetching a block.
        self.portable: bool = self.small or (fuses and portable)
        # Reading a patchwork takes a copy of the part that is read.
        self.patchwork: bool = (isinstance(op, Take) or (fuses and patchwork)) and not self.small
        # A small vector whose values take no pass over a matrix.
        self.light: bool = self.short and (self.small or (light and (fuses or not op.args)))
        # Handles to a large replicated array's copies, by slot.
        self.copies: dict[int, Any] = {}
        # The calls that have evaluated this node so far.
        self.uses = 0
        # What Dask knows these values by, once it has asked.
        self.token: str | None = None
        self.measure()

    def measure(self) -> None:
        """Takes the expression's size from its arguments'. It shrinks when any of them settles."""
        op, weight, depth, aligned = self.op, 1, 0, True
        for arg in op.args:
            weight, depth = weight + arg.weight, max(depth, arg.depth)
            aligned = aligned and (not arg.shape or arg.layout is self.layout)
        # The sum counts shared nodes many times over.
        self.weight: int = weight if weight <= MAX_NODES else _count(self)
        # Planning recurses a little for work that fuses, and much deeper for any other.
        self.depth: int = depth + (1 if aligned and isinstance(op, Apply) else 4)

    @property
    def overgrown(self) -> bool:
        return max(self.weight, self.depth) > MAX_NODES

    def settle(self, values: Op) -> None:
        """Keep the finished values, and let go of everything they were computed from."""
        self.portable, self.patchwork, self.light = self.small, False, self.short
        self.op = values
        self.weight = self.depth = 1


def walk(roots: Sequence[Node]) -> Iterator[tuple[Node, Op]]:
    """Every node under `roots` once, arguments first, with its operation as it was found."""
    seen: set[Node] = set()
    stack: list[tuple[Node, Op | None]] = [(root, None) for root in reversed(roots)]
    while stack:
        node, op = stack.pop()
        if op is not None:
            yield node, op
        elif node not in seen:
            seen.add(node)
            op = node.op
            stack.append((node, op))
            stack.extend((arg, None) for arg in reversed(op.args))


def _count(root: Node) -> int:
    """The nodes under `root`, less the views that are tiles: no program holds two of those."""
    ops = dict(walk([root]))
    tiles = {arg for op in ops.values() if isinstance(op, Mosaic) for arg in op.args}
    return len(ops) - sum(isinstance(ops[tile], View) for tile in tiles)


def behind_views(node: Node, op_of: Callable[[Node], Op]) -> Op:
    """The operation that makes the values which `node` shows."""
    while isinstance(op := op_of(node), View):
        node = op.args[0]
    return op
