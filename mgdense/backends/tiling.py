"""Cuts products into tiles, and feeds those to a pass through either back end's own handlers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from mgdense.expr.formula import Elements, Fused, Multiplied
from mgdense.expr.window import Window
from mgdense.expr.work import (
    Assemble,
    Gather,
    MergeStates,
    Multiply,
    ReduceBlock,
    RowPass,
    Select,
    Work,
)
from mgdense.expr.work.blocks import concatenate
from mgdense.layout import (
    Order,
    Region,
    Shape,
    flipped,
    power_at_most,
    replaced,
    slabs,
    spans,
    whole,
)

_ASPECT = 16  # a tile is this much longer along the reduced axis, which leaves fewer states
_FUSED_GAIN = 32  # states of one word for 128 entries then take half the memory of a stored tile


def handler_for(work: Work) -> Callable[..., Any] | None:
    """The handler for work that reads a product's tiles, or None for other work."""
    handler = _HANDLERS.get(type(work))
    return handler if handler and any(x.products for x in work.formulas) else None


def with_epilogue(backend: Any, work: Multiply, inputs: Sequence[Any]) -> Any:
    """For a back end that has to store the product first."""
    product, epilogue = work.unfused()
    return backend.run(epilogue, [*inputs, backend.run(product, inputs)])


def with_products(
    backend: Any, formulas: Sequence[Fused], inputs: Sequence[Any], order: Order
) -> tuple[Sequence[Fused], Sequence[Any]]:
    """Computes the parts of products that the formulas read, and passes them as further inputs."""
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
            work = Multiply(a, b, None, a.dtype, *how, distance=product.distance)
            numbers[key] = len(blocks)
            blocks.append(backend.run(work, inputs))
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


def product_slabs(
    shape: tuple[int, int, int], lazy: Sequence[bool], most: int, most_result: int | None
) -> Iterator[tuple[range, range, Sequence[range]]]:
    """Tiles of an (m, n, k) product's result, each with the pieces of k to add up.

    A lazy operand's part in one piece has at most `most` elements, and a tile `most_result`.
    """
    sizes = list(shape)
    bounds = [(dims, most) for dims in compress(((2, 0), (2, 1)), lazy)]
    for dims, bound in [((0, 1), most_result), *bounds]:
        while bound is not None and sizes[dims[0]] * sizes[dims[1]] > max(bound, 1):
            longer = max(dims, key=sizes.__getitem__)
            # Powers of two keep every piece aligned.
            sizes[longer] = power_at_most(sizes[longer] - 1)
    for rows in spans(shape[0], sizes[0]):
        for cols in spans(shape[1], sizes[1]):
            yield rows, cols, spans(shape[2], sizes[2])


def _reduce(backend: Any, work: ReduceBlock, inputs: Sequence[Any]) -> Any:
    inputs, most, shape = backend.resident(inputs), tile_size(work.values), work.values.shape
    merge = MergeStates(work.reducers, None)

    unfinished = replace(work, finish=None)
    if fused := backend.fused_handler(work):
        most = max(most, most * _FUSED_GAIN // sum(reducer.words for reducer in work.reducers))

    def states(tile: Region) -> Any:
        if fused:
            return fused(backend, replace(unfinished, values=work.values.part(tile)), inputs)
        return _on_part(backend, unfinished, tile, inputs, work.order)

    def folded(tiles: Iterator[Region]) -> Any:
        total = states(next(tiles))
        for tile in tiles:
            total = backend.run(merge, [total, states(tile)])
        return total

    if len(shape) < 2:
        total = folded(((span,) for span in spans(shape[0], most)) if shape else iter([()]))
    else:
        axis = int(work.order == "C") if work.axis is None else work.axis
        across = 1 << max(0, (most // _ASPECT).bit_length() // 2)
        kept = min(shape[1 - axis], max(across, most // shape[axis]))
        grid = (
            ((strip, part) if axis else (part, strip) for part in spans(shape[axis], most // kept))
            for strip in spans(shape[1 - axis], kept)
        )
        if work.axis is None:
            total = folded(tile for strip in grid for tile in strip)
        else:
            total = concatenate(backend, [*map(folded, grid)], 1, "C")
    return backend.run(replace(merge, finish=work.finish), [total]) if work.finish else total


def _row_pass(backend: Any, work: RowPass, inputs: Sequence[Any]) -> Any:
    if fused := backend.fused_handler(work):
        return fused(backend, work, inputs)
    inputs, (height, width) = backend.resident(inputs), work.values.shape
    total, written, matrix = None, list[Any](), work.matrix
    # The matrix's rows are then still in the CPU's cache for the product back.
    widest = max(width, matrix.shape[1]) if matrix else width
    for rows in spans(height, tile_size(work.values) // widest):
        part = replace(work, matrix=matrix and matrix.part((rows, range(matrix.shape[1]))))
        made = _on_part(backend, part, (rows, range(width)), inputs, "C")
        states, *vectors = made if work.written else (made,)
        merge = MergeStates(work.reducers, None)
        total = states if total is None else backend.run(merge, [total, states])
        written.append(vectors)
    vectors = [concatenate(backend, parts, 0, "C") for parts in zip(*written, strict=True)]
    return (total, *vectors) if vectors else total


def _select(backend: Any, work: Select, inputs: Sequence[Any]) -> Any:
    inputs, kept = backend.resident(inputs), []
    for slab in slabs(work.values.shape, "C", tile_size(work.flags, work.values)):
        parts = [work.flags.part(slab), work.values.part(slab)]
        (flags, values), blocks = with_products(backend, parts, inputs, "C")
        kept.append(backend.run(Select(flags, values), blocks))
        del blocks  # before the next tile is made
    return concatenate(backend, kept, 0, "C")


def _gather(backend: Any, work: Gather, inputs: Sequence[Any]) -> Any:
    """Computes only the tiles that hold a listed row or column."""
    axis, shape, picks = work.axis, work.values.shape, backend.on_host(inputs[work.picks])
    if not len(picks):
        return backend.run(Assemble(*work.result(inputs)[:2], work.order, ()), [])
    inputs, (wanted, places) = backend.resident(inputs), np.unique(picks, return_inverse=True)
    most = max(1, tile_size(work.values) * shape[axis] // math.prod(shape))
    in_tile, parts = replace(work, picks=len(inputs), ascending=True), []
    for group in np.split(wanted, np.flatnonzero(np.diff(wanted // most)) + 1):
        region = replaced(whole(shape), axis, range(group[0], group[-1] + 1))
        parts.append(_on_part(backend, in_tile, region, [*inputs, group - group[0]], work.order))
    block = concatenate(backend, parts, axis, work.order)
    if np.array_equal(wanted, picks):
        return block
    values = Fused.reading(0, block.shape, block.dtype)
    return backend.run(replace(work, values=values, picks=1), [block, places])


def _on_part(backend: Any, work: Any, region: Region, inputs: Sequence[Any], order: Order) -> Any:
    (values,), blocks = with_products(backend, [work.values.part(region)], inputs, order)
    return backend.run(replace(work, values=values), blocks)


_HANDLERS: dict[type[Work], Callable[..., Any]] = {
    ReduceBlock: _reduce,
    RowPass: _row_pass,
    Select: _select,
    Gather: _gather,
}
