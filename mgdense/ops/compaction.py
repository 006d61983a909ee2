"""Stable selection. It runs at the call, so that the new shape is known."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import islice

from mgdense.errors import BoundsError, ShapeError
from mgdense.expr.dtypes import BOOL
from mgdense.expr.nodes import Local, Node, Once, Op
from mgdense.layout import Layout, by_rows, resized
from mgdense.ops import evaluation, losses, views
from mgdense.ops.creation import positions
from mgdense.ops.elementwise import cast, ufunc
from mgdense.ops.reductions import reduction
from mgdense.plan import compaction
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


@losses.retried
def select(runtime: Runtime, flags: Node, values: Node, name: str) -> Node:
    """The flagged elements as a vector, in row-major order."""
    check_flags(flags, values, name)
    layout = by_rows(values.layout)  # row-major order runs across column blocks
    if values.ndim == 2 and values.layout.order == "F":
        # Each is transposed once by the tiled kernel, where the scan would read it scattered.
        layout = replace(layout, order="C")
        flags, values = (Node(layout, x.dtype, Once((x,))) for x in (flags, values))
    flags, values = views.relayout(flags, layout), views.relayout(values, layout)
    ((op, counts),) = _run(runtime, compaction.flagged_elements, flags, [values])
    shape = (sum(counts),)
    return Node(
        Layout(shape) if layout.axis is None else Layout(shape, 0, counts), values.dtype, op
    )


def flatnonzero(runtime: Runtime, node: Node) -> Node:
    return select(runtime, cast(node, BOOL), positions(node.layout), "flatnonzero")


@losses.retried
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
            views.relayout(x, replace(x.layout, parts=parts)) if x in along else x for x in arrays
        ]
    if len(along) < len(arrays) or mask.layout.parts != arrays[0].layout.parts:
        mask = Node(mask.layout, BOOL, Once((mask,)))
    goal, results = compaction.masked_columns if axis else compaction.masked_rows, []
    for array, (op, counts) in zip(arrays, _run(runtime, goal, mask, arrays), strict=True):
        cut = array.layout.axis == axis
        shape = resized(array.shape, axis, sum(counts) if cut else counts[0])
        layout = replace(array.layout, shape=shape, parts=counts if cut else array.layout.parts)
        results.append(Node(layout, array.dtype, op))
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


def _run(
    runtime: Runtime, goal: evaluation.Goal, mask: Node, arrays: Sequence[Node]
) -> Iterator[tuple[Op, tuple[int, ...]]]:
    """The operation that holds each array's new blocks, and their counts."""
    snapshot = evaluation.snapshot_of(runtime, [mask, *arrays])
    kept, fetched = evaluation.run(runtime, snapshot, evaluation.planned(runtime, snapshot, goal))
    handles, values = iter(kept), iter(fetched)
    for array in arrays:
        count = array.layout.n_blocks
        op = (
            Local((), next(values))
            if array.small
            else evaluation.stored(runtime, snapshot, [*islice(handles, count)])
        )
        yield op, tuple(map(int, islice(values, count)))
