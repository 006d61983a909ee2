"""A pass by whole rows, in tiles that stay in cache between the row's sum and the columns'."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from mgdense.backends.cpu.products import HasThreads, blas_threads, for_blas
from mgdense.backends.cpu.reductions import Results
from mgdense.backends.cpu.tiles import TILE, Tiled
from mgdense.expr import work
from mgdense.expr.dtypes import HostArray
from mgdense.expr.reducers import State
from mgdense.layout import as_slice, spans


def row_pass(backend: HasThreads, spec: work.RowPass, inputs: Sequence[HostArray]) -> Any:
    tiled, (height, width) = Tiled(spec.values, inputs, "C"), spec.values.shape
    written = [np.empty(height, dtype) for dtype in spec.written]

    def states(rows: range) -> list[State]:
        outputs, found = iter(tiled.evaluate(rows, range(width))), []
        for reducer, scope in zip(spec.reducers, spec.scopes, strict=True):
            args = list(islice(outputs, reducer.arity))
            if spec.matrix is not None and scope == "back":
                part = spec.matrix.part((rows, range(spec.matrix.shape[1])))
                args.append(for_blas(backend, part, inputs))
            elif scope != "columns":
                args = [(x[:, 0] if scope == "rows" else x).reshape(-1, 1) for x in args]
            found.append(reducer.tile(0, *args))
        for out, values in zip(written, outputs, strict=True):
            out[as_slice(rows)] = values[:, 0]
        return found

    results = Results(spec.reducers, width, None)
    widest = max(width, spec.matrix.shape[1] // 4) if spec.matrix else width
    with blas_threads(backend.threads):
        # Most instructions here act on one value a row, so a tile can be larger than elsewhere.
        results.fold(range(width), map(states, spans(height, 2 * TILE // widest)))
    return (results.value(), *written) if written else results.value()
