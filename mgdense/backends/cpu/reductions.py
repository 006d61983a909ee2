"""Folds a block's tiles into reducers' states, and merges states."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from mgdense.backends.base import Backend
from mgdense.backends.cpu.tiles import TILE, Tiled
from mgdense.backends.space import reduces_outer
from mgdense.expr import work
from mgdense.expr.dtypes import INT64, HostArray
from mgdense.expr.reducers import Reducer, State
from mgdense.layout import as_slice, spans
from mgdense.reducers import Sum

Reducers = tuple[Reducer, ...]


def reduce_block(backend: Backend, spec: work.ReduceBlock, inputs: Sequence[HostArray]) -> Any:
    tiled = Tiled(spec.values, inputs, spec.order)

    def states(rows: range, cols: range, axis: int | None) -> list[State]:
        outputs = map(np.ascontiguousarray, tiled.evaluate(rows, cols))
        matrices = (x.reshape(1, -1) if axis is None else x for x in outputs)
        return [
            reducer.tile(1 if axis is None else axis, *islice(matrices, reducer.arity))
            for reducer in spec.reducers
        ]

    if spec.axis is None:
        results = Results(spec.reducers, 1, spec.finish)
        results.fold(range(1), (states(rows, cols, None) for rows, cols in tiled.tiles()))
        return results.value()
    row_spans, col_spans = spans(tiled.outer, TILE // max(tiled.inner, 1)), spans(tiled.inner, TILE)
    if reduces_outer(spec.axis, spec.order):
        results = Results(spec.reducers, tiled.inner, spec.finish)
        for cols in col_spans:
            results.fold(cols, (states(rows, cols, 0) for rows in row_spans))
    else:
        results = Results(spec.reducers, tiled.outer, spec.finish)
        for rows in row_spans:
            results.fold(rows, (states(rows, cols, 1) for cols in col_spans))
    return results.value()


def merge_states(backend: Backend, spec: work.MergeStates, inputs: Sequence[HostArray]) -> Any:
    kept, finish = inputs[0].shape[1], spec.finish or ()
    totals = any(math.prod(result.shape) != kept for result in finish)
    results = Results(spec.reducers, kept, None if totals else spec.finish)
    for span in spans(kept, TILE):
        results.fold(span, (_fields(spec.reducers, x[:, as_slice(span)]) for x in inputs))
    if not totals:
        return results.value()
    states, arrays = _fields(spec.reducers, results.value()), []
    for number, (reducer, result, dtype), parameter, shape in finish:
        state = states[number] if shape else _collapsed(reducer, states[number])
        arrays.append(reducer.finish(state, parameter, result).astype(dtype).reshape(shape))
    return tuple(arrays) if len(arrays) > 1 else arrays[0]


def _fields(reducers: Reducers, packed: HostArray) -> list[State]:
    """Views of each reducer's state in an array of words by kept elements."""
    states, at = [], 0
    for reducer in reducers:
        fields = []
        for field in reducer.identity:
            fields.append(
                packed[slice(at, at + field.size) if field.ndim else at].view(field.dtype)
            )
            at += field.size
        states.append(tuple(fields))
    return states


def _collapsed(reducer: Reducer, state: State) -> State:
    """Merges the states of all kept elements into one, by halves."""
    if isinstance(reducer, Sum):  # a loop's loss, which is worth the few microseconds
        return (state[0].sum(keepdims=True),)
    while (half := state[0].shape[-1] // 2) > 0:
        left, right = (tuple(x[..., at : at + half] for x in state) for at in (0, half))
        pairs = zip(reducer.merge(left, right), state, strict=True)
        state = tuple(np.concatenate((new, old[..., 2 * half :]), -1) for new, old in pairs)
    return state


class Results:
    """Packed states, or finished arrays, filled one span of the kept axis at a time."""

    def __init__(self, reducers: Reducers, kept: int, finish: work.Finish | None) -> None:
        self._reducers, self._finish = reducers, finish
        self._arrays = (
            [np.empty(kept, result.reduction.dtype) for result in finish]
            if finish
            else [np.empty((sum(reducer.words for reducer in reducers), kept), INT64)]
        )

    def fold(self, span: range, partials: Iterable[list[State]]) -> None:
        total: list[State] = []
        for partial in partials:
            pairs = zip(self._reducers, total, partial, strict=False)
            total = [reducer.merge(ours, theirs) for reducer, ours, theirs in pairs] or partial
        total = total or [tuple(x[..., None] for x in each.identity) for each in self._reducers]
        where = as_slice(span)
        if self._finish:
            for out, (number, reduction, given, _) in zip(self._arrays, self._finish, strict=True):
                out[where] = reduction.reducer.finish(total[number], given, reduction.result)
            return
        targets = _fields(self._reducers, self._arrays[0][:, where])
        for reducer, target, state in zip(self._reducers, targets, total, strict=True):
            for out, field, identity in zip(target, state, reducer.identity, strict=True):
                out[..., : (count := field.shape[-1])] = field
                if count < len(span):  # a total of a pass by rows has one state
                    out[..., count:] = identity[..., None]

    def value(self) -> Any:
        if not self._finish:
            return self._arrays[0]
        pairs = zip(self._arrays, self._finish, strict=True)
        arrays = tuple(array.reshape(result.shape) for array, result in pairs)
        return arrays if len(arrays) > 1 else arrays[0]
