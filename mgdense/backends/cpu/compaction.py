"""Stable selection with NumPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mgdense.backends.base import Backend
from mgdense.backends.cpu.tiles import TILE, Tiled, strided
from mgdense.expr.dtypes import HostArray
from mgdense.expr.formula import Elements, Fused, Ramp
from mgdense.expr.window import Window
from mgdense.expr.work import Gather, Select
from mgdense.layout import as_index, as_slice, replaced, resized, slabs, whole


def select(backend: Backend, work: Select, inputs: Sequence[HostArray]) -> HostArray:
    flags, values = Tiled(work.flags, "C"), Tiled(work.values, "C")
    bits, count, operands = [], 0, flags.operands(inputs)
    for tile in flags.tiles():
        (keep,) = flags.evaluate(operands, *tile)
        bits.append(np.packbits(keep))
        count += int(np.count_nonzero(keep))
    out, filled, operands = np.empty(count, work.values.dtype), 0, values.operands(inputs)
    for tile, packed in zip(values.tiles(), bits, strict=True):
        if packed.any():
            (x,) = values.evaluate(operands, *tile)
            kept = np.compress(np.unpackbits(packed, count=x.size).view(bool), x)
            out[filled : filled + len(kept)] = kept
            filled += len(kept)
    return out


def gather(backend: Backend, work: Gather, inputs: Sequence[HostArray]) -> HostArray:
    values, axis, picks = work.values, work.axis, inputs[work.picks]
    out = np.empty(resized(values.shape, axis, len(picks)), values.dtype, work.order)
    if values.plain is not None and out.size:
        source = strided(values.plain, inputs[values.plain.input], values.shape)
        for turned in (False, True):  # NumPy would copy an array in any other order first
            given, taken = (source.T, out.T) if turned else (source, out)
            if given.flags.c_contiguous and taken.flags.c_contiguous:
                np.take(given, picks, out.ndim - 1 - axis if turned else axis, taken, "clip")
                return out
    for slab in slabs(out.shape, work.order, TILE):
        part = values.part(replaced(slab, axis, range(values.shape[axis])))
        picked, blocks = _picked(part, inputs, axis, picks[as_slice(slab[axis])])
        Tiled(picked, work.order).fill(out[as_index(slab)], blocks)
    return out


def _picked(
    values: Fused, inputs: Sequence[HostArray], axis: int, picks: HostArray
) -> tuple[Fused, list[HostArray]]:
    """The formula on copies of its operands' listed rows or columns, so it computes no others."""
    shape, blocks, operands = resized(values.shape, axis, len(picks)), list(inputs), []
    for operand in values.operands:
        if isinstance(operand, Ramp):
            spans = [picks if dim == axis else np.arange(size) for dim, size in enumerate(shape)]
            steps = (x * stride for x, stride in zip(np.ix_(*spans), operand.strides, strict=True))
            blocks.append(sum(steps, np.array(operand.offset)))
        elif isinstance(operand, Elements) and any(x.dim == axis for x in operand.axes):
            source = strided(operand, inputs[operand.input], values.shape)
            blocks.append(source[:, picks] if axis else source[picks])
        else:
            operands.append(operand)
            continue
        operands.append(Elements(len(blocks) - 1, Window.onto(whole(shape)).axes))
    return Fused(values.formula, tuple(operands), shape), blocks
