"""Launches a pass by rows, alone or between the products with a wider matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mgdense.backends.base import Block
from mgdense.backends.cuda.binding import Bound, Plane, on_device
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.jit.codegen import THREADS, ceil_div
from mgdense.backends.cuda.jit.parameters import Fields, Pointer
from mgdense.backends.cuda.reductions import two_stage
from mgdense.backends.cuda.reductions.row_codegen import row_kernel, shared_bytes, thin_kernel
from mgdense.backends.cuda.reductions.two_stage import merge_partials, new_states, to_states
from mgdense.expr import work
from mgdense.expr.dtypes import FLOAT64, INT64
from mgdense.expr.formula import Fused
from mgdense.expr.reducers import Reducer
from mgdense.expr.window import Window
from mgdense.layout import power_at_least, whole
from mgdense.reducers import Back, find

_PER_LANE = 8
_MOST_PER_LANE = 32
_BLOCKS_PER_MULTIPROCESSOR = 12
# A thread block's states stand for this many rows, or for the least if the GPU would else idle.
_ROWS_PER_PARTIAL, _LEAST_ROWS_PER_PARTIAL = 512, 32
_LONGEST_RUN = 1 << 13  # of rows that a thread block adds up in their own type
_STAGED_BYTES, _PARTIALS_BYTES = 64 << 10, 128 << 20


def row_pass(gpu: Gpu, spec: work.RowPass, inputs: Sequence[Block]) -> Any:
    blocks = on_device(gpu, inputs)
    written = [gpu.empty(spec.values.shape[:1], dtype) for dtype in spec.written]
    outputs = {f"out{number}": vector for number, vector in enumerate(written)}
    launch = _alone if spec.matrix is None else _between_products
    states = launch(gpu, spec, blocks, outputs)
    return (states, *written) if written else states


def _alone(gpu: Gpu, spec: work.RowPass, blocks: Sequence[Block], outputs: Fields) -> Block:
    (height, width), formula = spec.values.shape, spec.values.formula
    span = two_stage.load_span(formula, Plane(spec.values.shape, "C", packs=False))
    bound = Bound(spec.values, blocks, Plane(spec.values.shape, "C", packs=span > 1))
    if width <= 32 * _MOST_PER_LANE:
        lanes = min(32, power_at_least(ceil_div(width, _PER_LANE * (2 if span > 1 else 1))))
    else:
        lanes = min(THREADS, power_at_least(ceil_div(width, 2 * _PER_LANE)))
    parts, segment = two_stage.segments(height, _parts(gpu, height), THREADS // lanes)
    kernel = row_kernel((formula, bound.accesses), spec.reducers, spec.scopes, width, lanes, span)
    partials = new_states(gpu, spec.reducers, width, parts)
    bound.fields["formula"] |= outputs
    gpu.launch(kernel, parts, **bound.fields, to=to_states(partials, width), segment=segment)
    return two_stage.merged_states(gpu, spec.reducers, partials)


def _parts(gpu: Gpu, height: int) -> int:
    """Whole waves, where few of them fit."""
    wave = 2 * gpu.multiprocessors
    if height < wave * _ROWS_PER_PARTIAL:
        return min(wave, height // _LEAST_ROWS_PER_PARTIAL)
    most = gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    return min(most, height // _ROWS_PER_PARTIAL // wave * wave)


def fuses_forward(gpu: Gpu, spec: work.RowPass) -> bool:
    """Whether the pass reads just one product, that of its own matrix, and there is room for it."""
    if spec.matrix is None or len(products := spec.values.products) != 1:
        return False
    (product,) = products
    if product.distance:
        return False
    is_whole = product.axes == Window.onto(whole(spec.values.shape)).axes
    fits = _staged_rows(gpu, spec, forward=True) is not None
    return is_whole and product.a == spec.matrix and not product.b.products and fits


def _staged_rows(gpu: Gpu, spec: work.RowPass, forward: bool) -> int | None:
    assert spec.matrix is not None
    (_, width), columns, dtype = spec.matrix.shape, spec.values.shape[1], spec.matrix.dtype
    merging = 8 * THREADS * sum(reducer.words for reducer in spec.reducers[:-1])
    for rows in (128, 64, 32, 16, 8, 4, 2):
        suits = rows * width * dtype.itemsize <= _STAGED_BYTES and rows * columns <= 8 * THREADS
        if (
            suits
            and shared_bytes(rows, width, columns, dtype, forward) + merging <= gpu.shared_bytes
        ):
            return rows
    return None


def _between_products(
    gpu: Gpu, spec: work.RowPass, blocks: Sequence[Block], outputs: Fields
) -> Block:
    matrix, values, reducers = spec.matrix, spec.values, spec.reducers[:-1]
    assert matrix is not None
    (height, width), columns = matrix.shape, values.shape[1]
    weights = [_bound(product.b, blocks, packs=False) for product in values.products]
    rows = _staged_rows(gpu, spec, bool(weights))
    assert rows is not None
    wide = _bound(matrix, blocks, packs=True)
    thin = Bound(values, blocks, Plane(values.shape, "C", packs=False), given=values.products)
    kernel = thin_kernel(
        tuple((x.formula, x.accesses) for x in (wide, *weights, thin)),
        *(spec.reducers, spec.scopes, rows, width, columns, matrix.dtype),
    )
    wanted = max(_parts(gpu, height), height // _LONGEST_RUN)
    parts, segment = two_stage.segments(
        height, min(wanted, _PARTIALS_BYTES // (8 * width * columns)), rows
    )
    partials = new_states(gpu, reducers, columns, parts)
    sums = gpu.empty((parts, 1, width * columns), INT64)
    fields = wide.named("wide", "matrix")
    if weights:
        fields |= weights[0].named("small", "weights")
    thin.fields["formula"] |= outputs
    fields |= thin.fields | ({"to": to_states(partials, columns)} if reducers else {})
    gpu.launch(kernel, parts, **fields, partials=sums, segment=segment)
    return _merged(gpu, spec.reducers, partials, sums)


def _merged(gpu: Gpu, reducers: tuple[Reducer, ...], partials: Block, sums: Block) -> Block:
    """The states of a pass with a product back, whose `sums` are too many for one thread."""
    (_, own, columns), (*others, back) = partials.shape, reducers
    states = gpu.empty((own + back.words, columns), INT64)
    if others:
        merge_partials(gpu, tuple(others), partials, to_states(states, columns))
    rest = to_states(Pointer(states, 8 * own * columns), sums.shape[2])
    merge_partials(gpu, (find("sum", FLOAT64, FLOAT64).reducer,), sums, rest)
    return states


def merge_states(gpu: Gpu, spec: work.MergeStates, inputs: Sequence[Block]) -> Any:
    if type(back := spec.reducers[-1]) is not Back:
        return two_stage.merge_states(gpu, spec, inputs)
    own, columns = len(inputs[0]) - back.words, inputs[0].shape[1]
    partials = two_stage.stacked(gpu, [states[:own] for states in inputs])
    sums = two_stage.stacked(gpu, [states[own:] for states in inputs])
    return _merged(gpu, spec.reducers, partials, sums.reshape(-1, 1, back.words * columns))


def _bound(values: Fused, blocks: Sequence[Block], packs: bool) -> Bound:
    return Bound(values, blocks, Plane(values.shape, "C", packs))
