"""Launches the two stages of a reduction.

The grid depends on the block's shape and the GPU model alone, which is what fixes the bits.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from mgdense.backends.base import Block
from mgdense.backends.cuda.binding import Bound, Space, ceil_div, on_device
from mgdense.backends.cuda.codegen import Access, Kernel, loads_in_flight
from mgdense.backends.cuda.resources import THREADS, Gpu, words
from mgdense.backends.cuda.row_codegen import row_program
from mgdense.backends.space import reduces_outer
from mgdense.expr import work
from mgdense.expr.dtypes import INT64
from mgdense.expr.program import Program
from mgdense.expr.reducers import Reducer, Reduction

# Fills whole waves whether 1, 2, 3, 4, 6 or 8 thread blocks fit on a multiprocessor.
_BLOCKS_PER_MULTIPROCESSOR = 24
# A partial state stands for at least this many elements, which keeps scratch under 1%.
_ELEMENTS_PER_PARTIAL = 2048
# From this size on, a short axis is worth a kernel compiled for its length.
_TAILORED = 1 << 18
_ROW_ELEMENTS_PER_LANE = 8
_ROW_BLOCKS_PER_MULTIPROCESSOR = 12


class _Launch(NamedTuple):
    """A first stage, which leaves `parts` states for each of `kept` results."""

    template: str
    kept: int
    parts: int
    grid: tuple[int, ...]
    constants: str = ""
    parameters: bytes = b""


def reduce_block(gpu: Gpu, spec: work.ReduceBlock, inputs: Sequence[Block]) -> Any:
    space = Space(spec.values.shape, spec.order, packs=spec.axis is None)
    bound = Bound(spec.values, on_device(gpu, inputs), space)
    wanted = gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    if spec.axis is None:
        parts = max(1, min(wanted, space.size // _ELEMENTS_PER_PARTIAL))
        launch = _Launch("reduce_all", 1, parts, (parts,))
    else:
        along = _along_outer if reduces_outer(spec.axis, spec.order) else _along_inner
        launch = along(space, wanted, loads_in_flight(bound.accesses))
    result, destination = _destination(gpu, spec.reducers, launch.kept, spec.finish)
    if launch.kept:
        kernel = bound.kernel(launch.template, launch.constants, reducers=spec.reducers)
        if launch.parts == 1:
            kernel = kernel._replace(results=_results(spec.finish))
            gpu.launch(kernel, launch.grid, bound.parameters + destination + launch.parameters)
        else:
            partials, scratch = _destination(gpu, spec.reducers, launch.kept, None, (launch.parts,))
            gpu.launch(kernel, launch.grid, bound.parameters + scratch + launch.parameters)
            _merge(gpu, spec.reducers, spec.finish, partials, destination)
    return result


def _along_outer(space: Space, wanted: int, loads: int) -> _Launch:
    kept = space.inner
    most_parts = max(1, space.outer // _ELEMENTS_PER_PARTIAL)
    fills_gpu = ceil_div(kept, THREADS) * most_parts >= wanted // 6
    width = max(1, min(kept, THREADS if fills_gpu or space.outer < 64 else 32))
    height = min(THREADS // width, max(1, space.outer))
    line = 32 // math.gcd(width, 32)  # rows that end on a cache line
    if height > line:
        height -= height % line
    columns = max(1, min(4, 2 * loads // max(1, space.outer))) if space.size >= _TAILORED else 1
    tiles = max(1, ceil_div(kept, width * columns))
    parts, segment = _segments(space.outer, min(most_parts, wanted // tiles), height)
    constants = f"constexpr int COLUMNS = {columns}, {_batch(space, space.outer, height, loads)};"
    grid = (min(tiles, 4 * wanted), parts)
    return _Launch("reduce_outer", kept, parts, grid, constants, words(width, height, segment))


def _along_inner(space: Space, wanted: int, loads: int) -> _Launch:
    # Few enough threads to a row that each has some 8 to 16 loads to overlap.
    lanes = min(32, 1 << (max(1, ceil_div(space.inner, 16)) - 1).bit_length())
    if space.inner >= 16 * THREADS:
        lanes = THREADS
    tiles = max(1, ceil_div(space.outer, THREADS // lanes))
    parts, segment = _segments(
        space.inner, min(space.inner // (16 * THREADS), wanted // tiles), lanes
    )
    constants = f"constexpr int LANES = {lanes}, {_batch(space, space.inner, lanes, loads)};"
    grid = (min(tiles, 4 * wanted), parts)
    return _Launch("reduce_inner", space.outer, parts, grid, constants, words(segment))


def _segments(length: int, most: int, multiple: int) -> tuple[int, int]:
    """How many segments to cut `length` into, and their size."""
    size = max(1, ceil_div(ceil_div(length, max(1, most)), multiple)) * multiple
    return max(1, ceil_div(length, size)), size


def _batch(space: Space, length: int, threads: int, loads: int) -> str:
    """The constants of `fold.cuh`, where `threads` share `length` elements."""
    sure, most = length // threads, ceil_div(length, threads)
    if space.size >= _TAILORED and sure and most <= 2 * loads and length < _ELEMENTS_PER_PARTIAL:
        return f"BATCH = {most}, SURE = {sure}"
    return f"BATCH = {loads if most <= 8 * loads else 2 * loads}, SURE = 0"


def row_pass(gpu: Gpu, spec: work.RowPass, inputs: Sequence[Block]) -> Any:
    height, width = spec.values.shape
    # With no dimension taken for flat, each operand's mode says which of the two it follows.
    bound = Bound(
        spec.values, on_device(gpu, inputs), Space(spec.values.shape, "C", False, picked=0)
    )
    written = [gpu.empty((height,), dtype) for dtype in spec.written]
    lanes = min(32, 1 << (ceil_div(width, _ROW_ELEMENTS_PER_LANE) - 1).bit_length())
    wanted = gpu.multiprocessors * _ROW_BLOCKS_PER_MULTIPROCESSOR
    parts, segment = _segments(
        height, min(height // _ELEMENTS_PER_PARTIAL, wanted), THREADS // lanes
    )
    kernel = _row_kernel(
        spec.values.program, bound.accesses, spec.reducers, spec.scopes, width, lanes
    )
    states, destination = _destination(gpu, spec.reducers, width, None)
    partials, scratch = _destination(gpu, spec.reducers, width, None, (parts,))
    outputs = words(*(vector.data.ptr for vector in written))
    gpu.launch(kernel, (parts,), bound.parameters + outputs + scratch + words(segment))
    _merge(gpu, spec.reducers, None, partials, destination)
    return (states, *written) if written else states


@lru_cache(maxsize=256)
def _row_kernel(
    program: Program,
    accesses: tuple[Access, ...],
    reducers: tuple[Reducer, ...],
    scopes: tuple[work.Scope, ...],
    width: int,
    lanes: int,
) -> Kernel:
    # A second row in flight hides the first one's arithmetic, where registers allow.
    constants = (
        f"constexpr int COLUMNS = {width}, LANES = {lanes}, PREFETCH = {width <= 16 * lanes:d};"
    )
    definitions = (constants, row_program(program, accesses, reducers, scopes))
    return Kernel("row_pass", reducers=reducers, definitions=definitions)


def merge_states(gpu: Gpu, spec: work.MergeStates, inputs: Sequence[Block]) -> Any:
    kept, size = inputs[0].shape[1], inputs[0].nbytes
    partials = gpu.empty((len(inputs), *inputs[0].shape), INT64)
    for part, states in enumerate(inputs):
        gpu.copy(partials.data.ptr + part * size, states.data.ptr, size)
    result, destination = _destination(gpu, spec.reducers, kept, spec.finish)
    if kept:
        _merge(gpu, spec.reducers, spec.finish, partials, destination)
    return result


def _results(finish: work.Finish | None) -> tuple[tuple[int, Reduction], ...]:
    return tuple([result[:2] for result in finish]) if finish else ()


def _merge(
    gpu: Gpu,
    reducers: tuple[Reducer, ...],
    finish: work.Finish | None,
    partials: Block,
    destination: bytes,
) -> None:
    parts, _, kept = partials.shape
    width = min(kept, THREADS, max(4, kept // (2 * gpu.multiprocessors)))
    shape = words(width, min(THREADS // width, parts))
    parameters = words(partials.data.ptr, parts) + destination + shape
    kernel = Kernel("merge_states", reducers=reducers, results=_results(finish))
    gpu.launch(kernel, (ceil_div(kept, width),), parameters)


def _destination(
    gpu: Gpu,
    reducers: tuple[Reducer, ...],
    kept: int,
    finish: work.Finish | None,
    parts: tuple[int, ...] = (),
) -> tuple[Any, bytes]:
    """New states or finished arrays, and the `Destination` of `states.cuh` that fills them."""
    if finish is None:
        states = gpu.empty((*parts, sum(reducer.words for reducer in reducers), kept), INT64)
        return states, words(states.data.ptr, kept, 0)  # the empty `Results` takes a word
    arrays = tuple(gpu.empty(result.shape, result.reduction.dtype) for result in finish)
    pairs = zip(arrays, finish, strict=True)
    results = b"".join(struct.pack("<qd", array.data.ptr, x.parameter) for array, x in pairs)
    return arrays if len(arrays) > 1 else arrays[0], words(0, kept) + results
