"""Rows on their way to the places that an index gives them, in either back end's own library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from mgdense.backends.tiling import joined
from mgdense.expr import work
from mgdense.expr.formula import Fused
from mgdense.layout import as_slice, resized


def _route(backend: Any, spec: work.Route, inputs: Sequence[Any]) -> tuple[Any, ...]:
    with backend.library() as xp:
        wanted = xp.concatenate([xp.asarray(x) for x in inputs])
        if any(spec.shifts):
            blocks = xp.searchsorted(xp.asarray(spec.starts), wanted, "right") - 1
            wanted += xp.asarray(spec.shifts)[blocks]
        order = xp.argsort(wanted, kind="stable" if spec.numbers else None)
        wanted, ranks = wanted[order], xp.zeros(len(order), np.int64)
        ranks[1:] = xp.cumsum(wanted[1:] != wanted[:-1])
        distinct = xp.empty(int(ranks[-1]) + 1, np.int64)
        distinct[ranks] = wanted
        runs = _runs(xp, distinct, spec.lengths)
        if not spec.numbers:
            wanted[order] = ranks
            return wanted, *(distinct[run] - first for run, first in runs)
        numbers = xp.concatenate([xp.arange(span.start, span.stop) for span in spec.numbers])
        last = numbers[order[xp.searchsorted(wanted, distinct, "right") - 1]]
        return None, *(xp.stack([distinct[run] - first, last[run]]) for run, first in runs)


def _runs(xp: Any, ascending: Any, lengths: Sequence[int]) -> list[tuple[slice, int]]:
    """For stretches of these lengths in a row, the positions that fall in each, and its start."""
    starts = [*accumulate(lengths, initial=0)][:-1]
    inner = xp.searchsorted(ascending, xp.asarray(starts[1:])).tolist() if starts[1:] else []
    cuts = pairwise([0, *inner, len(ascending)])
    return [(slice(*cut), start) for cut, start in zip(cuts, starts, strict=True)]


def _item(backend: Any, spec: work.Item, inputs: Sequence[Any]) -> Any:
    return inputs[0][spec.index]


def _collect(backend: Any, spec: work.Collect, inputs: Sequence[Any]) -> Any:
    (*blocks, listed), axis, first = backend.resident(inputs), spec.axis, spec.parts[0]
    if not len(listed):
        nothing = work.Assemble(resized(first.shape, axis, 0), first.dtype, spec.order, ())
        return backend.run(nothing, [])
    with backend.library() as xp:
        runs = _runs(xp, listed, [part.shape[axis] for part in spec.parts])
        lists = [listed[run] - start if start else listed[run] for run, start in runs]
    gathered = [
        backend.run(work.Gather(part, len(blocks), axis, spec.order, True), [*blocks, picks])
        for part, picks in zip(spec.parts, lists, strict=True)
        if len(picks)
    ]
    return joined(backend, gathered, axis, spec.order)


def _join(backend: Any, spec: work.Join, inputs: Sequence[Any]) -> Any:
    return joined(backend, [x for x in inputs if x.shape[spec.axis]], spec.axis, spec.order)


def _reorder(backend: Any, spec: work.Reorder, inputs: Sequence[Any]) -> Any:
    rows, (places, *_) = inputs
    gather = work.Gather(Fused.reading(0, rows.shape, rows.dtype), 1, spec.axis, spec.order, False)
    return backend.run(gather, [rows, places[as_slice(spec.span)]])


def _claim(backend: Any, spec: work.Claim, inputs: Sequence[Any]) -> Any:
    with backend.library() as xp:
        last = xp.full(len(spec.span), -1, np.int64)
        for places, numbers in (claims for claims in inputs if claims.size):
            _, (run, start), _ = _runs(xp, places, (spec.span.start, len(spec.span), 0))
            if run.stop > run.start:
                at = places[run] - start
                last[at] = xp.maximum(last[at], numbers[run])
    return last


HANDLERS: dict[type[work.Work], Callable[..., Any]] = {
    work.Route: _route,
    work.Item: _item,
    work.Collect: _collect,
    work.Join: _join,
    work.Reorder: _reorder,
    work.Claim: _claim,
}
