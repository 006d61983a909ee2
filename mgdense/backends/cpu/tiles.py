"""Runs a formula with NumPy, one tile at a time.

What runs for each call uses plain loops, since a comprehension costs a Python call of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from mgdense.backends.cpu.file_blocks import FileBlock
from mgdense.expr.dtypes import DType, HostArray, as_type
from mgdense.expr.elementwise import FUNCTIONS
from mgdense.expr.formula import OPERAND, Elements, Formula, Fused, Ramp, Uniform
from mgdense.expr.reducers import Reduction
from mgdense.layout import Order, Region, Shape, as_slice, oriented, slabs

TILE = 1 << 16
"""Elements in a tile: 512 KiB of float64."""
_ALL = slice(None)


def view_index(read: Elements, shape: Shape, dims: Sequence[int | None]) -> tuple[Any, bool]:
    """The index that gives what `read` sees of a block, and whether to transpose that.

    The view has an axis for each of `dims`, with length 1 where `read` broadcasts.
    """
    index: list[int | slice] = []
    used = []
    for start, step, dim in read.axes:
        if dim is None:
            index.append(start)
        else:
            index.append(as_slice(range(start, start + step * shape[dim], step)))
            used.append(dim)
    if len(used) == 2:
        return tuple(index), used[0] != dims[0]
    before = dims.index(used[0]) if used else 0
    return (*[None] * before, *index, *[None] * (len(dims) - len(used) - before), ...), False


def strided(read: Elements, block: HostArray, shape: Shape) -> HostArray:
    """What `read` sees of a block, as a view of `shape`."""
    index, transposes = view_index(read, shape, range(len(shape)))
    return filled(block[index].T if transposes else block[index], shape)


def filled(values: HostArray, shape: Shape) -> HostArray:
    return values if values.shape == shape else np.broadcast_to(values, shape)


class Tiled:
    """A formula over the space (outer, inner). It holds no inputs, so threads can share it."""

    def __init__(self, fused: Fused, order: Order) -> None:
        self._fused, self._order, self._code = fused, order, _compiled(fused.formula)
        self.shape = oriented(fused.shape, order, 1)
        self._is_transposed = order == "F" and len(fused.shape) == 2
        dims = (1, 0) if self._is_transposed else (None, None, *range(len(fused.shape)))[-2:]
        self._constants: list[Any] = [None] * len(fused.operands)
        self._reads: list[tuple[int, Elements, Any, bool]] = []
        for number, operand in enumerate(fused.operands):
            if isinstance(operand, Uniform):
                self._constants[number] = np.array(operand.value, ndmin=2)
            elif isinstance(operand, Ramp):
                strides = oriented(operand.strides, order, 0)
                self._constants[number] = partial(_ramp, operand.offset, strides)
            else:
                assert isinstance(operand, Elements)
                self._reads.append((number, operand, *view_index(operand, fused.shape, dims)))

    def tiles(self) -> Iterable[Region]:
        outer, inner = self.shape
        if 0 < outer * inner <= TILE:
            return [(range(outer), range(inner))]
        return slabs(self.shape, "C", TILE)

    def operands(self, inputs: Sequence[Any]) -> list[Any]:
        """Each operand as an (outer, inner) view, or as a function that makes a tile of it.

        A broadcast axis keeps length 1, so work on a vector stays that small.
        """
        operands = self._constants.copy()
        for number, read, index, transposes in self._reads:
            if type(block := inputs[read.input]) is FileBlock:
                if block.streams(read, len(self._fused.shape), self._order):
                    operands[number] = partial(block.tile, read)
                    continue
                block = block.values
            view = block[index] if read.axes else block.reshape(1, 1)
            operands[number] = view.T if transposes else view
        return operands

    def evaluate(self, operands: list[Any], rows: range, cols: range) -> list[HostArray]:
        """The formula's outputs on one tile."""
        values: list[Any] = []
        shape, value = (len(rows), len(cols)), values.__getitem__
        down, across = slice(rows.start, rows.stop), slice(cols.start, cols.stop)
        for function, args, dtype, dead in self._code:
            if type(function) is Reduction:
                made = _reduce_rows(function, shape, dtype, *map(value, args))
            elif function:
                if (made := function(*map(value, args))).dtype != dtype:
                    made = as_type(made, dtype)
            elif callable(operand := operands[args[0]]):
                made = operand(rows, cols)
            else:
                height, width = operand.shape
                tile = operand[down if height > 1 else _ALL, across if width > 1 else _ALL]
                # NumPy picks its loops by stride, and the bits must not depend on a tile's origin.
                made = np.ascontiguousarray(tile)
            values.append(made)
            for number in dead:
                values[number] = None
        outputs = []
        for made in map(value, self._fused.formula.outputs):
            outputs.append(made if made.shape == shape else np.broadcast_to(made, shape))
        return outputs

    def fill(self, out: HostArray, inputs: Sequence[Any]) -> HostArray:
        operands, target = self.operands(inputs), out.T if self._is_transposed else out
        target = target[(None,) * (2 - out.ndim)]
        for rows, cols in self.tiles():
            tile = slice(rows.start, rows.stop), slice(cols.start, cols.stop)
            target[tile] = self.evaluate(operands, rows, cols)[0]
        return out

    def new(self, inputs: Sequence[Any]) -> HostArray:
        return self.fill(np.empty(self._fused.shape, self._fused.dtype, self._order), inputs)

    def view_or_new(self, inputs: Sequence[Any]) -> HostArray:
        """A view of an input, if the formula only reads a contiguous part of it."""
        if (read := self._fused.plain) and type(inputs[read.input]) is not FileBlock:
            view = np.asarray(self.operands(inputs)[0])
            if view.shape == self.shape and view.flags.c_contiguous:
                return view.T if self._is_transposed else view.reshape(self._fused.shape)
        return self.new(inputs)


@lru_cache(maxsize=512)
def _compiled(formula: Formula) -> list[tuple[Any, tuple[int, ...], DType, list[int]]]:
    """Each instruction with its function, or None for an operand, and the values dead after it."""
    code: list[tuple[Any, tuple[int, ...], DType, list[int]]] = []
    needed = set(formula.outputs)
    for name, args, dtype in reversed(formula.instructions):
        if name == OPERAND:
            code.append((None, args, dtype, []))
            continue
        function: Callable[..., Any] | Reduction
        function = FUNCTIONS[name].numpy if isinstance(name, str) else name
        code.append((function, args, dtype, [*set(args) - needed]))
        needed.update(args)
    return code[::-1]


def _ramp(offset: int, strides: Shape, rows: range, cols: range) -> HostArray:
    down, across = (np.arange(span.start, span.stop, dtype=np.int64) for span in (rows, cols))
    return offset + down[:, None] * strides[0] + across * strides[1]


def _reduce_rows(reduction: Reduction, shape: Shape, dtype: DType, *args: HostArray) -> Any:
    """The last argument is the reduction's parameter."""
    reducer, result, _ = reduction
    state = reducer.tile(1, *map(partial(filled, shape=shape), args[:-1]))
    return reducer.finish(state, args[-1].item(), result).astype(dtype, copy=False)[:, None]
