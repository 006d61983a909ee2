"""The parts of a distance computation that evaluate nothing."""

from __future__ import annotations

from dataclasses import replace

from mgdense.backends.block_primitives.searches import Nearest
from mgdense.errors import ShapeError
from mgdense.expr.dtypes import FLOAT32, FLOAT64, INT64, DType
from mgdense.expr.nodes import Node
from mgdense.layout import Layout, by_rows
from mgdense.ops import views
from mgdense.ops.conversion import strip_widening
from mgdense.ops.elementwise import Operand, as_node
from mgdense.ops.ordering.by_block import by_block, replicate
from mgdense.ops.shapes import reshaping


def as_points(function: str, **operands: Operand) -> list[Node]:
    """Matrices of one width, each with whole rows in its blocks."""
    nodes = {name: strip_widening(as_node(operand)) for name, operand in operands.items()}
    for name, node in nodes.items():
        if node.ndim != 2 or not node.shape[1]:
            hint = "; v[None] makes one point of a vector, and v[:, None] many" * (node.ndim == 1)
            raise ShapeError(
                f"{function}: {name} must be a matrix with a column or more, got shape "
                f"{node.shape}{hint}"
            )
    if len({node.shape[1] for node in nodes.values()}) > 1:
        widths = " and ".join(f"{name} has {node.shape[1]}" for name, node in nodes.items())
        raise ShapeError(f"{function} needs equally many columns, but {widths}")
    return [views.relayout(node, by_rows(node.layout)) for node in nodes.values()]


def distance_type(*nodes: Node) -> DType:
    return FLOAT64 if any(node.dtype == FLOAT64 for node in nodes) else FLOAT32


def nearest_centres(rows: Node, centres: Node, with_distances: bool) -> list[Node]:
    """Each row's nearest centre, after its float64 distance if wanted. Values must be finite."""
    rows, centres = as_points("KMeans", X=rows, centres=centres)
    dtypes = (FLOAT64, INT64) if with_distances else (INT64,)
    layout, primitive = result_layout(rows, 1), Nearest("euclidean", holds_queries=True)
    return [*map(reshaping.ravel, by_block(primitive, rows, [replicate(centres)], layout, *dtypes))]


def result_layout(queries: Node, k: int) -> Layout:
    return replace(queries.layout, shape=(queries.shape[0], k))
