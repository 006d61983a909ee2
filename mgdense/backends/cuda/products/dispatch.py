"""Sends each matrix product to the kernel that suits its shape, its type and the card."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mgdense.backends.base import Block, is_contiguous
from mgdense.backends.block_primitives.pair_kernels import distance_block
from mgdense.backends.cuda.binding import on_device
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.elementwise import maps
from mgdense.backends.cuda.products import narrow as narrow_products
from mgdense.backends.cuda.products.blas import BlasProduct
from mgdense.backends.cuda.tensor_cores import heuristics
from mgdense.backends.cuda.tensor_cores.slabs import TensorProduct
from mgdense.backends.tiling import with_epilogue
from mgdense.expr.dtypes import BOOL, INT64
from mgdense.expr.formula import OPERAND, Elements, Formula, Fused, Instruction, Ramp
from mgdense.expr.work import Multiply
from mgdense.layout import Order, whole


def multiply(gpu: Gpu, work: Multiply, inputs: Sequence[Block]) -> Block:
    if work.distance:
        return distance_block(gpu, gpu.empty, work, inputs)
    (m, k), (_, n) = work.a.shape, work.b.shape
    blocks, adds = on_device(gpu, inputs), work.start is not None
    narrow, tensor, symmetric = narrow_products.choice(gpu, work, blocks), None, work.symmetric
    if narrow is None and heuristics.suits(gpu, work.a, work.b, work.precision):
        symmetric = symmetric or (not adds and _is_weighted_gram(work.a.T, work.b))
        tensor = TensorProduct(gpu, work, blocks, symmetric)
    if work.epilogue is not None:
        if tensor is None or adds or not tensor.ends_in_registers:
            return with_epilogue(gpu, work, blocks)
        tensor.finish_into(out := gpu.empty((m, n), work.epilogue.dtype, work.order), work.epilogue)
        return out
    if narrow is not None:
        return _added_to_start(gpu, work, blocks, narrow())
    if work.start is None:
        out = gpu.empty((m, n), work.dtype, work.order)
    elif work.overwrites:
        out = blocks[work.start]
    else:
        out = maps.evaluated(gpu, Fused.reading(work.start, (m, n), work.dtype), blocks, work.order)
    if tensor is not None:
        tensor.write_into(out, adds)
    elif m and n and k:
        BlasProduct(gpu, work, blocks, out).run()
    elif m and n and not adds:
        gpu.zero(out)
    if not (symmetric and m):
        return out
    # The tensor cores have made the upper triangle of the matrix as it is stored.
    return _mirrored(gpu, out.T if tensor and work.order == "F" else out, work.order)


def _added_to_start(gpu: Gpu, work: Multiply, blocks: Sequence[Block], product: Block) -> Block:
    if work.start is None and product.dtype == work.dtype and is_contiguous(product, work.order):
        return product
    terms = [product] if work.start is None else [blocks[work.start], product]
    out = terms[0] if work.overwrites else gpu.empty(product.shape, work.dtype, work.order)
    maps.add_into(gpu, out, whole(out.shape), terms, work.order)
    return out


def _is_weighted_gram(a: Fused, b: Fused) -> bool:
    """Whether one is the other times a weight for each row, which makes `a.T @ b` symmetric."""
    if a.shape != b.shape:
        return False
    both, terms = a.beside(b), dict[Any, int]()
    numbers, by_row, factors = list[int](), dict[int, bool](), dict[int, tuple[int, ...]]()
    for name, args, dtype in both.formula.instructions:
        operand = both.operands[args[0]] if name == OPERAND else None
        inputs = () if name == OPERAND else tuple(numbers[arg] for arg in args)
        numbers.append(number := terms.setdefault((name, operand, inputs, dtype), len(terms)))
        if isinstance(operand, Elements):
            by_row[number] = all(axis.dim != 1 for axis in operand.axes)
        else:
            by_row[number] = not isinstance(operand, Ramp) and all(map(by_row.get, inputs))
        factors[number] = inputs if name == "multiply" else ()
    left, right = (numbers[output] for output in both.formula.outputs)
    return any(
        x == plain and by_row[weight]
        for plain, weighted in ((left, right), (right, left))
        for x, weight in zip(factors[weighted], factors[weighted][::-1], strict=True)
    )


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
    values = Fused(Formula(instructions, (5,)), (*operands, *reads), upper.shape)
    return maps.contiguous(gpu, values, [upper, upper.T], order)
