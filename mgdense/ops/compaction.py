"""Stable selection. It runs at the call, so that the new shape is known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from mgdense.errors import BoundsError, ShapeError
from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import BOOL
from mgdense.expr.nodes import Node
from mgdense.expr.operations import Compress, Once, Select
from mgdense.layout import Layout, by_rows, resized
from mgdense.ops import views
from mgdense.ops.creation import positions
from mgdense.ops.elementwise import cast, ufunc
from mgdense.ops.reductions import reduction
from mgdense.runtime.base import Runtime


def _check_bool(mask: Node, name: str) -> None:
    if mask.dtype != BOOL:
        raise TypeError(f"{name} needs bool values, got {mask.dtype}; compare them, as in x != 0")


def check_flags(flags: Node, values: Node, name: str) -> None:
    _check_bool(flags, name)
    if flags.shape != values.shape:
        raise ShapeError(
            f"{name}: the mask has shape {flags.shape} and the array {values.shape}; "
            "it needs one entry for each element"
        )


def check_mask_length(mask: Node, array: Node, axis: int, name: str) -> None:
    _check_bool(mask, name)
    if array.ndim <= axis or mask.shape != (array.shape[axis],):
        raise BoundsError(
            f"{name}: the mask has shape {mask.shape} and the array {array.shape}; "
            f"it must be a vector with one entry for each {'column' if axis else 'row'}"
        )


def select(runtime: Runtime, flags: Node, values: Node, name: str) -> Node:
    """The flagged elements as a vector, in row-major order."""
    check_flags(flags, values, name)
    layout = by_rows(values.layout)  # row-major order runs across column blocks
    if values.ndim == 2 and layout.order == "F":
        layout = replace(layout, order="C")
    args = views.relayout(flags, layout), views.relayout(values, layout)
    run, (made,) = evaluator.evaluate(runtime, [Node(layout, values.dtype, Select(args))], "blocks")
    shape = (sum(counts := tuple(map(int, made[1::2]))),)
    return run.leaf(
        Layout(shape) if layout.axis is None else Layout(shape, 0, counts), values.dtype, made[::2]
    )


def flatnonzero(runtime: Runtime, node: Node) -> Node:
    return select(runtime, cast(node, BOOL), positions(node.layout), "flatnonzero")


def compress(
    runtime: Runtime, mask: Node, arrays: Sequence[Node], axis: int, name: str
) -> list[Node]:
    """The rows, or with `axis=1` the columns, of each array where `mask` is true."""
    for array in arrays:
        check_mask_length(mask, array, axis, name)
    # Arrays cut along the axis take the largest one's blocks, and so stay aligned afterwards.
    along = [array for array in arrays if array.layout.axis == axis]
    if along:
        parts = max(along, key=lambda array: array.nbytes).layout.parts
        arrays = [
            views.relayout(x, Layout(x.shape, axis, parts, x.layout.order)) if x in along else x
            for x in arrays
        ]
    if len(along) < len(arrays) or mask.layout.parts != arrays[0].layout.parts:
        mask = Node(mask.layout, BOOL, Once((mask,)))
    roots = [Node(x.layout, x.dtype, Compress((mask, x), axis)) for x in arrays]
    (run, outputs), results = evaluator.evaluate(runtime, roots, "blocks"), []
    for array, made in zip(arrays, outputs, strict=True):
        cut, counts = (own := array.layout).axis == axis, tuple(map(int, made[1::2]))
        shape = resized(array.shape, axis, sum(counts) if cut else counts[0])
        layout = Layout(shape, own.axis, counts if cut else own.parts, own.order)
        results.append(run.leaf(layout, array.dtype, made[::2]))
    return results


def drop_nonfinite(runtime: Runtime, arrays: Sequence[Node]) -> list[Node]:
    if any(not array.ndim or array.shape[0] != arrays[0].shape[0] for array in arrays):
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise ShapeError(f"drop_nonfinite needs arrays with the same number of rows, got {shapes}")
    masks = []
    for array in sorted(arrays, key=lambda array: -array.nbytes):
        finite = ufunc("isfinite", array)
        masks.append(reduction("all", finite, 1) if array.ndim == 2 else finite)
    return compress(
        runtime, reduce(partial(ufunc, "logical_and"), masks), arrays, 0, "drop_nonfinite"
    )
