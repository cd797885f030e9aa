"""Turn a solver's result into a fit, for tied targets and for factors too."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._data.blocks import Block
from .._data.problem import Problem, median
from .._kernels.arrays import TIE, Array
from .._linalg.penalty import Penalty
from .._solvers.state import History, Record, State, Weighted
from .._solvers.task import Guess, Task
from .._solvers.threshold import GAUSSIAN_MAD, FixedThreshold, MedianRule
from .collinear import canonical, is_determined
from .levels import Singletons, references, with_references
from .solve import begin_warm, check_solver, has_gram, solve

# Tied targets
# ------------
# Find a scale where most targets tie, as spending and claims do at 0.
#
# The threshold's rule then has no positive solution. The threshold falls to its floor, and the fit
# ignores the other rows, which are those of interest. So their median residual sets the scale.

# Rows that fit exactly are left off the fit by a few thresholds at its floor, and never by so many.
_FLOORS_OF_ZERO = 1000


def _tied_share(block: Block, tie: float) -> float:
    return float(block.weights @ (block.y == tie))


def tied_share(problem: Problem) -> float:
    """Return the share of the weight whose target is the median."""
    return problem.sum(_tied_share, problem.median_target)


def _off_tie(block: Block, r: Array, tie: float) -> Weighted:
    return np.abs(r), block.weights * (block.y != tie)


def scale_off_ties(problem: Problem, state: State) -> float:
    """Return the scale of the rows off the tie, at a fit whose threshold is at its floor.

    It is 0 unless over half of the weight ties, or if the other rows mostly fit exactly too.
    """
    if not state.at_floor or tied_share(problem) <= 0.5 + TIE:
        return 0.0
    middle = median(state.point.sum, _off_tie, problem.median_target)
    is_exact = middle <= _FLOORS_OF_ZERO * problem.floored(0.0, state.theta)
    return 0.0 if is_exact else middle / GAUSSIAN_MAD


def past_ties(task: Task, state: State, history: History) -> State:
    """If ties have taken Huber's threshold to its floor, fit again at that of the other rows."""
    rule = task.rule
    if not (isinstance(rule, MedianRule) and (scale := scale_off_ties(task.problem, state))):
        return state
    # The second fit gets iterations of its own, since the fall to the floor takes many.
    options = task.options._replace(max_iter=history.iterations + task.options.max_iter)
    task = task._replace(rule=FixedThreshold(rule.epsilon * scale), options=options)
    return solve(task, Guess(state.theta, near=False), history)._replace(tied_scale=scale)


# The fit
# -------
# Run a fitting procedure under the conventions for factors, which are categorical columns.
#
# Without a penalty, rows that are alone in a level are set aside while the procedure runs. What
# collinear columns leave open is then settled, and each factor gets a reference level, whose
# coefficient is 0.

_NONE = np.empty(0, np.intp)
Report = Callable[[Record], None] | None
Procedure = Callable[[Task, Report], State]


class Fit(NamedTuple):
    theta: Array  # Unlike the state's, it follows the conventions of categorical columns.
    state: State
    task: Task  # the task as it was solved, without any rows that were set aside

    @property
    def scale(self) -> float:
        return self.state.tied_scale or self.task.rule.scale(self.task.problem, self.state)

    @property
    def least_scale(self) -> float:
        return self.task.problem.floored(0.0, self.state.theta)


def descend(task: Task, report: Report = None, start: Guess | None = None) -> State:
    """Minimise a convex loss. `start`, if given, comes from a user's earlier fit."""
    history = History(task.problem, report)
    state = begin_warm(task, start).run(history) if start else solve(task, None, history)
    if not (start or state.n_iter):  # Finding the start was a step too.
        history.records[-1]["epoch"] = 1.0
        state = state._replace(n_iter=1)
    return past_ties(task, state, history)


def fit(
    task: Task, procedure: Procedure = descend, report: Report = None, indicators: Array = _NONE
) -> Fit:
    """Run `procedure`. Without a penalty, settle what the data leaves open.

    Unless there is a constraint, all levels are free while the solver runs, which conditions the
    problem far better. `indicators` lists the columns that stand for gaps.
    """
    check_solver(task)
    whole = task.problem
    factors, intercept = whole.shape.factors, whole.fit_intercept
    if factors and not (task.penalty.shrinks or task.penalty.smooth):
        # Under a constraint, the choice of reference changes the fit.
        pinned = references(factors, whole.level_weights, intercept)
        task = task._replace(problem=whole.with_pinned(pinned))
    if task.penalty != Penalty():
        state = procedure(task, report)
        return Fit(state.theta, state, task)
    # A factor's dummies sum to 1, so an intercept changes no fitted value. The solver always gets
    # one, since that lets it centre the columns.
    if factors and not intercept:
        whole = Problem(whole.blocks, fit_intercept=True)
    alone = Singletons.of(whole.blocks)
    blocks = whole.blocks if alone.everything else alone.left_out(whole.blocks)
    task = task._replace(problem=whole if blocks is whole.blocks else Problem(blocks, True))
    state = procedure(task, report)
    theta = alone.fitted(whole.blocks, state.theta)
    # On wide sparse columns, conjugate gradients find the shortest solution by themselves.
    may_be_open = factors or has_gram(task)
    if may_be_open and (
        len(alone.rows) or not is_determined(task.problem, state.model and state.model.hessian)
    ):
        theta = canonical(whole, theta, indicators)
    if factors:
        theta = with_references(theta, factors, whole.level_weights, intercept)
    return Fit(theta, state, task)
