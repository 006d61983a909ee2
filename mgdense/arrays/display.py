"""An array as text, and as HTML for notebooks. Of a large one, only the corners are evaluated."""

from __future__ import annotations

from html import escape
from itertools import pairwise

import numpy as np

from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import HostArray
from mgdense.expr.nodes import Node
from mgdense.expr.operations import Local, Stored, behind_views
from mgdense.ops import views
from mgdense.ops.algebra import products
from mgdense.ops.shapes import joining
from mgdense.primitives.products.operations import Product
from mgdense.runtime.base import Runtime

_LONG_SIDE, _SHORT_SIDE, _MARGIN = 160, 18, 22
_MOST_DRAWN, _MOST_LISTED, _EDGE = 48, 8, 3
_GAP = "\N{HORIZONTAL ELLIPSIS}"
_LEFT = 'style="text-align:left"'
_LABEL = 'text-anchor="middle" font-size="12" fill="currentColor"'
_FILLS = ("#76b900", "#b4dc6e")


def text(runtime: Runtime, node: Node) -> str:
    """The text that NumPy would print, from the values that it would show."""
    options = np.get_printoptions()
    if node.size <= options["threshold"]:
        return str(evaluator.compute(runtime, [node])[0])
    return np.array2string(_corner_values(runtime, node, options["edgeitems"]), threshold=0)


def _corner_values(runtime: Runtime, node: Node, edge: int) -> HostArray:
    if isinstance(op := node.op, Product) and not op.distance:
        node = products.matmul(_ends(op.args[0], 0, edge), _ends(op.args[1], 1, edge), op.precision)
    else:
        for axis in range(node.ndim):
            node = _ends(node, axis, edge)
    return evaluator.compute(runtime, [node])[0]


def _ends(node: Node, axis: int, edge: int) -> Node:
    """The first and last `edge` along an axis, and one between for NumPy to print as "..."."""
    if (length := node.shape[axis]) <= 2 * edge:
        return node
    ends = (range(edge + 1), range(length - edge, length))
    return joining.concatenate([views.part(node, axis, end) for end in ends], axis)


def html(runtime: Runtime, node: Node, columns: tuple[str, ...] | None) -> str:
    layout = node.layout
    facts = {
        "Shape": " \N{MULTIPLICATION SIGN} ".join(f"{size:,}" for size in node.shape) or "scalar",
        "Type": f"{node.dtype}, {layout.order} order",
        "Bytes": f"{node.nbytes:,}",
        "Partition": layout.partition,
        "Parts": _listed([f"{size:,}" for size in layout.parts]),
        "Columns": _listed(list(columns or ())),
        "Device": runtime.device,
    }
    rows = "".join(
        f"<tr><th {_LEFT}>{name}</th><td {_LEFT}>{escape(text)}</td></tr>"
        for name, text in facts.items()
        if text
    )
    table = f"<table><caption {_LEFT}>mgdense.Array</caption>{rows}</table>"
    picture = _picture(node) if node.ndim else ""
    parts = table + picture + _values(runtime, node, columns)
    return f'<div style="display:flex;flex-wrap:wrap;gap:2em;align-items:center">{parts}</div>'


def _values(runtime: Runtime, node: Node, columns: tuple[str, ...] | None) -> str:
    if not (node.fits_client or type(behind_views(node).op) in (Stored, Local)):
        return "<p>Not computed yet. <code>print(X)</code> shows the corner values.</p>"
    try:
        values = _corner_values(runtime, node, _EDGE)
    except Exception as error:  # the facts are still worth showing
        return f"<p>No values: {escape(f'{type(error).__name__}: {error}')}</p>"
    if not node.ndim:
        return f"<p>{values}</p>"
    rows, across = (_shown(size) for size in (*node.shape, 1)[:2])
    heads = [_GAP if j is None else columns[j] if columns else str(j) for j in across]
    lines = ["".join(f"<th>{escape(x)}</th>" for x in ("", *heads))] * (node.ndim == 2)
    for i, found in zip(rows, values.reshape(len(rows), len(across)), strict=True):
        texts = (_GAP if None in (i, j) else _cell(x) for j, x in zip(across, found, strict=True))
        cells = "".join(f"<td>{text}</td>" for text in texts)
        lines.append(f"<th>{_GAP if i is None else f'{i:,}'}</th>{cells}")
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _shown(size: int) -> list[int | None]:
    """The positions along one axis, with None for those that are left out."""
    if size <= 2 * _EDGE + 1:
        return [*range(size)]
    return [*range(_EDGE), None, *range(size - _EDGE, size)]


def _cell(value: np.generic) -> str:
    return str(value) if value.dtype.kind in "bi" else f"{float(value):.6g}"


def _listed(items: list[str]) -> str:
    more = f"; ... ({len(items):,} in all)" if len(items) > _MOST_LISTED else ""
    return "; ".join(items[:_MOST_LISTED]) + more


def _picture(node: Node) -> str:
    layout, shape = node.layout, (*node.shape, 1, 1)[:2]
    # Sides scale by the fourth root, since a tall matrix would otherwise be drawn as a line.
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
