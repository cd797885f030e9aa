"""Fit a quantile. On tall data, only the rows near it are solved (Portnoy and Koenker, 1997).

The solvers minimise a smoothed check loss, which is quadratic within a threshold `delta` of 0. The
rule `Smoothing` shrinks that threshold until the smoothing no longer matters, so a residual within
it counts as 0. The tolerance `tol` is relative to the median magnitude of the nonzero residuals.

A fit to a sample shows which rows lie surely above or below. Each of those two sets becomes one
row, at its mean. By Jensen's inequality that can only lower the objective, and it changes nothing
while every row stays on its side. So the smaller problem's duality gap holds for the whole.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._data.blocks import Block
from ..._data.inputs import Data
from ..._kernels.arrays import dot, weighted_quantiles
from ..._solvers import select
from ..._solvers.history import History
from ..._solvers.scale.exact import ExactQuantile
from ..._solvers.scale.smoothing import Smoothing
from ..._solvers.solve import solve
from ..._solvers.state import State
from ..._solvers.task import Guess, Task
from ..fit import Report
from .band import assign_sides
from .reduction import SideCheck, reduced_rows

# The sample is fitted to this `tol`, which is well within its own sampling error.
_SAMPLE_TOL = 1e-3
_LEAST_ROWS = 10_000  # With fewer, the fit of a sample takes as long as that of all rows.
# A row within this many standard errors of the sample's fit may yet change sides.
_BAND_ERRORS = 3.0
_TAIL_ROWS = 10  # For each column, the sample needs this many rows beyond the quantile.
# Solving all rows is as quick if the sample and the band, or the rows that changed sides, make up
# more than this share of them.
_MOST_ROW_SHARE = 0.4
_ROUNDS = 6  # Rows that changed sides are added at most this often, and then all rows are solved.
# One fit of the smaller problem gets this many Newton steps, about twice what it normally needs.
# If it lacks rows that belong near the fit, it can be very hard, and more steps would be wasted.
_ROUND_STEPS = 40
# When rows are added, the threshold is raised by this factor, so that they can move the fit.
_THRESHOLD_RISE = 8.0
# From the sample's fit to the last, the median nonzero residual seldom falls below this share.
_MEDIAN_MARGIN = 0.8


class _Plan(NamedTuple):
    sample_rows: int
    band_share: float  # the share of all rows that the band holds on each side of the fit


def _squared_shares(block: Block, _state: Any) -> float:
    return dot(block.weights, block.weights)


def _plan(task: Task) -> _Plan | None:
    """Size the sample and the band so that they cost about the same.

    Return None if solving all rows is as quick.
    """
    assert isinstance(task.rule, Smoothing)
    n, p, quantile = task.problem.count, task.problem.d + 1, task.rule.quantile
    # Uneven weights make a sample as noisy as one with this many times fewer rows (Kish, 1965).
    design_effect = n * task.problem.sum(_squared_shares)
    # A sample of m rows needs a band with the share `error / √m` on each side. The band's rows then
    # match the sample's when `m = n · error / √m`.
    error = _BAND_ERRORS * (design_effect * p * quantile * (1 - quantile)) ** 0.5
    least_rows = design_effect * _TAIL_ROWS * p / min(quantile, 1 - quantile)
    rows = int(max((n * error) ** (2 / 3), least_rows))
    share = error / rows**0.5
    saves_time = n >= _LEAST_ROWS and rows / n + 2 * share <= _MOST_ROW_SHARE
    return _Plan(rows, share) if select.is_narrow(task) and saves_time else None


def _solve(task: Task, history: History, start: Guess | None) -> State:
    return solve(task, start or Guess(task.problem.constant_fit(), near=False), history)


def _solve_exactly(task: Task, history: History) -> State:
    """Minimise the exact loss by the primal-dual method, from the constant fit."""
    assert isinstance(task.rule, Smoothing)
    problem, quantile = task.problem, task.rule.quantile
    theta = np.zeros(problem.d + 1)
    if problem.fit_intercept:
        assert problem.blocks.local
        _, y, weights = problem.blocks.local
        weights = np.ones(len(y)) if weights is None else weights
        theta[-1] = weighted_quantiles(y[weights > 0], weights[weights > 0], [quantile])[0]
    exact = task._replace(rule=ExactQuantile(quantile, task.options.tol))
    return solve(exact, Guess(theta, near=False), history)


def _task_on_rows(task: Task, data: Data, tol: float, max_iter: int, median: float = 0.0) -> Task:
    """Pose the same task on other rows.

    A positive `median` replaces their own median nonzero residual as the unit of `tol`.
    """
    assert isinstance(task.rule, Smoothing)
    return task._replace(
        problem=task.problem.on_rows(data, large=task.problem.blocks.compiled),
        rule=Smoothing(task.rule.quantile, tol, median),
        options=task.options._replace(tol=tol, max_iter=max_iter),
    )


def fit_quantile(task: Task, report: Report = None) -> State:
    problem, tol, max_iter = task.problem, task.options.tol, task.options.max_iter
    history = History(problem, report)
    if select.needs_no_smoothing(task):
        return _solve_exactly(task, history)
    plan = _plan(task)
    if not plan:
        return _solve(task, history, None)

    # A fit to a sample gives the band. The seed is made odd, because 0 would select a fixed
    # pattern of rows and not random ones.
    problem.blocks.check()
    sample = problem.blocks.sample(plan.sample_rows, task.options.seed | 1)
    sample_task = _task_on_rows(task, sample, max(tol, _SAMPLE_TOL), max_iter)
    found = _solve(sample_task, History(sample_task.problem), None)
    theta, sides = assign_sides(task, sample, found, plan.band_share)
    guess = Guess(theta, found.delta, near=False)
    # `Smoothing` sets a state's unit to its threshold times its median nonzero residual.
    assumed_median = _MEDIAN_MARGIN * (found.unit / found.delta)

    # Solve the smaller problem, and add to it the rows that have crossed the fit, until none has.
    # Leaving the loop without a result means that all rows are solved after all.
    for _ in range(_ROUNDS):
        last_iteration = min(history.iterations + _ROUND_STEPS, max_iter)
        rows = reduced_rows(problem, sides)
        smaller = _task_on_rows(task, rows, tol, last_iteration, assumed_median)
        found = _solve(smaller, history, guess)
        check = SideCheck(problem, sides, found.theta, found.delta, assumed_median)
        sides = check.sides

        # An unconverged fit may be anywhere, as when a mean row has come to lie on it. So it is
        # kept only if no row has crossed it and no iterations are left to find a better one.
        is_last_chance = not check.crossed and history.iterations >= max_iter
        if found.converged or is_last_chance:
            guess = Guess(found.theta, _THRESHOLD_RISE * found.delta, near=False)

        if check.crossed > _MOST_ROW_SHARE * problem.count:
            break
        if check.crossed:
            continue
        if not found.converged:  # No row was added, so another round would fail in the same way.
            break

        # The fit is optimal if its `tol` was measured in a unit no larger than the true one.
        median = check.median_residual()
        if median >= assumed_median:
            return found
        if median == 0:
            break
        assumed_median = _MEDIAN_MARGIN * median
    return _solve(task, history, guess)
