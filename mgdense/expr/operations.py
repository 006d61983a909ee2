"""The operations that give a node its values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from mgdense.expr.block_primitives import Routine
from mgdense.expr.distances import Distance
from mgdense.expr.dtypes import DType, HostArray
from mgdense.expr.files import Sink, Source
from mgdense.expr.formula import Precision
from mgdense.expr.reducers import Reduction
from mgdense.expr.window import Axis
from mgdense.expr.work import Where
from mgdense.layout import Layout, Region

if TYPE_CHECKING:
    from mgdense.expr.nodes import Node


class Placement(StrEnum):
    """Where a node's values are made."""

    ON_CLIENT = "on the client"
    REPLICATED = "replicated"
    SPLIT = "split"
    PARTIAL = "partial"
    ANYWHERE = "made where it is read"


ON_CLIENT, REPLICATED, SPLIT, PARTIAL, ANYWHERE = Placement


@dataclass(frozen=True, eq=False)
class Op:
    args: tuple[Node, ...]

    @property
    def label(self) -> str:
        return _snake_case(type(self).__name__)


def _snake_case(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", name).lower()


@dataclass(frozen=True, eq=False)
class Constant(Op):
    value: np.generic


class Position(Op):
    """Each element's index in row-major order."""


@dataclass(frozen=True, eq=False)
class Local(Op):
    """Values that the client holds."""

    value: HostArray


@dataclass(frozen=True, eq=False)
class Read(Op):
    source: Source


@dataclass(frozen=True, eq=False)
class Apply(Op):
    """A row of the elementwise table."""

    name: str


@dataclass(frozen=True, eq=False)
class View(Op):
    axes: tuple[Axis, ...]
    branches: int
    """How many windows onto stored data a formula needs for one window onto this view."""


@dataclass(frozen=True, eq=False)
class Exchange(Op):
    """Movement: each argument fills its region, from wherever it lies, over any earlier one."""

    regions: tuple[Region, ...]
    joined: int | None = None
    """The axis along which the regions follow each other, if they do."""
    to: Placement | None = None
    """Set by the planner, for values that keep their layout and go to a reader placed like this."""


@dataclass(frozen=True, eq=False)
class Tiles(Op):
    """A product that is never stored: each reader makes the part that it needs."""

    precision: Precision
    distance: Distance | None


class Blockwise(Op):
    """An operation that makes whole blocks, and so ends fusion."""


class Blocks(list[Any]):
    """The runtime's handles to an array's blocks, which the evaluator moves and keeps notes on."""

    def __init__(
        self, handles: Iterable[Any], epoch: int = 0, generation: int = 0, origin: str | None = None
    ) -> None:
        super().__init__(handles)
        self.epoch = epoch
        """The runtime's epoch, when they were put on their slots."""
        self.generation = generation
        """How many stored arrays in a row lie behind them, since the last cut of lineage."""
        self.origin = origin
        """What they descend from that could not be made again."""


@dataclass(frozen=True, eq=False)
class Stored(Blockwise):
    blocks: Blocks
    borrowed: bool = False


@dataclass(frozen=True, eq=False)
class Checkpoint(Blockwise):
    """A cut in a long chain. What lies behind it belongs to the evaluator, which can let it go."""

    cell: Any


class Once(Blockwise):
    """Its argument, evaluated a single time however many steps read it."""


@dataclass(frozen=True, eq=False)
class Housed(Blockwise):
    """Its argument's blocks, in the memory that the user insists on."""

    where: Where


@dataclass(frozen=True, eq=False)
class Merge(Blockwise):
    """Movement: the partial results of its argument's blocks come together, in a fixed order."""

    to: Placement | None
    """Where, if not where its layout says."""


@dataclass(frozen=True, eq=False)
class MapBlocks(Blockwise):
    function: Callable[..., Any]
    cast: bool
    caller: str | None
    """The method that a user gave the function to. None for one of our own, which is pure."""


@dataclass(frozen=True, eq=False)
class Take(Blockwise):
    """Listed rows or columns. Along the partitioned axis, the list must not decrease."""

    picks: HostArray
    axis: int


@dataclass(frozen=True, eq=False)
class Lookup(Blockwise):
    """For an array and an int64 index, which is in range: the rows or columns that it lists."""

    axis: int

    def crosses(self, layout: Layout) -> bool:
        """Whether a result in this layout takes rows from other blocks than its own."""
        source = self.args[0].layout
        return source.axis == self.axis and max(source.n_blocks, layout.n_blocks) > 1


@dataclass(frozen=True, eq=False)
class Filtered(Blockwise):
    """For a mask and an array: the rows or columns that it flags, or with no axis the elements.

    They have been counted, so the layout is known.
    """

    axis: int | None


class LastMention(Blockwise):
    """For each position, where in its argument, an index, it is last listed. Else -1."""


class Reshaped(Blockwise):
    """Each block of its argument, read in row-major order."""


@dataclass(frozen=True, eq=False)
class ByBlock(Blockwise):
    """One result of a routine, for each block of a matrix and of the tables that follow it.

    Each block reads all of a replicated table, and its own block of any other.
    """

    routine: Routine
    dtypes: tuple[DType, ...]
    result: int

    @property
    def label(self) -> str:
        return _snake_case(type(self.routine).__name__)


@dataclass(frozen=True, eq=False)
class Reduce(Blockwise):
    reduction: Reduction
    parameter: float
    axis: int | None


class Variant(NamedTuple):
    """A way to divide a product, named for the matrix that stays in place."""

    stationary: Literal["A", "B", "C"]
    layout: Layout
    """The product's own. If a target has another, `moved` includes the move to it."""
    inner_parts: tuple[int, ...]
    """If the inner dimension is divided, each slot's share; their partial products are summed."""
    moved: int


@dataclass(frozen=True, eq=False)
class Product(Blockwise):
    symmetric: bool
    precision: Precision
    distance: Distance | None = None
    variant: Variant | None = None
    """Set by the planner."""


class Triangle(Blockwise):
    """The R of a QR factorization of the arguments side by side."""


@dataclass(frozen=True, eq=False)
class Adopt(Blockwise):
    """Copies of another library's arrays, given as the runtime's handles."""

    parts: tuple[Any, ...]


class Action(Blockwise):
    """A root that is run for each block, and gives something other than its layout's values."""


class Tally(Action):
    """How many flags are set in each block."""


class Select(Action):
    """For the flags and the values: each block's flagged values, and their count."""


@dataclass(frozen=True, eq=False)
class Compress(Action):
    """For a mask and an array: each block's flagged rows or columns, and their count."""

    axis: int


@dataclass(frozen=True, eq=False)
class Write(Action):
    """Its argument, or several side by side as a table."""

    sink: Sink


class Describe(Action):
    """What each block of the argument really is."""


@dataclass(frozen=True, eq=False)
class Rehome(Action):
    """These stored blocks, on their slots' present workers."""

    slots: tuple[int, ...]
