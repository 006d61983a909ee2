"""The immutable nodes of a lazy expression, and the one function that places them."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mgdense.errors import ShapeError
from mgdense.expr.dtypes import DType
from mgdense.expr.operations import (
    ANYWHERE,
    ON_CLIENT,
    PARTIAL,
    REPLICATED,
    SPLIT,
    Action,
    Apply,
    Blockwise,
    ByBlock,
    Checkpoint,
    Exchange,
    Merge,
    Op,
    Placement,
    Product,
    Reduce,
    Tiles,
    Triangle,
    View,
)
from mgdense.layout import SMALL_BYTES, Layout, Region, Shape, intersection, region_shape

MOST_WEIGHT = 96
"""A heavier operand gets a checkpoint, which bounds kernel size and planning depth."""

CLIENT_DEPTH = 48
"""So does a deeper one on the client, where a cut costs nothing and lets a loop's history go."""

_MOST_READ = 2**48
"""Elements in one pass. Of a larger lazy array, only parts can be used."""

_READ_ALL = (Reduce, Product, ByBlock, Triangle, Action)
_UNFUSED_WEIGHT = 4
_REPLICATED = Layout(())


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Node:
    """An array's layout and type, and the operation that gives its values."""

    layout: Layout
    dtype: DType
    op: Op
    shape: Shape
    ndim: int
    size: int
    nbytes: int
    placement: Placement
    weight: int
    """The size of the expression, as far back as checkpoints and values on the client."""
    depth: int
    """The longest chain of operations, as far back as checkpoints."""

    def __init__(self, layout: Layout, dtype: DType, op: Op, merged: bool = True) -> None:
        """Only the planner makes results that are not `merged` yet."""
        shape, weight, depth = layout.shape, 0, 0
        nbytes = (size := math.prod(shape)) * dtype.itemsize
        placement = placement_of(layout, nbytes, op) if merged else PARTIAL
        for arg in op.args:
            weight += arg.weight
            if arg.depth > depth:
                depth = arg.depth
            if arg.size > _MOST_READ and isinstance(op, _READ_ALL):
                raise ShapeError(
                    f"a pass reads at most 2**48 elements, got shape {arg.shape}; check the sizes "
                    "and what broadcasts, or work on a part at a time"
                )
        if type(op) is Checkpoint:
            weight, depth = op.cell.weight, op.cell.depth
        elif placement is ON_CLIENT or not op.args:
            weight = 1
        else:
            if type(op) is Exchange:  # no formula holds two of its arguments
                weight = max(arg.weight for arg in op.args)
            if (weight := weight + own_weight(layout, op)) > MOST_WEIGHT:
                weight = _weight_counting_once(layout, op) or weight
        self.__dict__.update(
            layout=layout, dtype=dtype, op=op, shape=shape, ndim=len(shape), size=size,
            nbytes=nbytes, placement=placement, weight=weight, depth=depth + 1,
        )  # fmt: skip


def placement_of(layout: Layout, nbytes: int, op: Op | None = None) -> Placement:
    """Where the values of `op` are made. With no `op`, where stored ones lie."""
    if (type(op) is Exchange or type(op) is Merge) and op.to:
        return op.to
    if layout.axis is None and nbytes <= SMALL_BYTES:
        return ON_CLIENT
    if op is not None and not isinstance(op, Blockwise):
        for arg in () if type(op) is Tiles else op.args:
            if arg.placement is not ANYWHERE and arg.placement is not ON_CLIENT:
                break
        else:
            return ANYWHERE
    return REPLICATED if layout.axis is None else SPLIT


def fits_client(nbytes: int) -> bool:
    """Whether an array of this size would be on the client if it were replicated."""
    return placement_of(_REPLICATED, nbytes) is ON_CLIENT


def own_weight(layout: Layout, op: Op) -> int:
    """Planning recurses for whatever does not fuse, so that counts for more."""
    if type(op) is Apply:
        for arg in op.args:
            if arg.layout is not layout and arg.layout.axis is not None:
                return _UNFUSED_WEIGHT
        return 1
    if type(op) is Checkpoint:
        return int(op.cell.weight)
    return _UNFUSED_WEIGHT if op.args and type(op) is not View else 1


def _weight_counting_once(layout: Layout, op: Op) -> int | None:
    """With each shared node counted once, if that is within the bound."""
    total, seen, stack = own_weight(layout, op), set(), list(op.args)
    while stack and total <= MOST_WEIGHT:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            total += 1 if node.weight == 1 else own_weight(node.layout, node.op)
            stack.extend(node.op.args if node.weight > 1 else ())
    return total if total <= MOST_WEIGHT else None


def walk(roots: Sequence[Node]) -> Iterator[Node]:
    """Every node under `roots` once, arguments first, as far back as checkpoints."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.op.args))


def behind_views(node: Node) -> Node:
    while type(node.op) is View:
        node = node.op.args[0]
    return node


def tiles_meeting(exchange: Exchange, region: Region) -> list[tuple[Node, Region, Region]]:
    """The arguments that show in `region`, with the overlap's positions in it and in them."""
    near = slice(None)
    if (axis := exchange.joined) is not None and region[axis]:
        low, high = (
            bisect_right(exchange.regions, end, key=lambda tile: tile[axis].stop)
            for end in sorted((region[axis][0], region[axis][-1]))
        )
        near = slice(low, high + 1)
    tiles: list[tuple[Node, Region, Region]] = []
    for tile, tile_region in zip(exchange.args[near], exchange.regions[near], strict=True):
        shared = [intersection(*pair) for pair in zip(region, tile_region, strict=True)]
        positions, inside = tuple(here for here, _ in shared), tuple(there for _, there in shared)
        if region_shape(positions) == region_shape(region):
            tiles.clear()
        if all(positions):
            tiles.append((tile, positions, inside))
    return tiles
