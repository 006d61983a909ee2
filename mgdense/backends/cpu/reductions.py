"""Folds a block's tiles into reducers' states, and merges states."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from mgdense.backends.base import Backend
from mgdense.backends.cpu.reducers import State, definition
from mgdense.backends.cpu.tiles import TILE, Tiled
from mgdense.backends.space import reduces_outer
from mgdense.expr import work
from mgdense.expr.dtypes import INT64, HostArray
from mgdense.expr.reducers import Reducer
from mgdense.layout import as_slice, spans

Reducers = tuple[Reducer, ...]


def reduce_block(backend: Backend, job: work.ReduceBlock, inputs: Sequence[HostArray]) -> Any:
    tiled = Tiled(job.values, inputs, job.order)

    def states(rows: range, cols: range, axis: int | None) -> list[State]:
        outputs = map(np.ascontiguousarray, tiled.evaluate(rows, cols))
        matrices = (x.reshape(1, -1) if axis is None else x for x in outputs)
        return [
            definition(reducer).tile(*islice(matrices, reducer.arity), 1 if axis is None else axis)
            for reducer in job.reducers
        ]

    if job.axis is None:
        results = Results(job.reducers, 1, job.finish)
        results.fold(range(1), (states(rows, cols, None) for rows, cols in tiled.tiles()))
        return results.value()
    row_spans, col_spans = spans(tiled.outer, TILE // max(tiled.inner, 1)), spans(tiled.inner, TILE)
    if reduces_outer(job.axis, job.order):
        results = Results(job.reducers, tiled.inner, job.finish)
        for cols in col_spans:
            results.fold(cols, (states(rows, cols, 0) for rows in row_spans))
    else:
        results = Results(job.reducers, tiled.outer, job.finish)
        for rows in row_spans:
            results.fold(rows, (states(rows, cols, 1) for cols in col_spans))
    return results.value()


def merge_states(backend: Backend, job: work.MergeStates, inputs: Sequence[HostArray]) -> Any:
    def unpacked(packed: HostArray) -> list[State]:
        words = iter(packed)
        return [
            tuple(next(words).view(word.dtype) for word in definition(reducer).identity)
            for reducer in job.reducers
        ]

    kept = inputs[0].shape[1]
    totals = job.finish is not None and kept > 1 and () in job.finish.shapes
    results = Results(job.reducers, kept, None if totals else job.finish)
    for span in spans(kept, TILE):
        results.fold(span, (unpacked(packed[:, as_slice(span)]) for packed in inputs))
    if job.finish is None or not totals:
        return results.value()
    arrays = []
    for reducer, state, parameter, shape in zip(
        job.reducers,
        unpacked(results.value()),
        job.finish.parameters,
        job.finish.shapes,
        strict=True,
    ):
        finished = definition(reducer).finish(
            state if shape else _collapsed(reducer, state), parameter
        )
        arrays.append(finished.astype(reducer.result).reshape(shape))
    return tuple(arrays) if len(arrays) > 1 else arrays[0]


def _collapsed(reducer: Reducer, state: State) -> State:
    """Merges the states of all kept elements into one, by halves."""
    if reducer.kind in ("sum", "mean"):  # a loop's loss, which is worth the few microseconds
        return (state[0].sum(keepdims=True),)
    while (half := len(state[0]) // 2) > 0:
        left, right = (tuple(word[at : at + half] for word in state) for at in (0, half))
        merged = definition(reducer).merge(left, right)
        state = tuple(
            np.concatenate((new, old[2 * half :])) for new, old in zip(merged, state, strict=True)
        )
    return state


class Results:
    """Packed states, or finished arrays, filled one span of the kept axis at a time."""

    def __init__(self, reducers: Reducers, kept: int, finish: work.Finish | None) -> None:
        self._definitions = [definition(reducer) for reducer in reducers]
        self._finish = finish
        self._arrays = (
            [np.empty(kept, reducer.result) for reducer in reducers]
            if finish
            else [np.empty((sum(reducer.words for reducer in reducers), kept), INT64)]
        )

    def fold(self, span: range, partials: Iterable[list[State]]) -> None:
        total: list[State] = []
        for partial in partials:
            pairs = zip(self._definitions, total, partial, strict=False)
            total = [kind.merge(ours, theirs) for kind, ours, theirs in pairs] or partial
        total = total or [tuple(map(np.atleast_1d, kind.identity)) for kind in self._definitions]
        where = as_slice(span)
        if self._finish:
            rows = zip(self._arrays, self._definitions, total, self._finish.parameters, strict=True)
            for out, kind, state, parameter in rows:
                out[where] = kind.finish(state, parameter)
        else:
            words = iter(self._arrays[0][:, where])
            for kind, state in zip(self._definitions, total, strict=True):
                for word, identity in zip(state, kind.identity, strict=True):
                    out = next(words).view(identity.dtype)
                    # A total of a pass by rows has one state; the other columns get the identity.
                    out[: len(word)], out[len(word) :] = word, identity

    def value(self) -> Any:
        if not self._finish:
            return self._arrays[0]
        arrays = tuple(map(np.reshape, self._arrays, self._finish.shapes))
        return arrays if len(arrays) > 1 else arrays[0]
