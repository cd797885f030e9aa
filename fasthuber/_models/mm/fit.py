"""Compute an MM-estimate (Yohai, 1987) in two stages, both with the bisquare loss.

The first stage is the S-estimate: the fit whose residuals have the least M-scale. That is the scale
at which their mean loss is a given `share` of the greatest loss. The second stage holds the scale
fixed, and descends from that fit with a wider threshold, which is more efficient.

`numeric` lists the columns that are neither dummies nor levels of a categorical column.
"""

from ..._kernels.arrays import Array
from ..._kernels.loss import Bisquare
from ..._linalg.hessian import FullHessian
from ..._linalg.matrix_free import WeightedRows
from ..._linalg.penalty import Penalty
from ..._linalg.subproblem import Subproblem
from ..._solvers.history import History
from ..._solvers.point import evaluate
from ..._solvers.problem import Problem
from ..._solvers.scale.fixed_point import MedianRule
from ..._solvers.scale.m_scale import TUNING, FixedBisquare, MScale
from ..._solvers.scale.rule import GAUSSIAN_MAD
from ..._solvers.solve import solve
from ..._solvers.state import State
from ..._solvers.task import Guess, Task
from ..fit import Report, descend
from ..levels import count_parameters
from ..ties import scale_off_ties
from .dummies import numeric_columns, with_lost_levels
from .starts import find_starts

# The median behind a first threshold is found to this relative error, as it is only a guess.
_GUESS_RTOL = 0.1
_RANKING_TOL = 1e-4  # Minima are compared by scales that are right to about this share.
# The rank is exact up to this many columns, since its cost grows with their cube.
_MOST_RANKED_COLUMNS = 2000
# The rank hardly moves the scale if the columns number less than this share of the rows.
_NEGLIGIBLE_SHARE = 1e-3
# A stage makes at most this many descents. Each loses far fewer levels than the one before.
_DESCENTS = 4


def _descend(task: Task, numeric: Array, guess: Guess, history: History) -> State:
    """Descend from `guess`, and again whenever refitting the lost levels gives a better start.

    A level is lost if the fit rejects most of its rows.
    """
    for descents_left in reversed(range(_DESCENTS)):
        found = solve(task, guess, history)
        if not (descents_left and found.converged) or found.at_floor:
            break
        if (theta := with_lost_levels(task.problem, numeric, found.theta, found.delta)) is None:
            break
        guess = Guess(theta, found.delta)
    return found


def _with_threshold(problem: Problem, theta: Array, delta: float) -> Guess:
    """Pair `theta` with the threshold `delta`, or if that is 0, with one from the median |r|."""
    if not delta:
        median = evaluate(problem, theta, Bisquare(1.0), None).median(_GUESS_RTOL)
        delta = TUNING * median / GAUSSIAN_MAD
    return Guess(theta, problem.floored(delta, theta))


def _rank(problem: Problem) -> int:
    """Count the parameters that the rows determine."""
    if problem.d > _MOST_RANKED_COLUMNS or problem.d < _NEGLIGIBLE_SHARE * problem.count:
        return count_parameters(problem)
    rows = WeightedRows.equal(problem)
    system = Subproblem(
        problem, rows.hessian(FullHessian, rows.sums(FullHessian)), Penalty()
    ).system
    return int(system.usable.sum()) - system.null.shape[1] + problem.fit_intercept


def _s_estimate(task: Task, numeric: Array, share: float, history: History) -> State:
    """Find the S-estimate. Several starts are first ranked by descents to a loose tolerance."""
    problem, options = task.problem, task.options
    starts = [
        _with_threshold(problem, start.theta, start.delta)
        for start in find_starts(problem, numeric, share, options.seed)
    ]
    if len(starts) > 1:
        loose_task = task._replace(
            options=options._replace(tol=max(options.tol, _RANKING_TOL), certified=False)
        )
        best = min(
            (_descend(loose_task, numeric, start, history) for start in starts),
            key=lambda state: state.wanted,
        )
        starts = [Guess(best.theta, best.delta)]
    return _descend(task, numeric, starts[0], history)


def fit_mm(task: Task, report: Report = None) -> State:
    """Run both stages. The result has converged only if both have."""
    problem, rule = task.problem, task.rule
    assert isinstance(rule, FixedBisquare)
    problem.blocks.check()
    numeric = numeric_columns(problem)
    if problem.count <= count_parameters(problem):
        # Every row can be fitted exactly, and any loss finds that fit.
        return descend(task._replace(rule=MedianRule(rule.tuning)), report)
    history = History(problem, report)
    # With p parameters and n rows, a share of (1 − p/n) / 2 allows for the degrees of freedom.
    share = (1 - _rank(problem) / max(problem.weight, problem.count)) / 2
    first = _s_estimate(task._replace(rule=MScale(share)), numeric, share, history)
    # A threshold at its floor means a scale of 0. Unless ties caused that, the fit is exact.
    tied_scale = scale_off_ties(problem, first)
    if first.at_floor and not tied_scale:
        return first._replace(n_iter=max(first.n_iter, 1))
    second = task._replace(rule=FixedBisquare(rule.tuning, tied_scale or first.wanted / TUNING))
    last = _descend(second, numeric, Guess(first.theta), history)
    last = last._replace(first_stage=first.theta, tied_scale=tied_scale)
    if first.converged:
        return last
    return last._replace(
        converged=False, excess=max(last.excess, first.excess), mismatch=first.mismatch
    )
