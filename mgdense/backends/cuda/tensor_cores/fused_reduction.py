"""Reduces a product's entries while they are in the registers of the kernel that makes them."""

from __future__ import annotations

from collections.abc import Sequence

from mgdense.backends.base import Block
from mgdense.backends.cuda.binding import Bound, Plane
from mgdense.backends.cuda.device.gpu import Gpu
from mgdense.backends.cuda.elementwise import maps
from mgdense.backends.cuda.jit.codegen import PACK, THREADS, ceil_div
from mgdense.backends.cuda.jit.parameters import Pointer
from mgdense.backends.cuda.reductions.two_stage import merged, new_states, to_states
from mgdense.backends.cuda.tensor_cores import heuristics, slabs
from mgdense.backends.cuda.tensor_cores.launch import Epilogue
from mgdense.backends.cuda.tensor_cores.tensor_codegen import TILE, EpilogueType
from mgdense.expr.formula import Fused
from mgdense.expr.window import Window
from mgdense.expr.work import ReduceBlock
from mgdense.layout import Region

_WARPS = THREADS // 32


def suits(gpu: Gpu, work: ReduceBlock) -> bool:
    if len(products := work.values.products) != 1 or len(work.values.shape) != 2:
        return False
    if products[0].distance or {axis.dim for axis in products[0].axes} != {0, 1}:
        return False
    a, b = _operands(work.values)
    fills_gpu = ceil_div(a.shape[0], TILE) * ceil_div(b.shape[1], TILE) >= gpu.multiprocessors
    is_short = a.shape[1] <= heuristics.LONGEST_PART
    return fills_gpu and is_short and heuristics.suits(gpu, a, b, products[0].precision)


def _operands(values: Fused) -> tuple[Fused, Fused]:
    """The two factors, transposed if need be so that their product is oriented like `values`."""
    (product,) = values.products
    (rows, cols), inner = Window(values.shape, product.axes).region(), range(product.a.shape[1])
    a, b = product.a.part((rows, inner)), product.b.part((inner, cols))
    return (b.T, a.T) if product.axes[0].dim == 1 else (a, b)


def reduce_block(gpu: Gpu, work: ReduceBlock, blocks: Sequence[Block]) -> Block:
    """The states, as `ReduceBlock` gives them."""
    by_rows, reducers = work.axis is not None, work.reducers
    values = work.values.T if (work.axis == 0 if by_rows else work.order == "F") else work.values
    (m, n), room = values.shape, values.products[0].tile_bytes // 4
    down, across = ceil_div(m, TILE), ceil_div(n, TILE)
    parts, kept = (across, m) if by_rows else (down, across * _WARPS)
    partials = new_states(gpu, reducers, kept, parts)

    def epilogue(region: Region) -> Epilogue:
        part, (top, left) = values.part(region), (span.start for span in region)
        bound = Bound(part, blocks, plane := Plane(part.shape, "C", True), given=part.products)
        first, index = (left // TILE, top) if by_rows else (top // TILE, left // TILE * _WARPS)
        states = Pointer(partials, first * partials.strides[0] + 8 * index)
        epilogue_type = EpilogueType(
            bound.formula, bound.accesses, not plane.inner % PACK, None, reducers, by_rows
        )
        return Epilogue(epilogue_type, bound.fields | {"to": to_states(states, kept)})

    operands = slabs.Operands(gpu, *_operands(values), blocks, room, triangle=False)
    operands.multiply(range(operands.depth), epilogue)
    states = merged(gpu, reducers, partials)
    if by_rows:
        return states
    turned = maps.contiguous(gpu, Fused.reading(0, states.shape, states.dtype).T, [states], "C")
    return merged(gpu, reducers, turned.reshape(kept, -1, 1))
