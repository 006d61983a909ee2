"""SciPy's L-BFGS-B for a smooth objective plus an L1 term."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from mgdense.linalg.triangle import Small

Objective = Callable[[Small], tuple[float, Small]]

# A longer memory than SciPy's costs the client little, and saves passes over the data.
_OPTIONS = {"maxcor": 25, "maxfun": np.inf, "ftol": 0}


class Minimum(NamedTuple):
    x: Small
    gradient_size: float
    """The largest entry of the projected gradient."""
    n_iter: int


def minimize(
    objective: Objective,
    start: Small,
    l1: Small,
    tol: float,
    max_iter: int,
    on_step: Callable[[float], None],
) -> Minimum:
    """Minimizes `objective(x) + l1 @ abs(x)`, and reports the value after each step."""
    sparse, size = np.flatnonzero(l1), len(start)

    # A penalised entry is a difference of two that are not negative, which makes it smooth.
    def joined(split: Small) -> Small:
        x = split[:size].copy()
        x[sparse] -= split[size:]
        return x

    costs = np.concatenate((l1, l1[sparse]))

    def smooth(split: Small) -> tuple[float, Small]:
        value, gradient = objective(joined(split))
        return value + costs @ split, np.concatenate((gradient, -gradient[sparse])) + costs

    floor = np.where(costs > 0, 0, -np.inf)
    point = np.maximum(np.concatenate((start, -start[sparse])), floor)
    function: Objective = smooth
    offset, steps = 0.0, 0

    def report(intermediate_result: Any) -> None:
        on_step(offset + intermediate_result.fun)

    for _ in range(2):
        result = scipy.optimize.minimize(
            function,
            point,
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(floor) if len(sparse) else None,
            callback=report,
            options={**_OPTIONS, "maxiter": max_iter - steps, "gtol": tol},
        )
        point, steps = result.x, steps + result.nit
        left = np.abs(np.minimum(result.jac, point - floor)).max()
        if left <= tol or steps >= max_iter or function is not smooth:
            break
        offset, gradient = smooth(point)
        function = _from_gradients(smooth, point, gradient)
    return Minimum(joined(point), float(left), steps)


def _from_gradients(objective: Objective, origin: Small, first: Small) -> Objective:
    """The objective's change from `origin`, by the trapezoid rule.

    Near the minimum, rounding hides the change in the value long before it hides the gradient.
    """

    def change(x: Small) -> tuple[float, Small]:
        gradient = objective(x)[1]
        return float((first + gradient) @ (x - origin)) / 2, gradient

    return change
