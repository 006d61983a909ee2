"""SciPy's L-BFGS-B for a smooth function plus an L1 term."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.optimize

from mgdense.linalg.triangle import Small

# A longer memory than SciPy's costs the client little, and saves passes over the data.
_OPTIONS = {"maxcor": 25, "maxfun": np.inf, "maxls": 10, "ftol": 0, "gtol": 0}


def lbfgs(
    function: Callable[[Small], tuple[float, Small]],
    start: Small,
    l1: Small,
    max_steps: int,
    first_step: Callable[[Small], float],
    should_stop: Callable[[Small, float, Small], bool],
) -> Small:
    """Minimizes `function(x) + (l1 * abs(x)).sum()`, until rounding or overflow ends that.

    Without an L1 term, `first_step` gets the first gradient and says how far to go against it.
    After each step, `should_stop` gets the point, the value and the projected gradient's sizes.
    """
    sparse, size = np.flatnonzero(l1), start.size
    costs = np.append(l1, l1.flat[sparse])
    floor = np.where(costs > 0, 0, -np.inf)
    reached, slopes = start, costs
    with np.errstate(all="ignore"):
        known = [] if len(sparse) else [function(start)]
        # SciPy's first step has length 1, so it gets the points in units of the one that we want.
        unit = first_step(known[0][1]) if known else 1

    # A penalised entry is a difference of two that are not negative, which makes it smooth.
    def joined(split: Small) -> Small:
        x = split[:size] * unit
        x[sparse] -= split[size:]
        return x.reshape(start.shape)

    def smooth(split: Small) -> tuple[float, Small]:
        nonlocal slopes
        value, gradient = known.pop() if known else function(joined(split))
        slopes = np.append(gradient, -gradient.flat[sparse]) + costs
        if not np.isfinite(value + slopes.sum()):
            raise FloatingPointError
        return value + costs @ split, slopes * unit

    def after_step(intermediate_result: Any) -> None:
        nonlocal reached
        reached = joined(intermediate_result.x)
        sizes = np.abs(np.minimum(slopes, intermediate_result.x - floor))
        sizes[sparse] = np.maximum(sizes[sparse], sizes[size:])
        if should_stop(reached, intermediate_result.fun, sizes[:size].reshape(start.shape)):
            raise StopIteration

    with suppress(FloatingPointError), np.errstate(over="ignore", invalid="ignore"):
        scipy.optimize.minimize(
            smooth,
            np.maximum(np.append(start / unit, -start.flat[sparse]), floor),
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(floor) if len(sparse) else None,
            callback=after_step,
            options={**_OPTIONS, "maxiter": max_steps},
        )
    return reached
