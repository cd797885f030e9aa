"""An MM-estimate (Yohai, 1987): the S-estimate's scale, and an efficient descent from its fit."""

from .._kernels.jit import Array
from .._kernels.s_search import TUNING
from . import initialize
from .driver import minimise
from .dummies import numeric_columns, with_lost_levels
from .fit import Report, descend
from .history import History
from .initialize import Guess
from .levels import count_parameters
from .methods.newton import Newton
from .objective.residuals import Residuals
from .problem import Problem
from .s_search import search
from .scale.fixed_point import MedianRule
from .scale.m_scale import FixedBisquare, MScale
from .scale.rule import MAD_TO_SD
from .task import Outcome, Task

_GUESS_RTOL = 0.1  # of a first threshold
_DESCENTS = 4  # each may lose a few levels, far fewer than the one before


def _descend(task: Task, numeric: Array, guess: Guess, history: History) -> Outcome:
    for left in reversed(range(_DESCENTS)):
        found = minimise(task, initialize.begin(task, (Newton,), guess), history)
        if not (left and found.converged) or found.status.reading.at_floor:
            break
        if (theta := with_lost_levels(task.problem, numeric, found.theta, found.delta)) is None:
            break
        guess = theta, found.delta
    return found


def _with_threshold(problem: Problem, theta: Array, delta: float) -> Guess:
    delta = delta or TUNING * Residuals(problem, theta).median(_GUESS_RTOL) / MAD_TO_SD
    return theta, problem.floored(delta, theta)


def fit_mm(task: Task, report: Report = None) -> Outcome:
    problem, rule = task.problem, task.rule
    assert isinstance(rule, FixedBisquare)
    problem.blocks.check()
    p, numeric = count_parameters(problem), numeric_columns(problem)
    if problem.count <= p:  # every row can be fitted, which any loss will do
        return descend(task._replace(rule=MedianRule(rule.tuning)), report)
    history, share = History(problem, report), (1 - p / max(problem.weight, problem.count)) / 2
    first = task._replace(rule=MScale(share))
    starts = search(problem, numeric, share, task.settings.seed)
    minima = (
        _descend(first, numeric, _with_threshold(problem, *start), history) for start in starts
    )
    found = min(minima, key=lambda outcome: outcome.status.reading.wanted)
    if found.status.reading.at_floor:
        return found._replace(n_iter=max(found.n_iter, 1))
    second = task._replace(rule=FixedBisquare(rule.tuning, found.status.reading.wanted / TUNING))
    last = _descend(second, numeric, (found.theta, 0.0), history)
    if found.converged:
        return last
    excess = max(last.status.excess, found.status.excess)
    return last._replace(
        status=last.status._replace(done=False, excess=excess, reading=found.status.reading)
    )
