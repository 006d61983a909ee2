"""Newton's method, which works in any units and despite outliers."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.special

from mgdense.estimators.fitting.curvature import Hessian, hessian
from mgdense.estimators.fitting.objective import Objective, scores_of, with_origin
from mgdense.linalg.triangle import Small

_SMALL_CHANGE = 0.03  # in the log-probabilities, over which the Hessian changes by as much
_ROUNDED_CHANGE = 1e-7
_LARGE_CHANGE = 0.3
_NEGLIGIBLE = 1e-8  # of the loss of a model that ignores X
_FLAT = 0.1  # of the first slope
_MOST_TRIALS = 64


class Outcome(NamedTuple):
    model: Small
    change: float
    """The most that the last step changed a log-probability."""
    converged: bool
    by_newton: bool = True


class StepLog(list[float]):
    """The objective after each step, which a progress bar shows too."""

    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def append(self, value: float) -> None:
        super().append(float(value))
        self._bar.set_postfix(objective=f"{value:.8g}", refresh=False)
        self._bar.update()


class _Point(NamedTuple):
    model: Small
    value: float
    gradient: Small


def newton(objective: Objective, model: Small, tol: float, max_steps: int, log: StepLog) -> Outcome:
    """Stops once a full step changes no log-probability by more than `tol`.

    A small Newton decrement is not enough. An outlier's curvature keeps it small far from the
    optimum, but each step then changes that row's log-probability by 1 or more.
    """
    objective = objective.precise()
    point, curvature, change = _evaluate(objective, model), None, np.inf
    negligible, may_exclude = _NEGLIGIBLE * scipy.special.entr(objective.shares).sum(), True
    while len(log) < max_steps:
        curvature = curvature or hessian(objective, point.model)
        centre = np.append(curvature.centre, 0)[:, None]
        gradient = point.gradient - centre * point.gradient[-1]
        step, is_exact = _step(objective, curvature, point.model, gradient)
        before, change = change, curvature.largest_change(step)
        step = objective.balanced(with_origin(step, -curvature.centre))
        slope = _slope(objective, point, step, point.model + 1e-9 * step)
        if is_exact and change <= tol:
            log.append(point.value + min(slope, 0) / 2)
            return Outcome(point.model + step, change, True)
        if change < _SMALL_CHANGE or not slope < 0:
            point = _evaluate(objective, point.model + step)
        else:
            point = _line_search(objective, point, step, slope)
        log.append(point.value)
        if before <= change < _ROUNDED_CHANGE:
            break
        # Only rows with next to no loss may still move: outliers, or those that a plane separates.
        # They would take many more steps, or never stop, so the others are fitted alone.
        is_stuck = may_exclude and change > _LARGE_CHANGE and abs(slope) <= negligible
        if is_stuck and (rest := objective.without_falling(scores_of(objective.x, step))):
            found = newton(rest, point.model, tol, max_steps, log)
            if objective.loss(found.model)[0] <= rest.loss(found.model)[0] + 100 * negligible:
                return found
            may_exclude = False
        if not change < min(_SMALL_CHANGE, before / 4):
            curvature = None
    return Outcome(point.model, change, False)


def _evaluate(objective: Objective, model: Small) -> _Point:
    value, gradient = objective.smooth(model)
    return _Point(model, value + float((objective.l1 * np.abs(model)).sum()), gradient)


def _slope(objective: Objective, point: _Point, step: Small, side: Small) -> float:
    """Along `step`, with the signs of `side` for the L1 term."""
    return float(np.vdot(point.gradient + objective.l1 * np.sign(side), step))


def _step(
    objective: Objective, curvature: Hessian, model: Small, gradient: Small
) -> tuple[Small, bool]:
    """Minimizes the quadratic model. An entry with an L1 term stops at 0, and then stays there."""
    l1, is_sparse = objective.l1, np.broadcast_to(objective.l1 > 0, model.shape)
    signs = np.where(model == 0, -np.sign(gradient), np.sign(model)) * is_sparse
    free = ~is_sparse | (model != 0) | (np.abs(gradient) > l1)
    free[-1] &= objective.has_intercept
    slopes = gradient + l1 * signs
    step, bend = np.zeros((2, *model.shape))
    while free.any():
        more, is_exact = curvature.solve(free, -slopes - bend)
        if not (crosses := signs * (model + step + more) < 0).any():
            return step + more, is_exact
        # Stopping all of them at once is quicker, but only the first is sure to help.
        trial = np.where(crosses, -model, step + more)
        trial_bend = curvature.times(trial)
        if np.vdot(slopes + trial_bend / 2, trial) < np.vdot(slopes + bend / 2, step):
            step, bend = trial, trial_bend
        else:
            reach = np.where(crosses, -(model + step) / np.where(crosses, more, 1), np.inf)
            crosses = reach <= reach.min()
            step = np.where(crosses, -model, step + reach.min() * more)
            bend = curvature.times(step)
        free &= ~crosses
    return step, True


def _line_search(objective: Objective, start: _Point, step: Small, slope: float) -> _Point:
    """A point along `step` that is lower and nearly flat, found by its slope.

    The distance may be many powers of ten from 1, and rounding hides changes in the value first.
    """
    reaches_zero = ((objective.l1 > 0) & (start.model != 0) & (start.model + step == 0)).any()
    best, low, high, length = start, 0.0, np.inf, 1.0
    for _ in range(_MOST_TRIALS):
        with np.errstate(all="ignore"):
            point = _evaluate(objective, start.model + length * step)
            found = _slope(objective, point, step, start.model + length * (1 - 1e-9) * step)
        if found <= 0 or point.value < best.value:
            best = point
            if abs(found) <= -_FLAT * slope or (found <= 0 and length == 1 and reaches_zero):
                break
        low, high = (length, high) if found <= 0 else (low, length)
        if high == np.inf:
            length *= max(2, length)
        else:
            length = np.sqrt(low) * np.sqrt(high) if low else high * min(0.5, high)
        if not low < length < high:
            break
    return best
