"""Finds the best model: by L-BFGS, and by Newton's method where that cannot be trusted."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import scipy.special

from mgdense.backends.cpu.products import blas_threads
from mgdense.estimators.base import Moments
from mgdense.estimators.fitting.coordinates import Coordinates
from mgdense.estimators.fitting.lbfgs import lbfgs
from mgdense.estimators.fitting.newton import Outcome, StepLog
from mgdense.estimators.fitting.objective import Objective, with_origin
from mgdense.estimators.fitting.rotation import rotated_newton
from mgdense.linalg.triangle import Small

_HANDOVER = 1e-3  # a decrement from which Newton's method needs one Hessian
_MOST_ROUNDING = 1e-6


def optimum(
    objective: Objective,
    moments: Moments,
    start: Small | None,
    first_gradient: Small | None,
    tol: float,
    max_steps: int,
    log: StepLog,
) -> Outcome:
    """`moments` are those of X's columns. Without a `start`, it begins at the constant model.

    `first_gradient` is the value of `objective.constant_gradient()`, if the caller has it.
    """
    axes = Coordinates(objective, moments)
    start = _constant_model(objective) if start is None else start
    # Newton's steps cost more, by a factor that grows with the model.
    budget = min(3 * max_steps // 4, 20 + start.size // 8)
    goal = tol if axes.are_well_scaled else max(tol, _HANDOVER)
    units, is_measured, decrement = axes.gradient_units(), False, np.inf
    # NumPy's and SciPy's BLAS threads would spin against each other for longer than a pass takes.
    one_thread = ExitStack()

    def on_data(method: Callable[[Small], Any], point: Small) -> Any:
        """Lifts the limit on threads for a pass, which may run in this process."""
        model = axes.model(point)
        one_thread.close()
        result = method(model)
        one_thread.enter_context(blas_threads(1))
        return result

    def function(point: Small) -> tuple[float, Small]:
        nonlocal first_gradient
        if first_gradient is None:
            value, gradient = on_data(objective.smooth, point)
        else:
            value = scipy.special.entr(objective.shares).sum()
            gradient, first_gradient = np.append(first_gradient, 0)[:, None], None
        return value, axes.gradient(gradient)

    def should_stop(point: Small, value: float, gradient: Small) -> bool:
        nonlocal units, is_measured, decrement
        log.append(value)
        if axes.are_well_scaled and not is_measured and (gradient / units).max() <= goal:
            units, is_measured = on_data(axes.gradient_units, point), True
        if units is None:
            return True
        decrement = (gradient / units).max()
        return bool(decrement <= goal and is_measured == axes.are_well_scaled)

    if budget:
        l1 = objective.l1 / axes.scale
        with one_thread:
            one_thread.enter_context(blas_threads(1))
            best = lbfgs(function, axes.point(start), l1, budget, axes.first_step, should_stop)
            start = axes.model(best)
    if is_measured and units is not None and decrement <= tol:
        return Outcome(start, decrement, True, by_newton=False)
    return rotated_newton(objective, moments, start, tol, max_steps, log)


def round_model(objective: Objective, found: Outcome, shift: Small) -> Small:
    """The model for X plus `shift`, in X's type unless it would then be no optimum."""
    best = objective.least_penalised(found.model)
    exact = objective.balanced(with_origin(best, -shift))
    if (dtype := objective.x.dtype) == np.float64:
        return exact
    with np.errstate(all="ignore"):
        # The coefficients first, so that the intercept makes up for their rounding.
        model = with_origin(np.vstack((best[:-1].astype(dtype), best[-1])), -shift)
        model = objective.balanced(model).astype(dtype)
        if found.by_newton:  # large terms may cancel
            loss = objective.precise().loss
            after, before = (loss(with_origin(m, shift.astype(float)))[0] for m in (model, exact))
            model = model if after <= before * (1 + _MOST_ROUNDING) else exact
    return model if np.isfinite(model).all() else exact


def _constant_model(objective: Objective) -> Small:
    """The best model that ignores X."""
    model = np.zeros((len(objective.l2), objective.width))
    if objective.can_centre and objective.shares.all():
        logs = np.log(objective.shares)
        model[-1] = logs[1] - logs[0] if len(logs) == 2 else logs - logs.mean()
    return model
