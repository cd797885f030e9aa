"""Where a fit starts: from nothing, from a fit to a sample, or from an earlier fit."""

import numpy as np

from .._data.blocks import LocalBlocks
from .._data.inputs import LARGEST, Data
from .._kernels.jit import Array
from . import select
from .driver import minimise
from .history import History
from .methods.newton import measure
from .methods.small import DIGITS_ROWS, SmallProblem, kernel_rule
from .methods.solver import Settings
from .problem import Problem
from .scale.rule import Reading
from .scale.search import Search
from .task import Method, Outcome, Start, Task

Guess = tuple[Array, float]  # theta and a threshold, which is 0 if there is none

_SAMPLE_SHARE = 8  # a sample with more than one row in so many saves too little
_SAMPLE_ROWS, _LEAST_SAMPLE = 2000, 500  # the median then has an error of about 2.5%
_ROWS_A_COLUMN, _LEAST_ROWS_A_COLUMN = 80, 10  # fitted values, one of about a tenth of the noise
_SAMPLE_VALUES = 1 << 20  # its dense copy takes at most 8 MB
_WILD_START = 2.0  # of mean ψ², a gap which shows that the sample took some columns for collinear
_SAMPLE_SETTINGS = Settings("newton", tol=1e-3, max_iter=30)  # well within its own error


def cold(task: Task) -> Start:
    problem = task.problem
    if select.is_compiled(task) and (start := _compiled(task, None)):
        return start
    if select.is_narrow(task) and (guess := _from_sample(task)):
        start = begin(task, select.methods(task, tall_and_near=True), guess)
        if not np.inf > start.step.estimate > _WILD_START * start.step.point.totals.squares:
            return start
    start = begin(task, select.methods(task), (problem.constant_fit(), 0.0), near=False)
    mismatch = 0.0 if task.rule.fixed else np.inf
    return start._replace(reading=Reading(start.search.delta, mismatch))


def warm(task: Task, guess: Guess) -> Start:
    """From coefficients that may be optimal already, or may be those of other data."""
    theta = np.append(
        task.penalty.project(guess[0][:-1]), guess[0][-1] * task.problem.fit_intercept
    )
    theta[task.problem.pinned] = 0.0
    if select.is_compiled(task) and (start := _compiled(task, (theta, guess[1]))):
        return start
    start = begin(task, select.methods(task), (theta, guess[1]))
    status = task.stopping.assess(start.step)
    if not status.settled:
        return start
    checked = measure(task.problem, theta, task.request(start.search.delta, status))
    return start._replace(step=checked) if task.stopping.assess(checked).done else start


def resumed(task: Task, last: Outcome, growth: float) -> Start:
    """From the fit at a nearby penalty. The threshold is expected to grow by that factor."""
    step, search, solver, successors, _ = last.end
    theta, at_floor = step.point.theta, last.status.reading.at_floor
    delta = task.rule.first(task.problem, theta, 0.0 if at_floor else search.delta * growth)
    if select.is_compiled(task) and (start := _compiled(task, (theta, delta))):
        return start
    methods = select.methods(task, tall_and_near=bool(_sample_rows(task.problem)) and not at_floor)
    if not solver or (select.is_narrow(task) and len(successors) + 1 < len(methods)):
        return begin(task, methods, (theta, delta))  # the quickest method gets another turn
    step = solver.resume(step, task.request(search.delta, last.status))
    if step.forecast:
        return Start(step, search, solver, successors)
    return Start(step, search.restarted(delta), solver, successors, Reading(delta, np.inf))


def begin(task: Task, methods: tuple[Method, ...], guess: Guess, near: bool = True) -> Start:
    theta, delta = guess[0], task.rule.first(task.problem, *guess)
    solver = methods[0](task.problem, task.settings)
    return Start(solver.start(theta, task.request(delta), near), Search(delta), solver, methods[1:])


def _compiled(task: Task, guess: Guess | None) -> Start | None:
    problem = task.problem
    assert problem.blocks.local
    small = SmallProblem.of(problem.blocks.local, problem.centre, problem.fit_intercept)
    problem.blocks.check(small.extents())
    theta, delta = guess or (None, 0.0)
    fit = small.fit(
        kernel_rule(task.rule, task.penalty, task.settings, problem.count <= DIGITS_ROWS, delta),
        theta,
    )
    if fit.lost:
        return None
    problem.passes += fit.steps + 1
    step = small.as_step(problem, fit, task.request(fit.delta).objective)
    return Start(step, Search(fit.delta), None, select.methods(task))


def _sample_rows(problem: Problem) -> int:
    """0 unless the data is tall."""
    size = problem.d + 1
    rows = min(max(_ROWS_A_COLUMN * size, _SAMPLE_ROWS), _SAMPLE_VALUES // size)
    rows = min(rows, problem.count // _SAMPLE_SHARE)
    return rows if rows >= max(_LEAST_ROWS_A_COLUMN * size, _LEAST_SAMPLE) else 0


def _sample(problem: Problem) -> Data | None:
    if not (rows := _sample_rows(problem)):
        return None
    sample = problem.blocks.sample(rows)
    if not sample.X.largest() <= LARGEST:
        problem.blocks.check()
    return sample


def _from_sample(task: Task) -> Guess | None:
    """On tall data, most of the way can be gone on a small share of the rows."""
    problem, sample = task.problem, _sample(task.problem)
    if sample is None:
        return None
    task = task._replace(settings=_SAMPLE_SETTINGS)
    if select.has_compiled_form(task):
        small = SmallProblem.of(sample, problem.centre, problem.fit_intercept)
        fit = small.fit(kernel_rule(task.rule, task.penalty, task.settings, False))
        return None if fit.lost else (fit.theta, fit.delta)
    task = task._replace(
        problem=Problem(LocalBlocks(sample, problem.blocks.pool), problem.fit_intercept)
    )
    task.problem.pinned = problem.pinned
    outcome = minimise(task, cold(task), History(task.problem))
    good = outcome.converged and not outcome.status.reading.at_floor
    return (outcome.theta, outcome.delta) if good else None
