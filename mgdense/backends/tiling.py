"""Feeds a product to a pass tile by tile, through either back end's own handlers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mgdense.expr import work
from mgdense.expr.formula import Elements, Fused, Multiplied
from mgdense.expr.window import Window
from mgdense.layout import (
    Order,
    Region,
    Shape,
    flipped,
    power_at_most,
    replaced,
    resized,
    slabs,
    spans,
    whole,
)

_ASPECT = 16  # a tile is this much longer along the reduced axis, which leaves fewer states
_FUSED_GAIN = 32  # a word for each 128 entries then takes half of what their tile would


def handler_for(spec: work.Work) -> Callable[..., Any] | None:
    """If the work reads a product's tiles."""
    if (handler := _HANDLERS.get(type(spec))) is None:
        return None
    formulas: Any = spec
    reads = formulas.values.products or (handler is _select and formulas.flags.products)
    return handler if reads else None


def with_epilogue(backend: Any, spec: work.Multiply, inputs: Sequence[Any]) -> Any:
    """For a back end that has to store the product first."""
    values = spec.epilogue
    assert values is not None
    product = backend.run(replace(spec, epilogue=None), inputs)
    then = work.Assemble(values.shape, values.dtype, spec.order, ((values, whole(values.shape)),))
    return backend.run(then, [*inputs, product])


def with_products(
    backend: Any, formulas: Sequence[Fused], inputs: Sequence[Any], order: Order
) -> tuple[Sequence[Fused], Sequence[Any]]:
    """Makes what the formulas read of their products, as further inputs."""
    if not any(formula.products for formula in formulas):
        return formulas, inputs
    blocks, numbers = list(inputs), dict[Any, int]()

    def made(product: Multiplied, shape: Shape) -> Elements:
        window, inner = Window(shape, product.axes), range(product.a.shape[1])
        if (key := (product.a, product.b, product.distance, window.region())) not in numbers:
            rows, cols = window.region()
            a, b = product.a.part((rows, inner)), product.b.part((inner, cols))
            own = flipped(order) if product.axes[0].dim == 1 else order
            how = own, False, product.precision, product.tile_bytes // 4
            spec = work.Multiply(a, b, None, a.dtype, *how, distance=product.distance)
            numbers[key] = len(blocks)
            blocks.append(backend.run(spec, inputs))
        return Elements(numbers[key], window.within_region())

    return [
        formula._replace(
            operands=tuple(
                made(x, formula.shape) if isinstance(x, Multiplied) else x for x in formula.operands
            )
        )
        for formula in formulas
    ], blocks


