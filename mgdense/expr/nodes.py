"""The immutable nodes of a lazy expression, and the questions that every operation answers."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from operator import attrgetter
from typing import Any, Final, cast, dataclass_transform

from mgdense.errors import ShapeError
from mgdense.expr.dtypes import DType
from mgdense.expr.recursion import post_order
from mgdense.layout import Layout, Region, Shape, whole
from mgdense.tuning import DEFAULT, Tuning

MOST_WEIGHT = 96
"""A heavier operand gets a checkpoint, which bounds kernel size and planning depth."""

CLIENT_DEPTH = 48
"""A deeper operand on the client gets one too. It costs nothing, and frees a loop's history."""

UNFUSED_WEIGHT = 4
"""Planning recurses for an operation that does not fuse, so that counts for more than 1."""

_MOST_READ = 2**48
"""Elements in one pass. Of a larger lazy array, only parts can be used."""


class Placement(StrEnum):
    """Where a node's values are made."""

    ON_CLIENT = "small"
    """Replicated, and planned for the client. `plan/lower/small_values.py` may move it."""
    REPLICATED = "replicated"
    SPLIT = "split"
    PARTIAL = "partial"
    ANYWHERE = "made where it is read"


ON_CLIENT, REPLICATED, SPLIT, PARTIAL, ANYWHERE = Placement

Key = tuple[Hashable | None, Hashable]


@dataclass_transform(eq_default=False, frozen_default=True)
@dataclass(frozen=True, eq=False)
class Op:
    """The operation that gives a node its values. `plan/primitive.py` says how to add one."""

    args: tuple[Node, ...]

    is_blockwise = False
    """Whether it makes whole blocks, and so ends fusion."""
    fuses = False
    """Whether it becomes part of its reader's formula."""
    is_transparent = False
    """Whether a region of its result is made by reading regions of its arguments in its place."""
    is_generated = False
    """Whether each element follows from its index, with no data to read."""
    picks_one_argument = False
    """Whether each element comes from one argument, so that no formula holds two of them."""
    scans_arguments = False
    """Whether it reads all of its arguments, however little of its result is wanted."""
    makes_tiles = False
    """Whether it is a product that each reader computes tile by tile."""
    consumes_tiles = False
    """Whether a product that it reads is worth computing that way, without being stored."""
    destination = cast(Placement | None, None)
    """For a move that the planner added, the placement of the reader."""
    leaf_weight, leaf_depth = 1, 0

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)

    @classmethod
    def like(cls, source: Node, *fields: Any) -> Node:
        """A node of this operation, with the layout and type of its one argument."""
        return Node(source.layout, source.dtype, cls((source,), *fields))

    @property
    def label(self) -> str:
        """A name for display."""
        return snake_case(type(self).__name__)

    def key(self) -> Key:
        """What a plan depends on, and what identifies the data that is bound at each run.

        Nodes that agree in both are merged. If the first is None, the plan is not cached.
        """
        return tuple(vars(self).values())[1:], None

    def data(self, part: Any) -> Any:
        """A part of the data that is bound at each run."""
        raise NotImplementedError

    def own_weight(self, layout: Layout) -> int:
        """What it adds to the weight of an expression."""
        return UNFUSED_WEIGHT if self.args else self.leaf_weight

    def regions_read(self, region: Region) -> list[tuple[Node, Region]]:
        """Regions of the arguments that cover all that a region of the result depends on."""
        return [(arg, whole(arg.shape)) for arg in self.args]

    def copies_when_read(self, layout: Layout) -> bool:
        """Whether each reader first makes a copy of the region that it reads."""
        return False

    def stays_stored(self) -> bool:
        """Whether the plan stores all blocks of the result, even if it is no root."""
        return False

    def note(self) -> str | None:
        """A line for `explain()` about what the planner chose."""
        return None


def snake_case(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", name).lower()


class Node:
    """An array's layout and type, and the operation that gives its values."""

    __slots__ = (
        "__weakref__", "depth", "dtype", "layout", "nbytes", "ndim",
        "op", "placement", "shape", "size", "tuning", "weight",
    )  # fmt: skip

    def __init__(
        self,
        layout: Layout,
        dtype: DType,
        op: Op,
        placement: Placement | None = None,
        tuning: Tuning = DEFAULT,
    ) -> None:
        """Only the planner gives a `placement`."""
        shape, weight, depth = layout.shape, 0, op.leaf_depth
        nbytes = (size := math.prod(shape)) * dtype.itemsize
        has_home = op.is_blockwise
        for arg in op.args:
            weight += arg.weight
            if tuning is DEFAULT:
                tuning = arg.tuning
            if arg.depth > depth:
                depth = arg.depth
            if arg.placement is not ANYWHERE and arg.placement is not ON_CLIENT:
                has_home = not op.makes_tiles
            if arg.size > _MOST_READ and op.scans_arguments:
                raise ShapeError(
                    f"a pass reads at most 2**48 elements, got shape {arg.shape}; check the sizes "
                    "and what broadcasts, or work on a part at a time"
                )
        if placement is None:
            if layout.axis is None and nbytes <= tuning.small_bytes:
                placement = ON_CLIENT
            elif has_home:
                placement = REPLICATED if layout.axis is None else SPLIT
            else:
                placement = ANYWHERE
        if placement is ON_CLIENT or not op.args:
            weight = op.leaf_weight
        else:
            if op.picks_one_argument:
                weight = max(arg.weight for arg in op.args)
            if (weight := weight + op.own_weight(layout)) > MOST_WEIGHT:
                weight = _weight_counting_once(layout, op) or weight
        self.layout: Final[Layout] = layout
        self.dtype: Final[DType] = dtype
        self.op: Final[Op] = op
        self.shape: Final[Shape] = shape
        self.ndim: Final[int] = len(shape)
        self.size: Final[int] = size
        self.nbytes: Final[int] = nbytes
        self.placement: Final[Placement] = placement
        self.weight: Final[int] = weight
        """The size of the expression, as far back as checkpoints and values on the client."""
        self.depth: Final[int] = depth + 1
        """The longest chain of operations, as far back as checkpoints."""
        self.tuning: Final[Tuning] = tuning
        """For the builders' choices. It comes from the arguments, and at first from an `Array`."""

    @property
    def fits_client(self) -> bool:
        """Whether it would be on the client if it were replicated."""
        return self.nbytes <= self.tuning.small_bytes

    def tuned(self, tuning: Tuning) -> Node:
        return Node(self.layout, self.dtype, self.op, tuning=tuning)

    def with_args(self, args: tuple[Node, ...], layout: Layout | None = None) -> Node:
        """The same operation on other arguments. If nothing differs, it is this very node."""
        if args == self.op.args and layout in (None, self.layout):
            return self
        return Node(layout or self.layout, self.dtype, replace(self.op, args=args))


def _weight_counting_once(layout: Layout, op: Op) -> int | None:
    """The weight with each shared node counted once, if that is within the bound."""
    total, seen, stack = op.own_weight(layout), set(), list(op.args)
    while stack and total <= MOST_WEIGHT:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            total += 1 if node.weight == 1 else node.op.own_weight(node.layout)
            stack.extend(node.op.args if node.weight > 1 else ())
    return total if total <= MOST_WEIGHT else None


def walk(roots: Sequence[Node]) -> Iterator[Node]:
    """Every node under `roots` once, arguments first, as far back as checkpoints."""
    return post_order(roots, attrgetter("op.args"))
