"""Run a fitting procedure under the conventions for factors, which are categorical columns.

Without a penalty, rows that are alone in a level are set aside while the procedure runs. Each
factor then gets a reference level, whose coefficient is 0.
"""

from collections.abc import Callable
from typing import NamedTuple

from .._kernels.arrays import Array
from .._solvers import select
from .._solvers.history import History
from .._solvers.problem import Problem
from .._solvers.solve import begin_warm, solve
from .._solvers.state import Record, State
from .._solvers.task import Guess, Task
from .levels import Singletons, references, with_references

Report = Callable[[Record], None] | None
Procedure = Callable[[Task, Report], State]


class Fit(NamedTuple):
    theta: Array  # Unlike the state's, it follows the conventions of categorical columns.
    state: State
    task: Task  # the task as it was solved, without any rows that were set aside

    @property
    def scale(self) -> float:
        return self.task.rule.scale(self.task.problem, self.state)

    @property
    def least_scale(self) -> float:
        return self.task.problem.floored(0.0, self.state.theta)


def descend(task: Task, report: Report = None, start: Guess | None = None) -> State:
    """Minimise a convex loss. `start`, if given, comes from a user's earlier fit."""
    history = History(task.problem, report)
    if start:
        return begin_warm(task, start).run(history)
    state = solve(task, None, history)
    if not state.n_iter:  # Finding the start was a step too.
        history.records[-1]["epoch"] = 1.0
    return state._replace(n_iter=max(state.n_iter, 1))


def fit(task: Task, procedure: Procedure = descend, report: Report = None) -> Fit:
    """Run `procedure`. Without a penalty, set lone rows aside and give factors reference levels.

    Unless there is a constraint, all levels are free while the solver runs, which conditions the
    problem far better.
    """
    select.check(task)
    whole = task.problem
    factors = whole.shape.factors
    if task.penalty.shrinks or not factors:
        state = procedure(task, report)
        return Fit(state.theta, state, task)
    weights, intercept = whole.level_weights, whole.fit_intercept
    if not task.penalty.smooth:  # Under a constraint, the choice of reference changes the fit.
        task = task._replace(problem=whole.with_pinned(references(factors, weights, intercept)))
        state = procedure(task, report)
        return Fit(state.theta, state, task)
    alone = Singletons.of(whole.blocks)
    blocks = whole.blocks if alone.everything else alone.left_out(whole.blocks)
    # A factor's dummies sum to 1, so an intercept changes no fitted value. The solver always gets
    # one, since that lets it centre the columns.
    if blocks is not whole.blocks or not intercept:
        task = task._replace(problem=Problem(blocks, fit_intercept=True))
    state = procedure(task, report)
    theta = with_references(alone.fitted(whole.blocks, state.theta), factors, weights, intercept)
    return Fit(theta, state, task)
