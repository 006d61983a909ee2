"""An array's blocks as a picture for notebooks. It computes nothing."""

from __future__ import annotations

from html import escape
from itertools import pairwise

from mgdense.expr.nodes import Node

_LONG_SIDE, _SHORT_SIDE, _MARGIN = 160, 18, 22
_MOST_DRAWN, _MOST_LISTED = 48, 8
_LEFT = 'style="text-align:left"'
_LABEL = 'text-anchor="middle" font-size="12" fill="currentColor"'
_FILLS = ("#76b900", "#b4dc6e")


def html(node: Node, device: str, columns: tuple[str, ...] | None) -> str:
    layout = node.layout
    facts = {
        "Shape": " \N{MULTIPLICATION SIGN} ".join(f"{size:,}" for size in node.shape) or "scalar",
        "Type": f"{node.dtype}, {layout.order} order",
        "Bytes": f"{node.nbytes:,}",
        "Partition": layout.partition,
        "Parts": _listed([f"{size:,}" for size in layout.parts]),
        "Columns": _listed(list(columns or ())),
        "Device": device,
    }
    rows = "".join(
        f"<tr><th {_LEFT}>{name}</th><td {_LEFT}>{escape(text)}</td></tr>"
        for name, text in facts.items()
        if text
    )
    table = f"<table><caption {_LEFT}>mgdense.Array</caption>{rows}</table>"
    picture = _picture(node) if node.ndim else ""
    return f'<div style="display:flex;gap:2em;align-items:center">{table}{picture}</div>'


def _listed(items: list[str]) -> str:
    more = f"; ... ({len(items):,} in all)" if len(items) > _MOST_LISTED else ""
    return "; ".join(items[:_MOST_LISTED]) + more


def _picture(node: Node) -> str:
    layout, shape = node.layout, (*node.shape, 1, 1)[:2]
    # By the fourth root, or a tall matrix would be a line.
    sides = [max(_SHORT_SIDE, _LONG_SIDE * (size / max(*shape, 1)) ** 0.25) for size in shape]
    axis, edges = layout.axis or 0, layout.offsets if layout.parts else (0, shape[0])
    edges = (*edges[: -1 : -(-layout.n_blocks // _MOST_DRAWN)], edges[-1])
    marks = []
    for number, (start, stop) in enumerate(pairwise(edges)):
        corner, size, scale = [0.0, 0.0], list(sides), sides[axis] / max(shape[axis], 1)
        corner[axis], size[axis] = start * scale, (stop - start) * scale
        marks.append(
            f'<rect y="{corner[0] + 1:.1f}" x="{corner[1] + 1:.1f}" height="{size[0]:.1f}" '
            f'width="{size[1]:.1f}" fill="{_FILLS[number % 2]}" stroke="#345200"/>'
        )
    height, width = sides
    places = (
        f"translate({width + 8:.0f},{height / 2:.0f}) rotate(90)",
        f"translate({width / 2:.0f},{height + 16:.0f})",
    )
    marks += [
        f'<text transform="{place}" {_LABEL}>{size:,}</text>'
        for place, size in zip(places, node.shape, strict=False)
    ]
    return (
        f'<svg width="{width + _MARGIN:.0f}" height="{height + _MARGIN:.0f}" overflow="visible" '
        f'role="img" aria-label="blocks">{"".join(marks)}</svg>'
    )
