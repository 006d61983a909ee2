"""Makes a block of distances through either back end's `PairKernels`, a slab at a time.

A float64 product of the centred rows gives each square as `|a|² + |b|² - 2 a·b`. That cancels for
close pairs, so those are computed again from their differences.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mgdense.backends.block_primitives.pair_kernels import Centred, Doubt, PairKernels
from mgdense.backends.tiling import with_epilogue, with_products
from mgdense.expr.distances import Metric
from mgdense.expr.dtypes import FLOAT32, FLOAT64, DType
from mgdense.expr.formula import Fused
from mgdense.expr.work import Assemble, Multiply
from mgdense.layout import as_slice, spans

_TOLERANCES = {FLOAT32: 2.0**-24, FLOAT64: 2.0**-34}
"""The relative error that a distance from the product may have."""
_LEAST_SCRATCH = 1 << 23


def doubt_for(metric: Metric, width: int, dtype: DType) -> Doubt:
    """Centring, the norms and the product lose at most `error` times `|a|² + |b|²` of a square."""
    error, tolerance = (width + 8) * 2.0**-52, _TOLERANCES[dtype]
    if metric == "euclidean":  # the root halves the error, and the floor is for underflow
        return Doubt(error / (2 * tolerance), 2.0**-900)
    # Normalizing rounds each row's length by up to `error`, and its direction by 2**-53.
    return Doubt(2 * error / tolerance, (2.0**-49 / tolerance) ** 2 + error**2 / tolerance)


def distance_block(
    backend: Any, empty: Callable[..., Any], work: Multiply, inputs: Sequence[Any]
) -> Any:
    """`empty` makes an array of a shape and a type."""
    assert work.distance is not None
    inputs, metric = backend.resident(inputs), work.distance.metric
    if work.epilogue is not None:
        return with_epilogue(backend, work, inputs)
    kernels: PairKernels = backend.pair_kernels()
    a, b = (work.a, work.b.T) if work.order == "C" else (work.b.T, work.a)
    (m, width), n = a.shape, b.shape[0]
    out, doubt = empty((m, n), work.dtype), doubt_for(metric, width, work.dtype)
    centre = np.frombuffer(work.distance.centre)

    def centred(side: Fused, span: range) -> Centred:
        (part,), blocks = with_products(backend, [side.part((span, range(width)))], inputs, "C")
        rows = Assemble.of(part, "C", in_transit=True)
        return kernels.centred(metric, backend.run(rows, blocks), centre)

    room = min(max(work.scratch_bytes, _LEAST_SCRATCH), kernels.scratch_bytes) // 8
    most = max(room // (4 * width), 1)
    for cols in spans(n, min(most, max(math.isqrt(room), room // m))) if m else ():
        theirs = centred(b, cols)
        for rows in spans(m, min(most, room // len(cols))):
            kernels.measure(
                metric, centred(a, rows), theirs, doubt, out[as_slice(rows), as_slice(cols)]
            )
    return out if work.order == "C" else out.T
