"""Minimise a penalised robust loss, with the solvers that `select` chooses.

The descent starts from the caller's guess or from an earlier fit. Tall data, which has many rows
for each column, otherwise starts from a Newton fit to a stratified sample of its rows. ψ is the
loss's derivative: for Huber's loss, the residual clipped to the threshold.
"""

import numpy as np

from .._data.inputs import Data
from . import select
from .descent import Descent
from .history import History
from .methods.newton import measure
from .methods.small import MOST_SMALL_VALUES, SmallNewton
from .problem import Problem
from .sample import stratified_sample
from .state import State
from .stopping import judged
from .task import Guess, Options, Task

_SAMPLE_ROWS = 2000  # With this many rows, the median residual has an error of about 2.5%.
# With this many rows for each column, the sample fit's error is about 10% of the noise.
_SAMPLE_ROWS_PER_COLUMN = 80
# A sample with fewer rows, in all or for each column, would give too rough a start to pay.
_LEAST_SAMPLE_ROWS, _LEAST_SAMPLE_ROWS_PER_COLUMN = 500, 10
_MOST_SAMPLE_SHARE = 1 / 8  # A larger sample would save too little.
# A sample is fitted roughly, but well within its own sampling error.
_SAMPLE_OPTIONS = Options("newton", tol=1e-3, max_iter=30, certified=False)
# The sample's fit is discarded if its duality gap on all rows is over this multiple of the mean ψ².
# Such an error is larger than the noise, and shows that columns were collinear in the sample alone.
_MOST_START_GAP = 2.0


def solve(task: Task, start: Guess | None = None, history: History | None = None) -> State:
    """Minimise the task's objective, with the threshold that its rule asks for."""
    history = history or History(task.problem)
    return begin(task, start).run(history)


def fit_sample(task: Task, sample: Data, options: Options, large: bool | None = None) -> State:
    """Solve the task on a sample of its rows."""
    return solve(task._replace(problem=task.problem.on_rows(sample, large), options=options))


def begin(task: Task, start: Guess | None, tall_and_near: bool = False) -> Descent:
    """Choose the solvers and their first point.

    Small data is first tried in one call, and tall data without a `start` from a sample's fit.
    `tall_and_near` says that `start` is near the optimum of tall data.
    """
    if select.is_small(task):
        descent = Descent(
            task, (SmallNewton, *select.methods(task)), start or Guess(task.problem.constant_fit())
        )
        if descent.state.estimate < np.inf:
            return descent
    if start is None and (sample_start := _start_from_sample(task)):
        descent = Descent(task, select.methods(task, tall_and_near=True), sample_start)
        gap, mean_square = descent.state.estimate, descent.state.point.squares
        is_misleading = np.isfinite(gap) and gap > _MOST_START_GAP * mean_square
        if not is_misleading:
            return descent
    return Descent(task, select.methods(task, tall_and_near), start)


def begin_warm(task: Task, start: Guess) -> Descent:
    """Start from coefficients that may be optimal already, or may be those of other data."""
    intercept = start.theta[-1] if task.problem.fit_intercept else 0.0
    theta = np.append(task.penalty.project(start.theta[:-1]), intercept)
    theta[task.problem.pinned] = 0.0
    descent = begin(task, Guess(theta, start.delta))
    state = descent.state
    # The solver gave no gap for its first point, so check whether that is optimal already.
    if state.settled and state.estimate == np.inf:
        checked = measure(task, theta, task.goal(state.delta, state))
        checked = judged(task, task.rule.apply(task.problem, checked, task.rtol))
        descent.state = checked if checked.converged else state
    return descent


def resume(descent: Descent, task: Task) -> Descent:
    """Continue a finished fit with a slightly different penalty."""
    last = descent.state
    tall_and_near = bool(_sample_rows(task.problem)) and not last.at_floor
    # If the first solver has stalled, fewer solvers are left than a new descent would have.
    has_handed_over = len(descent.successors) + 1 < len(select.methods(task, tall_and_near))
    if select.is_small(task) or (select.is_narrow(task) and has_handed_over):
        return begin(task, Guess(last.theta, 0.0 if last.at_floor else last.delta), tall_and_near)
    descent.resume(task)
    return descent


def _sample_rows(problem: Problem) -> int:
    """Return the size of a sample to start from, or 0 unless the data is tall."""
    parameters = problem.d + 1
    rows = min(
        max(_SAMPLE_ROWS_PER_COLUMN * parameters, _SAMPLE_ROWS), MOST_SMALL_VALUES // parameters
    )
    rows = min(rows, int(problem.count * _MOST_SAMPLE_SHARE))
    return (
        rows if rows >= max(_LEAST_SAMPLE_ROWS_PER_COLUMN * parameters, _LEAST_SAMPLE_ROWS) else 0
    )


def _start_from_sample(task: Task) -> Guess | None:
    """Fit a sample of tall data as a start. Return None if there is no sample or its fit fails."""
    rows = _sample_rows(task.problem) if select.is_narrow(task) and task.has_huber_loss else 0
    if not rows:
        return None
    found = fit_sample(task, stratified_sample(task.problem, rows), _SAMPLE_OPTIONS, large=False)
    return Guess(found.theta, found.delta) if found.converged and not found.at_floor else None