def tile_size(*formulas: Fused) -> int:
    """How many elements a tile may have, so that those of all the products fit together."""
    products = {product for formula in formulas for product in formula.products}
    nbytes = min(product.tile_bytes for product in products)
    return power_at_most(max(1, nbytes // sum(x.a.dtype.itemsize for x in products)))


def _reduce(backend: Any, spec: work.ReduceBlock, inputs: Sequence[Any]) -> Any:
    inputs, most, shape = backend.resident(inputs), tile_size(spec.values), spec.values.shape
    merge = work.MergeStates(spec.reducers, None)

    unfinished = replace(spec, finish=None)
    if fused := backend.tile_reducer(spec):
        most = max(most, most * _FUSED_GAIN // sum(reducer.words for reducer in spec.reducers))

    def states(tile: Region) -> Any:
        if fused:
            return fused(backend, replace(unfinished, values=spec.values.part(tile)), inputs)
        return _on_part(backend, unfinished, tile, inputs, spec.order)

    def folded(tiles: Iterator[Region]) -> Any:
        total = states(next(tiles))
        for tile in tiles:
            total = backend.run(merge, [total, states(tile)])
        return total

    if len(shape) < 2:
        total = folded(((span,) for span in spans(shape[0], most)) if shape else iter([()]))
    else:
        axis = int(spec.order == "C") if spec.axis is None else spec.axis
        across = 1 << max(0, (most // _ASPECT).bit_length() // 2)
        kept = min(shape[1 - axis], max(across, most // shape[axis]))
        grid = (
            ((strip, part) if axis else (part, strip) for part in spans(shape[axis], most // kept))
            for strip in spans(shape[1 - axis], kept)
        )
        if spec.axis is None:
            total = folded(tile for strip in grid for tile in strip)
        else:
            total = joined(backend, [*map(folded, grid)], 1, "C")
    return backend.run(replace(merge, finish=spec.finish), [total]) if spec.finish else total


def _row_pass(backend: Any, spec: work.RowPass, inputs: Sequence[Any]) -> Any:
    if backend.fuses_forward(spec):
        return backend.handlers[work.RowPass](backend, spec, inputs)
    inputs, (height, width) = backend.resident(inputs), spec.values.shape
    total, written, matrix = None, list[Any](), spec.matrix
    # The matrix's rows are then still in the CPU's cache for the product back.
    widest = max(width, matrix.shape[1]) if matrix else width
    for rows in spans(height, tile_size(spec.values) // widest):
        part = replace(spec, matrix=matrix and matrix.part((rows, range(matrix.shape[1]))))
        made = _on_part(backend, part, (rows, range(width)), inputs, "C")
        states, *vectors = made if spec.written else (made,)
        merge = work.MergeStates(spec.reducers, None)
        total = states if total is None else backend.run(merge, [total, states])
        written.append(vectors)
    vectors = [joined(backend, parts, 0, "C") for parts in zip(*written, strict=True)]
    return (total, *vectors) if vectors else total


def _select(backend: Any, spec: work.Select, inputs: Sequence[Any]) -> Any:
    inputs, kept = backend.resident(inputs), []
    for slab in slabs(spec.values.shape, "C", tile_size(spec.flags, spec.values)):
        parts = [spec.flags.part(slab), spec.values.part(slab)]
        (flags, values), blocks = with_products(backend, parts, inputs, "C")
        kept.append(backend.run(work.Select(flags, values), blocks))
        del blocks  # before the next tile is made
    return joined(backend, kept, 0, "C")


def _gather(backend: Any, spec: work.Gather, inputs: Sequence[Any]) -> Any:
    """Makes only the tiles that hold a pick."""
    axis, shape, picks = spec.axis, spec.values.shape, backend.on_host(inputs[spec.picks])
    if not len(picks):
        return backend.run(
            work.Assemble(resized(shape, axis, 0), spec.values.dtype, spec.order, ()), []
        )
    inputs, (wanted, places) = backend.resident(inputs), np.unique(picks, return_inverse=True)
    most = max(1, tile_size(spec.values) * shape[axis] // math.prod(shape))
    in_tile, parts = replace(spec, picks=len(inputs), ascending=True), []
    for group in np.split(wanted, np.flatnonzero(np.diff(wanted // most)) + 1):
        region = replaced(whole(shape), axis, range(group[0], group[-1] + 1))
        parts.append(_on_part(backend, in_tile, region, [*inputs, group - group[0]], spec.order))
    block = joined(backend, parts, axis, spec.order)
    if np.array_equal(wanted, picks):
        return block
    values = Fused.reading(0, block.shape, block.dtype)
    return backend.run(replace(spec, values=values, picks=1), [block, places])


def _on_part(backend: Any, spec: Any, region: Region, inputs: Sequence[Any], order: Order) -> Any:
    (values,), blocks = with_products(backend, [spec.values.part(region)], inputs, order)
    return backend.run(replace(spec, values=values), blocks)


def joined(backend: Any, blocks: Sequence[Any], axis: int, order: Order) -> Any:
    if len(blocks) == 1:
        return blocks[0]
    pieces, length = [], 0
    for number, block in enumerate(blocks):
        region = replaced(
            whole(block.shape), axis, range(length, length := length + block.shape[axis])
        )
        if block.size:
            pieces.append((Fused.reading(number, block.shape, block.dtype), region))
    shape = resized(blocks[0].shape, axis, length)
    return backend.run(work.Assemble(shape, blocks[0].dtype, order, tuple(pieces)), blocks)


_HANDLERS: dict[type[work.Work], Callable[..., Any]] = {
    work.ReduceBlock: _reduce,
    work.RowPass: _row_pass,
    work.Select: _select,
    work.Gather: _gather,
}
