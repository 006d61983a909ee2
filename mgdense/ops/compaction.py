"""Stable selection. It runs at the call, so that the new shape is known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from mgdense.errors import BoundsError, ShapeError
from mgdense.expr.dtypes import BOOL
from mgdense.expr.nodes import Local, Node, Once, Op
from mgdense.layout import Layout, by_rows, resized
from mgdense.ops import evaluation, losses, views
from mgdense.ops.creation import positions
from mgdense.ops.elementwise import cast, ufunc
from mgdense.ops.reductions import reduction
from mgdense.plan import compaction
from mgdense.plan.planner import Planner
from mgdense.plan.snapshot import Snapshot
from mgdense.plan.steps import Value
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
    planner = evaluation.planner(
        runtime, snapshot := evaluation.snapshot_of(runtime, [flags, values])
    )
    ((op, counts),) = _run(
        runtime, snapshot, planner, [compaction.selected(planner, flags, values)]
    )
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
    planner = evaluation.planner(
        runtime, snapshot := evaluation.snapshot_of(runtime, [mask, *arrays])
    )
    planned = [compaction.compressed(planner, mask, array, axis) for array in arrays]
    results = []
    for array, (op, counts) in zip(arrays, _run(runtime, snapshot, planner, planned), strict=True):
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
    runtime: Runtime, snapshot: Snapshot, planner: Planner, planned: list[list[tuple[Value, Value]]]
) -> list[tuple[Op, tuple[int, ...]]]:
    """The operation that holds each array's new blocks, and their counts."""
    pairs = [pair for array in planned for pair in array]
    keep = [block for block, _ in pairs if not block.in_numpy]
    fetch = [*(block for block, _ in pairs if block.in_numpy), *(count for _, count in pairs)]
    handles, values = evaluation.run(runtime, snapshot, planner.plan(keep, fetch))
    found = dict(zip([*keep, *fetch], [*handles, *values], strict=False))
    results: list[tuple[Op, tuple[int, ...]]] = []
    for array in planned:
        blocks, on_client = [found[block] for block, _ in array], array[0][0].in_numpy
        op = Local((), blocks[0]) if on_client else evaluation.stored(runtime, snapshot, blocks)
        results.append((op, tuple(int(found[count]) for _, count in array)))
    return results
