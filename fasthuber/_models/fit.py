"""Turn a solver's result into a fit, for tied targets and for factors too."""

from collections.abc import Callable

import numpy as np

from .._data.blocks import Block
from .._data.problem import Problem, median
from .._kernels.arrays import TIE, Array, Weighted
from .._linalg.penalty import NO_PENALTY
from .._solvers.loop import Fit, History, Report
from .._solvers.state import State
from .._solvers.task import Guess, Task
from .._solvers.threshold import GAUSSIAN_MAD, FixedThreshold, MedianRule
from .collinear import canonical, is_determined
from .levels import Singletons, references, with_references
from .solve import Continuation, check_solver, is_narrow, solve

# Tied targets
# ------------
# Where most targets tie, as spending and claims do at 0, the threshold's rule has no positive
# solution. The threshold falls to its floor, and the fit ignores the other rows, which are those of
# interest. So their median residual sets the scale.

# Rows that fit exactly are left off the fit by a few thresholds at its floor, and never by so many.
_FLOORS_OF_ZERO = 1000


def _tied_share(block: Block, tie: float) -> float:
    return float(block.weights @ (block.y == tie))


def tied_share(problem: Problem) -> float:
    """Return the share of the weight whose target is the median."""
    return problem.sum(_tied_share, problem.median_target)


def _off_tie(block: Block, r: Array, tie: float) -> Weighted:
    return Weighted(np.abs(r), block.weights * (block.y != tie))


def scale_off_ties(problem: Problem, state: State) -> float:
    """Return the scale of the rows off the tie, at a fit whose threshold is at its floor.

    It is 0 unless over half of the weight ties, or if the other rows mostly fit exactly too.
    """
    if not state.at_floor or tied_share(problem) <= 0.5 + TIE:
        return 0.0
    middle = median(state.point.sum, _off_tie, problem.median_target)
    is_exact = middle <= _FLOORS_OF_ZERO * problem.floored(0.0, state.theta)
    return 0.0 if is_exact else middle / GAUSSIAN_MAD


def past_ties(found: Fit, history: History) -> Fit:
    """If ties have taken Huber's threshold to its floor, fit again at that of the other rows."""
    problem, task, rule = found.problem, found.task, found.task.rule
    if not (isinstance(rule, MedianRule) and (scale := scale_off_ties(problem, found))):
        return found
    # The second fit gets iterations of its own, since the fall to the floor takes many.
    max_iter = history.iterations + task.max_iter
    task = task._replace(rule=FixedThreshold(rule.epsilon * scale), max_iter=max_iter)
    found = solve(problem, task, Guess(found.theta, near=False), history)
    found.tied_scale = scale
    return found


# The fit
# -------
# Without a penalty, rows that are alone in a level are set aside while the solver runs. What
# collinear columns leave open is then settled, and each factor gets a reference level, whose
# coefficient is 0.

Procedure = Callable[[Problem, Task, History], Fit]


def descend(problem: Problem, task: Task, history: History, start: Guess | None = None) -> Fit:
    """Minimise a convex loss. `start`, if given, comes from a user's earlier fit."""
    found = Continuation(problem, start, is_warm=True).solve(task, history)
    if not (start or found.n_iter):  # Finding the start was a step too.
        found.n_iter = 1
        found.history[-1]["epoch"] = 1.0
    return past_ties(found, history)


def fit(problem: Problem, task: Task, report: Report = None, procedure: Procedure = descend) -> Fit:
    """Run `procedure`. The result's problem gives no weight to the rows that were set aside.

    Unless there is a constraint, all levels are free while the solver runs, which conditions the
    problem far better.
    """
    check_solver(problem, task)
    factors, intercept = problem.shape.factors, problem.fit_intercept
    whole = rows = problem
    if task.penalty == NO_PENALTY:
        # A factor's dummies sum to 1, so an intercept changes no fitted value. The solver always
        # gets one, since that lets it centre the columns.
        whole = rows = Problem(problem.blocks, True) if factors and not intercept else problem
        alone = Singletons.of(whole.blocks)
        if len(alone.rows) and not alone.everything:
            rows = Problem(alone.left_out(whole.blocks), True)
    elif factors and not task.penalty.shrinks:
        # Under a constraint, the choice of reference changes the fit.
        rows = problem.with_pinned(references(factors, problem.level_weights, intercept))
    found = procedure(rows, task, History(rows, report))
    found.problem, found.task = rows, task
    if task.penalty == NO_PENALTY:
        found.coefficients = _settled(found, whole, alone, intercept)
    return found


def _settled(found: Fit, whole: Problem, alone: Singletons, intercept: bool) -> Array:
    """Fit the lone rows, and choose among the coefficients that fit the `whole` equally well."""
    theta, factors = alone.fitted(whole.blocks, found.theta), whole.shape.factors
    # On wide sparse columns, conjugate gradients find the shortest solution by themselves.
    if factors or is_narrow(whole, found.task):
        hessian = found.model.hessian if found.model else None
        if len(alone.rows) or not is_determined(found.problem, hessian):
            theta = canonical(whole, theta)
    return with_references(theta, factors, whole.level_weights, intercept) if factors else theta
