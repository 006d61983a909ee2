"""Cuts a pass that a product feeds, so that the product's operands arrive a panel at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from mgdense.expr.nodes import Node, behind_views
from mgdense.expr.operations import Exchange, Stored, Tiles
from mgdense.expr.window import Window
from mgdense.layout import Region, replaced, whole
from mgdense.plan.lower.regions import Lowering
from mgdense.plan.variants import away


def cuts(lowering: Lowering, nodes: Sequence[Node], region: Region, slot: int) -> list[list[range]]:
    """The spans into which each dimension of `region` is cut."""
    edges, window = [{0, len(span)} for span in region], Window.onto(region)
    fusion = lowering.fusion
    if all(region) and any(x in fusion.fed and x in fusion.pieced for x in nodes):
        # Joined to other values, the product is assembled, so in no more than a panel at a time.
        most = lowering.panel_bytes // 8
        edges[0].update(range(0, len(region[0]), max(math.isqrt(most), most // len(region[-1]))))
        edges[-1].update(range(0, len(region[-1]), max(math.isqrt(most), most // len(region[0]))))
    found = (x for node in nodes if all(region) for x in _tiles_in(lowering, node, window))
    for tiles, seen in found:
        for axis, operand in enumerate(tiles.op.args):
            layout, dim = operand.layout, seen.axes[axis].dim
            part = replaced(whole(operand.shape), axis, seen.region()[axis])
            travels = layout.axis is not None and away(layout, part, slot)
            if dim is None or operand.nbytes <= lowering.panel_bytes:
                continue
            if travels or operand in lowering.fusion.pieced:
                most = max(1, lowering.panel_bytes * operand.shape[axis] // operand.nbytes)
                runs = (
                    layout.blocks_meeting(part)
                    if layout.axis == axis
                    else [(-1, range(len(part[axis])))]
                )
                for home, run in runs:
                    edges[dim].update(
                        run[:1] if home == slot and is_stored(operand) else run[::most]
                    )
    return [
        [span[start:stop] for start, stop in pairwise(sorted(ends))] or [span]
        for span, ends in zip(region, edges, strict=True)
    ]


def is_stored(operand: Node) -> bool:
    """Whether a slot reads its own block of an operand with no copy."""
    if type(op := operand.op) is Exchange and op.to:
        operand = op.args[0]
    return type(behind_views(operand).op) is Stored


def _tiles_in(lowering: Lowering, node: Node, window: Window) -> Iterator[tuple[Node, Window]]:
    stack = [(node, window)]
    while stack:
        node, window = stack.pop()
        if type(node.op) is Tiles:
            yield node, window
        elif node in lowering.fusion.fed and (kernel := lowering.fusion.kernels.get(node)):
            stack += [(read, window.through(axes)) for read, axes in kernel.reads]
        elif node in lowering.fusion.fed and len(node.op.args) == 1:
            stack.append((node.op.args[0], window))
