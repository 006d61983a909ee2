"""Launches the two stages of a reduction.

The grid depends on the block's shape and the GPU model alone, which is what fixes the bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mgdense.backends.base import Block
from mgdense.backends.cuda.binding import Bound, Plane, Space, on_device
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.jit.codegen import PACK, THREADS, Kernel, ceil_div, loads_in_flight
from mgdense.backends.cuda.jit.parameters import Fields, Pointer
from mgdense.backends.space import reduces_outer
from mgdense.expr import work
from mgdense.expr.dtypes import FLOAT64, INT64
from mgdense.expr.formula import OPERAND, Formula, Fused
from mgdense.expr.reducers import Reducer, Reduction
from mgdense.layout import Shape, power_at_least
from mgdense.reducers import find

# Fills whole waves whether 1, 2, 3, 4, 6 or 8 thread blocks fit on a multiprocessor.
_BLOCKS_PER_MULTIPROCESSOR = 24
# A partial state stands for at least this many elements, which keeps scratch under 1%.
_ELEMENTS_PER_PARTIAL = 2048
# From this size on, a short axis is worth a kernel compiled for its length.
_TAILORED = 1 << 18
# To merge this many, more thread blocks gain more than whole sectors do.
_MANY_PARTS = 1 << 13


class _Launch(NamedTuple):
    """A first stage, which leaves `parts` states for each of `kept` results."""

    template: str
    kept: int
    parts: int
    grid: int | tuple[int, int]
    constants: str
    fields: Fields


def reduce_block(gpu: Gpu, spec: work.ReduceBlock, inputs: Sequence[Block]) -> Any:
    space = Space(spec.values.shape, spec.order, packs=spec.axis is None)
    span = 1 if spec.axis is None else load_span(spec.values.formula, space)
    if span > 1:
        space = Plane(spec.values.shape, spec.order, packs=True)
    bound = Bound(spec.values, on_device(gpu, inputs), space)
    wanted = gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    if spec.axis is None:
        parts = max(1, min(wanted, space.size // _ELEMENTS_PER_PARTIAL))
        launch = _Launch("reduce_all", 1, parts, parts, "", {})
    else:
        along = _along_outer if reduces_outer(spec.axis, spec.order) else _along_inner
        launch = along(space, wanted, loads_in_flight(bound.accesses), span)
    result, destination = _new_results(gpu, spec.reducers, launch.kept, spec.finish)
    if not launch.kept:
        return result
    kernel = bound.kernel(launch.template, launch.constants, reducers=spec.reducers)
    if launch.parts == 1:
        kernel = kernel._replace(results=_results(spec.finish))
        gpu.launch(kernel, launch.grid, **bound.fields, to=destination, **launch.fields)
    else:
        partials = new_states(gpu, spec.reducers, launch.kept, launch.parts)
        scratch = to_states(partials, launch.kept)
        gpu.launch(kernel, launch.grid, **bound.fields, to=scratch, **launch.fields)
        merge_partials(gpu, spec.reducers, partials, destination, spec.finish)
    return result


def load_span(formula: Formula, space: Space) -> int:
    """How many neighbouring elements a thread takes: a pack, where some have two bytes."""
    has_halves = any(x.name == OPERAND and x.dtype.itemsize == 2 for x in formula.instructions)
    return PACK if has_halves and space.inner and not space.inner % PACK else 1


def _along_outer(space: Space, wanted: int, loads: int, span: int) -> _Launch:
    across = space.inner // span
    most_parts = max(1, space.outer // _ELEMENTS_PER_PARTIAL)
    fills_gpu = ceil_div(across, THREADS) * most_parts >= wanted // 6
    width = max(1, min(across, THREADS if fills_gpu or space.outer < 64 else 32))
    height = min(THREADS // width, max(1, space.outer))
    line = 32 // math.gcd(width, 32)  # rows that end on a cache line
    if height > line:
        height -= height % line
    columns = span
    if span == 1 and space.size >= _TAILORED:
        columns = max(1, min(4, 2 * loads // max(1, space.outer)))
    tiles = max(1, ceil_div(space.inner, width * columns))
    parts, segment = segments(space.outer, min(most_parts, wanted // tiles), height)
    batch = _batch(space, space.outer, height, loads, span)
    constants, grid = (
        f"constexpr int COLUMNS = {columns}, {batch};",
        (min(tiles, 4 * wanted), parts),
    )
    fields = {"width": width, "height": height, "segment": segment}
    return _Launch("reduce_outer", space.inner, parts, grid, constants, fields)


def _along_inner(space: Space, wanted: int, loads: int, span: int) -> _Launch:
    # Few enough threads to a row that each has 8 to 16 loads to overlap, or half as many packs.
    length, each = space.inner // span, 16 if span == 1 else 8
    lanes = min(32, power_at_least(ceil_div(length, each)))
    if length >= 16 * THREADS:
        lanes = THREADS
    tiles = max(1, ceil_div(space.outer, THREADS // lanes))
    parts, segment = segments(length, min(length // (16 * THREADS), wanted // tiles), lanes)
    constants = f"constexpr int LANES = {lanes}, {_batch(space, length, lanes, loads, span)};"
    grid = (min(tiles, 4 * wanted), parts)
    return _Launch("reduce_inner", space.outer, parts, grid, constants, {"segment": segment})


def segments(length: int, most: int, multiple: int) -> tuple[int, int]:
    """How many segments to cut `length` into, and their size."""
    size = max(1, ceil_div(ceil_div(length, max(1, most)), multiple)) * multiple
    return max(1, ceil_div(length, size)), size


def _batch(space: Space, length: int, threads: int, loads: int, span: int) -> str:
    """The constants of `fold.cuh`, where `threads` share `length` loads."""
    sure, most = length // threads, ceil_div(length, threads)
    if span > 1:
        return f"BATCH = {loads}, SURE = 0, SPAN = {span}"
    if space.size >= _TAILORED and sure and most <= 2 * loads and length < _ELEMENTS_PER_PARTIAL:
        return f"BATCH = {most}, SURE = {sure}, SPAN = 1"
    return f"BATCH = {loads if most <= 8 * loads else 2 * loads}, SURE = 0, SPAN = 1"


def sum_rows(gpu: Gpu, partials: Block, shape: Shape) -> Block:
    """In float64, unless there is only one."""
    if len(partials) == 1:
        return partials.reshape(shape)
    values = Fused.reading(0, partials.shape, partials.dtype)
    total = find("sum", partials.dtype, FLOAT64)
    spec = work.ReduceBlock(values, (total.reducer,), 0, "C", (work.Result(0, total, 0, shape),))
    return reduce_block(gpu, spec, [partials])


def merge_states(gpu: Gpu, spec: work.MergeStates, inputs: Sequence[Block]) -> Any:
    kept, partials = inputs[0].shape[1], stacked(gpu, inputs)
    result, destination = _new_results(gpu, spec.reducers, kept, spec.finish)
    if kept:
        merge_partials(gpu, spec.reducers, partials, destination, spec.finish)
    return result


def stacked(gpu: Gpu, states: Sequence[Block]) -> Block:
    partials, size = gpu.empty((len(states), *states[0].shape), INT64), states[0].nbytes
    for part, each in enumerate(states):
        gpu.copy_block(Pointer(partials, part * size), each)
    return partials


def _results(finish: work.Finish | None) -> tuple[tuple[int, Reduction], ...]:
    return tuple([result[:2] for result in finish]) if finish else ()


def merge_partials(
    gpu: Gpu,
    reducers: tuple[Reducer, ...],
    partials: Block,
    to: Fields,
    finish: work.Finish | None = None,
) -> None:
    parts, _, kept = partials.shape
    least = 4 if parts < _MANY_PARTS else 1
    width = min(kept, THREADS, max(least, kept // (2 * gpu.multiprocessors)))
    kernel = Kernel("merge_states", reducers=reducers, results=_results(finish))
    grid, height = ceil_div(kept, width), min(THREADS // width, parts)
    gpu.launch(kernel, grid, partials=partials, parts=parts, to=to, width=width, height=height)


def merged_states(gpu: Gpu, reducers: tuple[Reducer, ...], partials: Block) -> Block:
    states = new_states(gpu, reducers, kept := partials.shape[2])
    merge_partials(gpu, reducers, partials, to_states(states, kept))
    return states


def new_states(gpu: Gpu, reducers: tuple[Reducer, ...], kept: int, *parts: int) -> Block:
    return gpu.empty((*parts, sum(reducer.words for reducer in reducers), kept), INT64)


def to_states(states: Block | Pointer, kept: int) -> Fields:
    """The `Destination` of `states.cuh` that fills these states."""
    return {"states": states, "kept": kept, "results": {}}


def _new_results(
    gpu: Gpu, reducers: tuple[Reducer, ...], kept: int, finish: work.Finish | None
) -> tuple[Any, Fields]:
    """New states or finished arrays, and the `Destination` that fills them."""
    if finish is None:
        return (states := new_states(gpu, reducers, kept)), to_states(states, kept)
    arrays, results = tuple(gpu.empty(x.shape, x.reduction.dtype) for x in finish), {}
    for number, array in enumerate(arrays):
        results |= {f"out{number}": array, f"given{number}": float(finish[number].parameter)}
    destination = {"states": None, "kept": kept, "results": results}
    return arrays if len(arrays) > 1 else arrays[0], destination
