"""Stable selection. It runs at the call, so that the new shape is known.

If the selected part of a file is too large to store, it is only counted, and stays lazy.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from mgdense.evaluation import evaluator
from mgdense.expr.dtypes import BOOL
from mgdense.expr.nodes import Node
from mgdense.layout import Layout, by_rows, resized
from mgdense.ops import views
from mgdense.ops.arguments import check_same_rows
from mgdense.ops.creation import positions
from mgdense.ops.elementwise import cast, ufunc
from mgdense.ops.indexing.keys import check_flags, check_mask_length
from mgdense.ops.leaves import reads_files
from mgdense.ops.reductions import reduction
from mgdense.primitives.blocks import Materialize
from mgdense.primitives.compaction import Compress, CountFlags, Filtered
from mgdense.runtime.base import Runtime


def select(runtime: Runtime, flags: Node, values: Node, name: str) -> Node:
    """The flagged elements as a vector, in row-major order."""
    check_flags(flags, values, name)
    flags = evaluator.stable_mask(runtime, flags)
    layout = by_rows(values.layout)  # row-major order runs across column blocks
    if values.ndim == 2 and layout.order == "F":
        layout = replace(layout, order="C")
    flags, values = views.relayout(flags, layout), views.relayout(values, layout)
    if _may_overflow(runtime, [Compress.of(flags, values, None)]):
        return _compact_lazily(runtime, flags, [values], None)[0]
    return _compact(runtime, flags, [values], None)[0]


def flatnonzero(runtime: Runtime, node: Node) -> Node:
    return select(runtime, cast(node, BOOL), positions(node.layout), "flatnonzero")


def compress(
    runtime: Runtime, mask: Node, arrays: Sequence[Node], axis: int, name: str
) -> list[Node]:
    """The rows, or with `axis=1` the columns, of each array where `mask` is true."""
    for array in arrays:
        check_mask_length(mask, array, axis, name)
    mask = evaluator.stable_mask(runtime, mask)
    # Arrays cut along the axis take the largest one's blocks, and so stay aligned afterwards.
    along = [array for array in arrays if array.layout.axis == axis]
    parts = mask.shape
    if along:
        parts = max(along, key=lambda array: array.nbytes).layout.parts
        arrays = [
            views.relayout(x, Layout(x.shape, axis, parts, x.layout.order)) if x in along else x
            for x in arrays
        ]
    if _may_overflow(runtime, arrays):
        # The mask is stored, so that no later pass has to work it out again.
        mask = evaluator.persist(runtime, views.relayout(mask, Layout(mask.shape, 0, parts)))
        return _compact_lazily(runtime, mask, arrays, axis)
    if len(along) < len(arrays) or mask.layout.parts != arrays[0].layout.parts:
        mask = Materialize.like(mask)
    return _compact(runtime, mask, arrays, axis)


def _compact(runtime: Runtime, mask: Node, arrays: Sequence[Node], axis: int | None) -> list[Node]:
    """Stores what `mask` flags along `axis` of each array, or with no axis the flagged elements."""
    roots = [Compress.of(mask, x, axis) for x in arrays]
    run, outputs = evaluator.evaluate(runtime, roots, "blocks")
    results = []
    for array, made in zip(arrays, outputs, strict=True):
        counts = made[1::2] if axis in (None, array.layout.axis) else made[1:2]
        results.append(run.leaf(_result_layout(array.layout, axis, counts), array.dtype, made[::2]))
    return results


def _compact_lazily(
    runtime: Runtime, mask: Node, arrays: Sequence[Node], axis: int | None
) -> list[Node]:
    """As `_compact`, but it counts the flags first, and stores the results only if they fit."""
    counts = evaluator.blocks(runtime, CountFlags.like(mask, None))
    results = [
        Node(_result_layout(x.layout, axis, counts), x.dtype, Filtered((mask, x), axis))
        for x in arrays
    ]
    if not _has_room(runtime, results, arrays):
        return results
    run, outputs = evaluator.evaluate(runtime, results, "blocks")
    return run.leaves(results, outputs)


def _result_layout(source: Layout, axis: int | None, counts: Sequence[int]) -> Layout:
    total = sum(counts := tuple(map(int, counts)))
    if axis is None:
        return Layout((total,)) if source.axis is None else Layout((total,), 0, counts)
    parts = counts if source.axis == axis else source.parts
    return Layout(resized(source.shape, axis, total), source.axis, parts, source.order)


def _may_overflow(runtime: Runtime, arrays: Sequence[Node]) -> bool:
    return any(map(reads_files, arrays)) and not _has_room(runtime, arrays, arrays)


def _has_room(runtime: Runtime, results: Sequence[Node], sources: Sequence[Node]) -> bool:
    """Whether the results fit in memory together with one block of each source."""
    scratch = sum(x.nbytes // x.layout.n_blocks for x in sources)
    return runtime.would_store(sum(x.nbytes for x in results), scratch)


def drop_nonfinite(runtime: Runtime, arrays: Sequence[Node]) -> list[Node]:
    check_same_rows(arrays, "drop_nonfinite")
    masks = []
    for array in sorted(arrays, key=lambda array: -array.nbytes):
        finite = ufunc("isfinite", array)
        masks.append(reduction("all", finite, 1) if array.ndim == 2 else finite)
    mask = reduce(partial(ufunc, "logical_and"), masks)
    return compress(runtime, mask, arrays, 0, "drop_nonfinite")
