"""A whole fit, from checked options to coefficients."""

from collections.abc import Callable
from typing import NamedTuple

from .._kernels.jit import Array
from . import initialize, select
from .driver import minimise
from .history import History, Record
from .initialize import Guess
from .levels import Singletons, references, with_references
from .problem import Problem
from .task import Outcome, Task

Report = Callable[[Record], None] | None
Procedure = Callable[[Task, Report], Outcome]


class Fit(NamedTuple):
    theta: Array
    outcome: Outcome  # whose own theta lacks the conventions of categorical columns
    task: Task  # as it was solved

    @property
    def scale(self) -> float:
        status = self.outcome.status
        return self.task.rule.scale(self.task.problem, status.step, status.reading)

    @property
    def least_scale(self) -> float:
        return self.task.problem.floored(0.0, self.outcome.theta)


def descend(task: Task, report: Report = None, guess: Guess | None = None) -> Outcome:
    """The procedure for a convex loss."""
    history = History(task.problem, report)
    start = initialize.warm(task, guess) if guess else initialize.cold(task)
    outcome = minimise(task, start, history)
    if guess or outcome.n_iter:
        return outcome
    outcome.history[-1]["epoch"] = 1.0  # finding the start was a step
    return outcome._replace(n_iter=1)


def fit(task: Task, procedure: Procedure = descend, report: Report = None) -> Fit:
    """Without a penalty, factors have reference levels, and rows alone in a level are set aside.

    All levels are free while the solver runs, which conditions the problem far better.
    """
    select.check(task)
    whole, factors = task.problem, task.problem.shape.factors
    if task.penalty.shrinks or not factors:
        outcome = procedure(task, report)
        return Fit(outcome.theta, outcome, task)
    weights, intercept = whole.level_weights, whole.fit_intercept
    if not task.penalty.smooth:  # under a constraint, the choice of reference changes the fit
        task = task._replace(problem=Problem(whole.blocks, intercept))
        task.problem.pinned = references(factors, weights, intercept)
        outcome = procedure(task, report)
        return Fit(outcome.theta, outcome, task)
    alone = Singletons.of(whole.blocks)
    if len(alone.rows) and not alone.everything:
        task = task._replace(problem=Problem(alone.left_out(whole.blocks), intercept))
    outcome = procedure(task, report)
    theta = with_references(alone.fitted(whole.blocks, outcome.theta), factors, weights, intercept)
    return Fit(theta, outcome, task)
