"""What the distance functions share: checks of arguments and values, and panels of queries."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from mgdense.eager.validity import validate
from mgdense.errors import InvalidDataError, Remedy, ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.distances import DistanceNotFinite, Metric
from mgdense.expr.dtypes import FLOAT32, FLOAT64, INT64, TYPES, DType, HostArray
from mgdense.expr.nodes import Node
from mgdense.expr.rounding import EXACT
from mgdense.layout import Layout, by_rows, spans
from mgdense.ops import views
from mgdense.ops.algebra import norms
from mgdense.ops.arguments import check_choice
from mgdense.ops.elementwise import Operand, as_node, cast, frexp, strip_widening, ufunc, where
from mgdense.ops.reductions import reduction
from mgdense.ops.shapes import joining
from mgdense.progress import counted
from mgdense.runtime.base import Runtime

_MOST_EXPONENT = 240
_LARGEST_EXACT = 2**63 - 1024
_HALF_WORD = 2**32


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


def exact_reals(
    runtime: Runtime, function: str, nodes: list[Node], may_shift: bool, equality: bool = False
) -> list[Node]:
    """Makes int64 points that float64 holds exactly and that are as far apart, or refuses.

    `may_shift` says that only differences matter, and `equality` only whether they are 0.
    """
    integers = [x for x in nodes if x.dtype == INT64 and x.size]
    ends = [reduction(name, x, 0) for x in integers for name in ("min", "max")]
    if not ends:
        return nodes
    found = np.array(evaluator.compute(runtime, ends))
    least, most = found.min(axis=0), found.max(axis=0)
    is_long = (least < -EXACT) | (most > EXACT)
    if not is_long.any():
        return nodes
    is_alone = len(integers) == len(nodes)
    if equality and is_alone:
        return [*map(_in_halves, nodes)]
    shifts = np.zeros(len(least), INT64)
    for column in np.flatnonzero(is_long) if may_shift else ():
        shifts[column] = _shift(int(least[column]), int(most[column]), is_alone)
    if shifts.any():
        nodes = [_subtract_shifts(x, shifts) for x in nodes]
    for node in nodes if not shifts[is_long].all() else ():
        if node.dtype == INT64 and node.size:
            _refuse_rounding(runtime, function, node)
    return nodes


def _shift(least: int, most: int, is_alone: bool) -> int:
    """A float64 value within 2**53 of all the integers, or else 0.

    A real operand is rounded by the shift only if it is over half the shift away from it. Then the
    integers must be much nearer than that, so that the rounding is of a large difference.
    """
    middle = min(int(float((least + most) // 2)), _LARGEST_EXACT)
    reach = max(most - middle, middle - least)
    return middle if reach <= EXACT and (is_alone or 4 * reach <= abs(middle)) else 0


def _subtract_shifts(node: Node, shifts: HostArray) -> Node:
    if node.dtype == INT64:
        return ufunc("subtract", node, shifts)
    return ufunc("subtract", cast(node, FLOAT64), shifts.astype(FLOAT64))


def _in_halves(node: Node) -> Node:
    halves = [ufunc(name, node, _HALF_WORD) for name in ("floor_divide", "remainder")]
    both = joining.concatenate(halves, 1)
    return views.relayout(both, replace(node.layout, shape=both.shape))


def _refuse_rounding(runtime: Runtime, function: str, node: Node) -> None:
    reals = cast(node, FLOAT64)
    back = cast(where(ufunc("greater", reals, float(_LARGEST_EXACT)), 0.0, reals), INT64)
    changed = ufunc("not_equal", back, node)
    is_any, first = evaluator.compute(runtime, [reduction(x, changed) for x in ("any", "argmax")])
    if is_any:
        row, column = divmod(int(first), node.shape[1])
        (values,) = evaluator.compute(runtime, [views.part(node, 0, range(row, row + 1))])
        raise InvalidDataError(
            f"{function}: column {column} holds {values[0, column]}, which float64 would round",
            "subtract an offset or use a coarser unit",
            Remedy("accept rounding with {dtype:astype('float64')}", dtype="float64"),
        )


def not_finite_error(runtime: Runtime, function: str, **nodes: Node) -> InvalidDataError:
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
    is_worth_it = passes > 1 and runtime.would_store(node.nbytes, 4 * runtime.panel_bytes)
    return evaluator.persist(runtime, node) if is_worth_it else node


def join_like(pieces: list[Node], like: Node) -> Node:
    """The pieces joined, with each row in the block of that row of `like`."""
    shape = (like.shape[0], *pieces[0].shape[1:])
    layout = Layout(shape, 0, like.layout.parts) if like.layout.axis == 0 else Layout(shape)
    return joining.in_layout(pieces, 0, layout) if pieces[1:] else views.relayout(pieces[0], layout)
