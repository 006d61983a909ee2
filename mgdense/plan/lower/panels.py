"""Divides a pass that reads a tiled product, so that its operands arrive a panel at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from mgdense.expr.nodes import Node
from mgdense.expr.operations import Stored, behind_views
from mgdense.expr.window import Window
from mgdense.layout import Layout, Region, positions_between, region_shape, replaced, whole
from mgdense.plan.lower.regions import Lowering


def count_remote(layout: Layout, region: Region, slot: int) -> int:
    """How many elements of `region` a slot does not hold."""
    if layout.axis is None:
        return math.prod(region_shape(region)) if slot else 0
    span, held = region[layout.axis], 0
    if slot < layout.n_blocks:
        held = len(positions_between(span, *layout.offsets[slot : slot + 2]))
    return math.prod(region_shape(replaced(region, layout.axis, span[held:])))


def is_moved(operand: Node, region: Region, slot: int) -> bool:
    """Whether a slot needs parts of a split operand from other slots, to read a region."""
    return operand.layout.axis is not None and count_remote(operand.layout, region, slot) > 0


def panel_spans(
    lowering: Lowering, nodes: Sequence[Node], region: Region, slot: int
) -> list[list[range]]:
    """The spans into which each dimension of `region` is cut."""
    edges, window = [{0, len(span)} for span in region], Window.onto(region)
    fusion = lowering.fusion
    if all(region) and any(x in fusion.tiled and x in fusion.copied for x in nodes):
        # A product that is joined to other values is copied, so at most a panel at a time.
        most = lowering.panel_bytes // 8
        edges[0].update(range(0, len(region[0]), max(math.isqrt(most), most // len(region[-1]))))
        edges[-1].update(range(0, len(region[-1]), max(math.isqrt(most), most // len(region[0]))))
    found = (x for node in nodes if all(region) for x in _tiles_in(lowering, node, window))
    for tiles, seen in found:
        for axis, operand in enumerate(tiles.op.args):
            layout, dim = operand.layout, seen.axes[axis].dim
            part = replaced(whole(operand.shape), axis, seen.region()[axis])
            if dim is None or operand.nbytes <= lowering.panel_bytes:
                continue
            if is_moved(operand, part, slot) or operand in fusion.copied:
                most = max(1, lowering.panel_bytes * operand.shape[axis] // operand.nbytes)
                runs = [(-1, range(len(part[axis])))]
                for home, run in layout.blocks_meeting(part) if layout.axis == axis else runs:
                    in_place = home == slot and is_stored(operand)
                    edges[dim].update(run[:1] if in_place else run[::most])
    return [
        [span[start:stop] for start, stop in pairwise(sorted(ends))] or [span]
        for span, ends in zip(region, edges, strict=True)
    ]


def is_stored(operand: Node) -> bool:
    """Whether a slot reads its own block of an operand with no copy."""
    if operand.op.destination:
        operand = operand.op.args[0]
    return type(behind_views(operand).op) is Stored


def _tiles_in(lowering: Lowering, node: Node, window: Window) -> Iterator[tuple[Node, Window]]:
    stack = [(node, window)]
    while stack:
        node, window = stack.pop()
        if node.op.makes_tiles:
            yield node, window
        elif node in lowering.fusion.tiled and (kernel := lowering.fusion.kernels.get(node)):
            stack += [(read, window.through(axes)) for read, axes in kernel.reads]
        elif node in lowering.fusion.tiled and len(node.op.args) == 1:
            stack.append((node.op.args[0], window))
