"""Stable selection with NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgdense.backends.base import Backend
from mgdense.backends.cpu.tiles import TILE, Tiled, evaluate, strided
from mgdense.expr import work
from mgdense.expr.dtypes import HostArray
from mgdense.layout import as_index, as_slice, replaced, resized, slabs, spans, whole


def select(backend: Backend, spec: work.Select, inputs: Sequence[HostArray]) -> HostArray:
    flags, values = Tiled(spec.flags, inputs, "C"), Tiled(spec.values, inputs, "C")
    bits, count = [], 0
    for tile in flags.tiles():
        (keep,) = flags.evaluate(*tile)
        bits.append(np.packbits(keep))
        count += int(np.count_nonzero(keep))
    out, filled = np.empty(count, spec.values.dtype), 0
    for tile, packed in zip(values.tiles(), bits, strict=True):
        if packed.any():
            (x,) = values.evaluate(*tile)
            kept = np.compress(np.unpackbits(packed, count=x.size).view(bool), x)
            out[filled : filled + len(kept)] = kept
            filled += len(kept)
    return out


def gather(backend: Backend, spec: work.Gather, inputs: Sequence[HostArray]) -> HostArray:
    values, axis, picks = spec.values, spec.axis, inputs[spec.picks]
    out = np.empty(resized(values.shape, axis, len(picks)), values.dtype, spec.order)
    if values.plain is not None:
        source = strided(values.plain, inputs[values.plain.input], values.shape)
        for slab in slabs(out.shape, spec.order, TILE):
            index = as_index(slab)
            picked: Any = (*index[:axis], picks[index[axis]], *index[axis + 1 :])
            out[index] = source[picked]
    elif out.size:
        order = np.arange(len(picks)) if spec.ascending else np.argsort(picks, kind="stable")
        ascending = picks[order]
        # Whole rows or columns at a time, since the picks may want any of them.
        for span in spans(values.shape[axis], TILE // (out.size // len(picks))):
            first, stop = np.searchsorted(ascending, (span.start, span.stop))
            if stop > first:
                slab_values = values.part(replaced(whole(values.shape), axis, span))
                taken = np.moveaxis(evaluate(slab_values, inputs, spec.order), axis, 0)
                where = as_slice(range(first, stop))
                np.moveaxis(out, axis, 0)[order[where]] = taken[ascending[where] - span.start]
    return out
