"""An MM-estimate (Yohai, 1987): the S-estimate's scale, and an efficient descent from its fit."""

from ..._kernels.arrays import Array
from ..._kernels.loss import Bisquare
from ..._solvers.history import History
from ..._solvers.point import evaluate
from ..._solvers.problem import Problem
from ..._solvers.scale.fixed_point import MedianRule
from ..._solvers.scale.m_scale import TUNING, FixedBisquare, MScale
from ..._solvers.scale.rule import MAD_TO_SD
from ..._solvers.solve import solve
from ..._solvers.state import State
from ..._solvers.task import Guess, Task
from ..fit import Report, descend
from ..levels import count_parameters
from .dummies import numeric_columns, with_lost_levels
from .search import search

_GUESS_RTOL = 0.1  # of a first threshold
_DESCENTS = 4  # each may lose a few levels, far fewer than the one before


def _descend(task: Task, numeric: Array, guess: Guess, history: History) -> State:
    for left in reversed(range(_DESCENTS)):
        found = solve(task, guess, history)
        if not (left and found.converged) or found.at_floor:
            break
        if (theta := with_lost_levels(task.problem, numeric, found.theta, found.delta)) is None:
            break
        guess = Guess(theta, found.delta)
    return found


def _with_threshold(problem: Problem, theta: Array, delta: float) -> Guess:
    delta = (
        delta
        or TUNING * evaluate(problem, theta, Bisquare(1.0), None).median(_GUESS_RTOL) / MAD_TO_SD
    )
    return Guess(theta, problem.floored(delta, theta))


def fit_mm(task: Task, report: Report = None) -> State:
    problem, rule = task.problem, task.rule
    assert isinstance(rule, FixedBisquare)
    problem.blocks.check()
    p, numeric = count_parameters(problem), numeric_columns(problem)
    if problem.count <= p:  # every row can be fitted, which any loss will do
        return descend(task._replace(rule=MedianRule(rule.tuning)), report)
    history, share = History(problem, report), (1 - p / max(problem.weight, problem.count)) / 2
    first = task._replace(rule=MScale(share))
    starts = search(problem, numeric, share, task.options.seed)
    minima = (
        _descend(first, numeric, _with_threshold(problem, start.theta, start.delta), history)
        for start in starts
    )
    found = min(minima, key=lambda state: state.wanted)
    if found.at_floor:
        return found._replace(n_iter=max(found.n_iter, 1))
    second = task._replace(rule=FixedBisquare(rule.tuning, found.wanted / TUNING))
    last = _descend(second, numeric, Guess(found.theta), history)
    if found.converged:
        return last
    excess = max(last.excess, found.excess)
    return last._replace(converged=False, excess=excess, mismatch=found.mismatch)
