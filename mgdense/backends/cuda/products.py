"""Matrix products through cuBLAS. Transposes and storage orders become flags, not copies."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mgdense.backends.base import Block
from mgdense.backends.cuda import maps, reductions
from mgdense.backends.cuda.binding import Space, ceil_div, on_device
from mgdense.backends.cuda.codegen import C_TYPES, Kernel
from mgdense.backends.cuda.cublas import Matrix
from mgdense.backends.cuda.resources import THREADS, Gpu, words
from mgdense.backends.slabbing import product_slabs
from mgdense.backends.space import addressing, natural_order
from mgdense.expr import work
from mgdense.expr.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, accumulator
from mgdense.expr.program import OPERAND, Fused, Instruction, Program, Ramp, Uniform
from mgdense.expr.reducers import Reducer
from mgdense.layout import Order, spans, whole

_SLAB_BYTES = 256 << 20
_PARTIALS_BYTES = 128 << 20
_RUN = 1 << 13
"""A longer inner dimension is added up in runs, which are merged in float64."""
_TRIANGLE_TILE = 128


def multiply(gpu: Gpu, job: work.Multiply, inputs: Sequence[Block]) -> Block:
    (m, k), (_, n) = job.a.shape, job.b.shape
    blocks = on_device(gpu, inputs)
    out = gpu.empty((m, n), job.dtype, job.order)
    if not (m and n and k):
        zeros = Fused.reading(0, (m, n), job.dtype)._replace(operands=(Uniform(job.dtype.type(0)),))
        maps.evaluate_into(gpu, out, whole((m, n)), zeros, [], job.order)
    else:
        lazy = [_in_place(operand, blocks) is None for operand in (job.a, job.b)]
        for rows, cols, inners in product_slabs(m, n, k, lazy, _SLAB_BYTES // job.a.dtype.itemsize):
            _multiply_tile(gpu, job, blocks, out, rows, cols, inners)
        if job.symmetric:
            out = _mirrored(gpu, out, job.order)
    return gpu.download(out, job.order) if job.to_host else out


def _multiply_tile(
    gpu: Gpu,
    job: work.Multiply,
    blocks: Sequence[Block],
    out: Block,
    rows: range,
    cols: range,
    inners: list[range],
) -> None:
    dtype, shape = job.a.dtype, (len(rows), len(cols))
    triangle = job.symmetric and rows == cols
    if job.symmetric and rows.start >= cols.stop:
        return
    total: Block = None
    for inner in inners:
        b, held_b = _matrix(gpu, job.b.part((inner, cols)), blocks)
        a, held_a = (b.T, None) if triangle else _matrix(gpu, job.a.part((rows, inner)), blocks)
        runs = _runs(shape, len(inner), dtype)
        if runs == 1 and len(inners) == 1 and dtype == job.dtype:
            _product(gpu, a, b, _whole(out).part(rows, cols), triangle)
            return
        partial = _summed_runs(gpu, a, b, runs, triangle)
        total = partial if total is None else _evaluated(gpu, [total, partial], accumulator(dtype))
        del held_a, held_b, partial
    maps.evaluate_into(gpu, out, (rows, cols), Fused.total([total], job.dtype), [total], job.order)


def _runs(shape: tuple[int, int], depth: int, dtype: DType) -> int:
    """How many runs to add up. A large result fills the GPU alone, and has no room for many."""
    room = _PARTIALS_BYTES // (shape[0] * shape[1] * dtype.itemsize)
    if dtype.kind != "f" or depth <= _RUN or (room < 2 and depth <= 8 * _RUN):
        return 1
    return (
        ceil_div(depth, _RUN) if room >= 2 else ceil_div(depth, 8 * _RUN) if dtype == FLOAT32 else 1
    )


def _summed_runs(gpu: Gpu, a: Matrix, b: Matrix, runs: int, triangle: bool) -> Block:
    """`a @ b` in C order. With several runs of the inner dimension, their sum in float64."""
    m, n, depth, dtype = a.rows, b.cols, a.cols, a.dtype
    length = depth if runs == 1 else ceil_div(ceil_div(depth, runs), 32) * 32
    full, rest = divmod(depth, length)
    room = max(1, _PARTIALS_BYTES // (m * n * dtype.itemsize))
    total: Block = None
    for group in spans(full + bool(rest), room):
        partials = gpu.empty((len(group), m * n), dtype)
        if triangle:
            partials.data.memset_async(0, partials.nbytes, gpu.stream)
        batches = len(group) - (group.stop > full)
        for first, count, size in ((0, batches, length), (batches, len(group) - batches, rest)):
            if count:
                start = (group.start + first) * length
                run, address = range(start, start + size), partials[first].data.ptr
                target = Matrix(address, dtype, m, n, n, 1)
                strides = (length * a.col_stride, length * b.row_stride, m * n)
                left, right = a.part(range(m), run), b.part(run, range(n))
                _product(gpu, left, right, target, triangle, count, strides)
        partial = partials.reshape(m, n) if len(group) == 1 else _sum_rows(gpu, partials, (m, n))
        total = partial if total is None else _evaluated(gpu, [total, partial], FLOAT64)
    return total


def _product(
    gpu: Gpu,
    a: Matrix,
    b: Matrix,
    out: Matrix,
    triangle: bool,
    batches: int = 1,
    strides: tuple[int, int, int] = (0, 0, 0),
) -> None:
    """Writes `a @ b` to `out`: all of it, or the tiles on and above the diagonal."""
    if out.dtype.kind != "f":
        space = Space((out.rows, out.cols), "C", packs=False)
        operands = b"".join(words(x.address, x.row_stride, x.col_stride) for x in (a, b, out))
        kernel = Kernel("integer_product", definitions=(f"typedef {C_TYPES[out.dtype]} Element;",))
        gpu.launch(
            kernel, (ceil_div(space.size, THREADS),), space.packed() + operands + words(a.cols)
        )
        return
    height = ceil_div(out.rows, 8 * _TRIANGLE_TILE) * _TRIANGLE_TILE if triangle else out.rows
    inner = range(a.cols)
    for rows in spans(out.rows, height):
        cols = range(rows.start, out.cols)
        left, right = a.part(rows, inner), b.part(inner, cols)
        gpu.cublas.gemm(left, right, out.part(rows, cols), batches=batches, strides=strides)


def _sum_rows(gpu: Gpu, partials: Block, shape: tuple[int, int]) -> Block:
    values = Fused.reading(0, partials.shape, partials.dtype)
    reducers = (Reducer("sum", partials.dtype, FLOAT64),)
    job = work.ReduceBlock(values, reducers, 0, "C", work.Finish((0,), shape), to_host=False)
    return reductions.reduce_block(gpu, job, [partials])


def _evaluated(gpu: Gpu, terms: list[Block], dtype: DType) -> Block:
    return maps.contiguous(gpu, Fused.total(terms, dtype), terms, "C")


def _mirrored(gpu: Gpu, upper: Block, order: Order) -> Block:
    """The exactly symmetric matrix with this upper triangle."""
    operands = (Ramp(0, (1, 0)), Ramp(0, (0, 1)))
    reads = [Fused.reading(number, upper.shape, upper.dtype).operands[0] for number in (0, 1)]
    dtypes = (INT64, INT64, upper.dtype, upper.dtype)
    instructions = (
        *(Instruction(OPERAND, (number,), dtype) for number, dtype in enumerate(dtypes)),
        Instruction("less_equal", (0, 1), BOOL),
        Instruction("where", (4, 2, 3), upper.dtype),
    )
    values = Fused(Program(instructions, (5,)), (*operands, *reads), upper.shape)
    return maps.contiguous(gpu, values, [upper, upper.T], order)


def _whole(block: Block) -> Matrix:
    strides = (stride // block.dtype.itemsize for stride in block.strides)
    return Matrix(block.data.ptr, block.dtype, *block.shape, *strides)


def _in_place(operand: Fused, blocks: Sequence[Block]) -> Matrix | None:
    """The operand where it lies, if cuBLAS can read it there."""
    read = operand.plain
    if read is None or isinstance(block := blocks[read.input], np.ndarray):
        return None
    offset, strides = addressing(read, block, 2)
    address = block.data.ptr + offset * block.dtype.itemsize
    matrix = Matrix(address, block.dtype, *operand.shape, *strides)
    return matrix if matrix.leading or matrix.T.leading else None


def _matrix(gpu: Gpu, operand: Fused, blocks: Sequence[Block]) -> tuple[Matrix, Block]:
    """The operand for cuBLAS, and the scratch array, if any, that must outlive the call."""
    if (matrix := _in_place(operand, blocks)) is not None:
        return matrix, None
    scratch = maps.contiguous(gpu, operand, blocks, natural_order(operand, blocks))
    return _whole(scratch), scratch
