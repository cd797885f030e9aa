"""An MM-estimate (Yohai, 1987): the S-estimate's scale, and an efficient descent from its fit."""

from .._kernels.s_search import TUNING
from . import initialize
from .driver import minimise
from .fit import Report, descend
from .history import History
from .levels import count_parameters
from .methods.newton import Newton
from .objective.residuals import evaluate
from .s_search import numeric_columns, search
from .scale.fixed_point import MedianRule
from .scale.m_scale import FixedBisquare, MScale
from .scale.rule import MAD_TO_SD
from .task import Outcome, Task

_GUESS_RTOL = 0.1  # of a first threshold


def fit_mm(task: Task, report: Report = None) -> Outcome:
    problem, rule = task.problem, task.rule
    assert isinstance(rule, FixedBisquare)
    p = count_parameters(problem)
    if problem.count <= p:  # every row can be fitted, which any loss will do
        numeric_columns(problem)
        return descend(task._replace(rule=MedianRule(rule.tuning)), report)
    history, share = History(problem, report), (1 - p / max(problem.weight, problem.count)) / 2
    theta, delta = search(problem, share, task.settings.seed)
    if not delta:
        sizes = evaluate(problem, theta, rule.loss(1.0), None)[0].residuals
        delta = TUNING * sizes.median(_GUESS_RTOL) / MAD_TO_SD
    first = task._replace(rule=MScale(share))
    found = minimise(
        first, initialize.begin(first, (Newton,), (theta, problem.floored(delta, theta))), history
    )
    if found.status.reading.at_floor:
        return found._replace(n_iter=max(found.n_iter, 1))
    second = task._replace(rule=FixedBisquare(rule.tuning, found.status.reading.wanted / TUNING))
    last = minimise(second, initialize.begin(second, (Newton,), (found.theta, 0.0)), history)
    if found.converged:
        return last
    excess = max(last.status.excess, found.status.excess)
    return last._replace(
        status=last.status._replace(done=False, excess=excess, reading=found.status.reading)
    )
