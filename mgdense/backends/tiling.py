"""Feeds a product to a pass tile by tile, through either back end's own handlers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mgdense.expr import work
from mgdense.expr.program import Elements, Fused, Multiplied
from mgdense.expr.window import Window
from mgdense.layout import Box, Order, Shape, flipped, slabs, spans

_ASPECT = 16  # a tile is this much longer along the reduced axis, which leaves fewer states


def handler_for(spec: work.Work) -> Callable[..., Any] | None:
    if type(spec) is work.ReduceBlock and spec.values.products:
        return _reduce
    if type(spec) is work.Select and (spec.flags.products or spec.values.products):
        return _select
    return None


def with_products(
    backend: Any, programs: Sequence[Fused], inputs: Sequence[Any], order: Order
) -> tuple[Sequence[Fused], Sequence[Any]]:
    """Makes what the programs read of their products, as further inputs."""
    if not any(program.products for program in programs):
        return programs, inputs
    blocks, numbers = list(inputs), dict[Any, int]()

    def made(product: Multiplied, shape: Shape) -> Elements:
        window, inner = Window(shape, product.axes), range(product.a.shape[1])
        if (key := (product.a, product.b, window.box())) not in numbers:
            rows, cols = window.box()
            a, b = product.a.part((rows, inner)), product.b.part((inner, cols))
            own = flipped(order) if product.axes[0].dim == 1 else order
            spec = work.Multiply(
                a, b, None, a.dtype, own, False, product.precision, product.tile_bytes // 4
            )
            numbers[key] = len(blocks)
            blocks.append(backend.run(spec, inputs))
        return Elements(numbers[key], window.within_box())

    return [
        program._replace(
            operands=tuple(
                made(x, program.shape) if isinstance(x, Multiplied) else x for x in program.operands
            )
        )
        for program in programs
    ], blocks


def _tile_size(*programs: Fused) -> int:
    """How many elements a tile may have, so that those of all the products fit together."""
    products = {product for program in programs for product in program.products}
    nbytes = min(product.tile_bytes for product in products)
    return 1 << (max(1, nbytes // sum(x.a.dtype.itemsize for x in products)).bit_length() - 1)


def _reduce(backend: Any, spec: work.ReduceBlock, inputs: Sequence[Any]) -> Any:
    inputs, most, shape = backend.resident(inputs), _tile_size(spec.values), spec.values.shape
    merge = work.MergeStates(spec.reducers, None)

    def states(tile: Box) -> Any:
        (values,), blocks = with_products(backend, [spec.values.part(tile)], inputs, spec.order)
        return backend.run(replace(spec, values=values, finish=None), blocks)

    def folded(tiles: Sequence[Box]) -> Any:
        total = states(tiles[0])
        for tile in tiles[1:]:
            total = backend.run(merge, [total, states(tile)])
        return total

    if len(shape) < 2:
        total = folded([(span,) for span in spans(shape[0], most)] if shape else [()])
    else:
        axis = int(spec.order == "C") if spec.axis is None else spec.axis
        across = 1 << max(0, (most // _ASPECT).bit_length() // 2)
        kept = min(shape[1 - axis], max(across, most // shape[axis]))
        grid = [
            [(strip, part) if axis else (part, strip) for part in spans(shape[axis], most // kept)]
            for strip in spans(shape[1 - axis], kept)
        ]
        if spec.axis is None:
            total = folded([tile for strip in grid for tile in strip])
        else:
            total = _joined(backend, [*map(folded, grid)])
    return backend.run(replace(merge, finish=spec.finish), [total]) if spec.finish else total


def _select(backend: Any, spec: work.Select, inputs: Sequence[Any]) -> Any:
    inputs, kept = backend.resident(inputs), []
    for slab in slabs(spec.values.shape, "C", _tile_size(spec.flags, spec.values)):
        parts = [spec.flags.part(slab), spec.values.part(slab)]
        programs, blocks = with_products(backend, parts, inputs, "C")
        kept.append(backend.run(work.Select(*programs), blocks))
        del blocks  # before the next tile is made
    return _joined(backend, kept)


def _joined(backend: Any, blocks: list[Any]) -> Any:
    """The blocks side by side along their last axis."""
    if len(blocks) == 1:
        return blocks[0]
    *others, _ = blocks[0].shape
    pieces, length = [], 0
    for number, block in enumerate(blocks):
        box = (*map(range, others), range(length, length := length + block.shape[-1]))
        if math.prod(block.shape):
            pieces.append((Fused.reading(number, block.shape, block.dtype), box))
    return backend.run(
        work.Assemble((*others, length), blocks[0].dtype, "C", tuple(pieces)), blocks
    )
