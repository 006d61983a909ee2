"""Runs a fused formula with NumPy, one tile at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from mgdense.backends.cpu.unread import Unread
from mgdense.expr.dtypes import HostArray, as_type
from mgdense.expr.elementwise import FUNCTIONS
from mgdense.expr.formula import OPERAND, Elements, Formula, Fused, Multiplied, Ramp, Uniform
from mgdense.layout import Order, Shape, as_slice, oriented, slabs

TILE = 1 << 16
"""Elements in a tile: 512 KiB of float64."""


def strided(read: Elements, block: Any, shape: Shape) -> Any:
    """What `read` sees of a block, as a view of `shape`."""
    index = [
        start if dim is None else as_slice(range(start, start + step * shape[dim], step))
        for start, step, dim in read.axes
    ]
    dims, view = [axis.dim for axis in read.axes if axis.dim is not None], block[(*index, ...)]
    if dims == [1, 0]:
        return view.T
    return _filled(
        view[(*(slice(None) if dim in dims else None for dim in range(len(shape))), ...)], shape
    )


def as_planes(array: HostArray, order: Order) -> HostArray:
    """A view of `array` as (outer, inner)."""
    return array.T if order == "F" and array.ndim == 2 else array[(None,) * (2 - array.ndim)]


class Tiled:
    """A fused formula bound to its inputs, over the space (outer, inner)."""

    def __init__(self, fused: Fused, inputs: Sequence[HostArray], order: Order) -> None:
        self.outer, self.inner = oriented(fused.shape, order, 1)
        self._formula = fused.formula
        self._operands: list[HostArray | Ramp | Callable[[range, range], HostArray]] = []
        for operand in fused.operands:
            assert not isinstance(operand, Multiplied)
            if isinstance(operand, Uniform):
                self._operands.append(np.full((1, 1), operand.value))
            elif isinstance(operand, Ramp):
                self._operands.append(Ramp(operand.offset, oriented(operand.strides, order, 0)))
            elif not operand.axes:
                self._operands.append(inputs[operand.input].reshape(1, 1))
            else:
                block: Any = inputs[operand.input]
                if isinstance(block, Unread):
                    if block.streams(operand, len(fused.shape), order):
                        self._operands.append(partial(block.tile, operand))
                        continue
                    block = block.values
                # A broadcast dimension keeps length 1, so work on a vector stays that small.
                used = {axis.dim for axis in operand.axes}
                shape = tuple(size if dim in used else 1 for dim, size in enumerate(fused.shape))
                self._operands.append(as_planes(strided(operand, block, shape), order))

    def tiles(self) -> Iterator[tuple[range, ...]]:
        return slabs((self.outer, self.inner), "C", TILE)

    def evaluate(self, rows: range, cols: range) -> list[HostArray]:
        """The formula's outputs on one tile."""
        values: dict[int, HostArray] = {}
        shape = (len(rows), len(cols))
        steps = zip(self._formula.instructions, _last_uses(self._formula), strict=True)
        for number, ((name, args, dtype), finished) in enumerate(steps):
            if name == OPERAND:
                values[number] = self._operand(args[0], rows, cols)
            elif not isinstance(name, str):
                *arrays, parameter = (values[arg] for arg in args)
                state = name.reducer.tile(1, *(_filled(x, shape) for x in arrays))
                result = name.reducer.finish(state, parameter.item(), name.result)
                values[number] = result.astype(dtype, copy=False)[:, None]
            else:
                result = FUNCTIONS[name].numpy(*[values[arg] for arg in args])
                values[number] = result if result.dtype == dtype else as_type(result, dtype)
            for arg in finished:
                del values[arg]
        return [_filled(values[output], shape) for output in self._formula.outputs]

    def _operand(self, number: int, rows: range, cols: range) -> HostArray:
        operand = self._operands[number]
        if isinstance(operand, Ramp):
            down, across = (
                np.arange(span.start, span.stop, dtype=np.int64) for span in (rows, cols)
            )
            return operand.offset + down[:, None] * operand.strides[0] + across * operand.strides[1]
        if callable(operand):
            return operand(rows, cols)
        height, width = operand.shape
        tile = operand[
            as_slice(rows) if height > 1 else slice(None),
            as_slice(cols) if width > 1 else slice(None),
        ]
        # NumPy picks its loops by stride, and the bits must not depend on where a tile came from.
        return np.ascontiguousarray(tile)


def _filled(values: HostArray, shape: Shape) -> HostArray:
    return values if values.shape == shape else np.broadcast_to(values, shape)


@lru_cache(maxsize=512)
def _last_uses(formula: Formula) -> list[list[int]]:
    """For each instruction, the values that are dead after it."""
    last = {
        arg: number
        for number, (name, args, _) in enumerate(formula.instructions)
        if name != OPERAND
        for arg in args
        if arg not in formula.outputs
    }
    dead: list[list[int]] = [[] for _ in formula.instructions]
    for value, number in last.items():
        dead[number].append(value)
    return dead


def evaluate_into(
    out: HostArray, fused: Fused, inputs: Sequence[HostArray], order: Order
) -> HostArray:
    tiled, planes = Tiled(fused, inputs, order), as_planes(out, order)
    for rows, cols in tiled.tiles():
        planes[as_slice(rows), as_slice(cols)] = tiled.evaluate(rows, cols)[0]
    return out


def evaluate(fused: Fused, inputs: Sequence[HostArray], order: Order) -> HostArray:
    return evaluate_into(np.empty(fused.shape, fused.dtype, order), fused, inputs, order)
