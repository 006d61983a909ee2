"""What the distance functions share: checks of arguments and values, and panels of queries."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_args

from mgdense.eager.distances.integer_points import exact_reals
from mgdense.eager.validity import validate
from mgdense.errors import InvalidDataError, ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.distances import DistanceNotFinite, Metric
from mgdense.expr.dtypes import FLOAT32, FLOAT64, TYPES, DType
from mgdense.expr.nodes import Node
from mgdense.layout import Layout, by_rows, spans
from mgdense.ops import views
from mgdense.ops.algebra import norms
from mgdense.ops.arguments import check_choice
from mgdense.ops.conversion import strip_widening
from mgdense.ops.elementwise import Operand, as_node, cast, frexp, ufunc
from mgdense.ops.shapes import joining
from mgdense.progress import counted
from mgdense.runtime.base import Runtime

_MOST_EXPONENT = 240


def as_points(function: str, metric: Any, **operands: Operand) -> list[Node]:
    """Matrices of one width, each with whole rows in its blocks."""
    check_choice(metric, "metric", get_args(Metric))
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


def as_reals(
    runtime: Runtime, function: str, metric: Metric, nodes: list[Node], radius: float = math.inf
) -> list[Node]:
    """Real points that are the same distances apart, for any distance up to `radius`.

    For the cosine, rows whose squares would leave float64 are scaled by a power of two.
    """
    shifts = metric == "euclidean"
    nodes = exact_reals(runtime, function, nodes, may_shift=shifts, equality=shifts and radius < 1)
    nodes = [x if TYPES[x.dtype].is_real else cast(x, FLOAT64) for x in nodes]

    def scaled(node: Node) -> Node:
        exponents = frexp(norms.nrm_max(node, 1))[1]
        (most,) = evaluator.compute(runtime, [norms.nrm_max(exponents, None)])
        if most <= _MOST_EXPONENT:
            return node
        exponents = evaluator.persist(runtime, ufunc("negative", exponents))
        return ufunc("ldexp", node, views.as_column(exponents))

    return [scaled(x) if metric == "cosine" and x.dtype == FLOAT64 else x for x in nodes]


def not_finite_error(runtime: Runtime, function: str, **nodes: Node) -> InvalidDataError:
    """The error that says why a distance was not finite."""
    for name, node in nodes.items():
        if not (report := validate(runtime, node)).ok:
            return InvalidDataError(
                f"{function}: {name} holds {report}; mg.drop_nonfinite drops such rows"
            )
    return InvalidDataError(f"{function}: a distance overflows float64; scale the values down")


@contextmanager
def explain_not_finite(runtime: Runtime, function: str, **nodes: Node) -> Iterator[None]:
    try:
        yield
    except DistanceNotFinite:
        raise not_finite_error(runtime, function, **nodes) from None


def panels(runtime: Runtime, queries: Node, result_bytes: int) -> Sequence[range]:
    """Ranges of queries such that the queries fit a panel, and so do their results."""
    largest = max(queries.shape[1] * queries.dtype.itemsize, result_bytes)
    return spans(queries.shape[0], runtime.panel_bytes // largest)


def with_progress(runtime: Runtime, title: str, cuts: Sequence[range]) -> Iterator[range]:
    return counted(cuts, title, " rows", runtime.progress and len(cuts) > 1)


def persist_if_reused(runtime: Runtime, node: Node, passes: int) -> Node:
    """Stores `node` if it is read several times and there is room."""
    is_worth_it = passes > 1 and runtime.would_store(node.nbytes, 4 * runtime.panel_bytes)
    return evaluator.persist(runtime, node) if is_worth_it else node


def join_like(pieces: list[Node], like: Node) -> Node:
    """The pieces joined, with each row in the block of that row of `like`."""
    shape = (like.shape[0], *pieces[0].shape[1:])
    layout = Layout(shape, 0, like.layout.parts) if like.layout.axis == 0 else Layout(shape)
    return joining.in_layout(pieces, 0, layout) if pieces[1:] else views.relayout(pieces[0], layout)
