"""Choose the solvers for a problem and a task, find their first point, and run them.

Newton's method serves most fits. Options that ask for rows to be drawn select a stochastic solver.
A ridge on sparse data that is too wide for a Gram matrix goes to the primal-dual method, SDCA.
"""

import numpy as np

from .._data.problem import Problem, stratified_sample
from .._kernels.arrays import Array
from .._linalg.subproblem import MOST_GRAM_COLUMNS, first_form
from .._solvers.interior import InteriorPoint
from .._solvers.loop import NEAR_DISTANCE, Descent, Fit, History, judge
from .._solvers.newton import MOST_SMALL_VALUES, JointNewton, Newton, fit_in_one_call, measure
from .._solvers.task import Guess, Solver, Task
from .._solvers.threshold import ExactQuantile
from .._stochastic.saga import AveragedSgd, Saga
from .._stochastic.sdca import Sdca

# Choosing
# --------

SOLVERS = ("auto", "sgd", "saga", "sdca", "newton")
# With more columns than this, and fewer rows for each, `fit_small` meets too many weak pivots.
_ALWAYS_SMALL_COLUMNS, _SMALL_ROWS_PER_COLUMN = 64, 10
# With more columns than this, and fewer rows for each, a smoothed quantile takes too many steps.
_FEW_COLUMNS, _CROWDED_ROWS_PER_COLUMN = 100, 60
_NAMED: dict[str, type[Solver]] = {"sgd": AveragedSgd, "saga": Saga, "sdca": Sdca}


def _draws_rows(task: Task) -> bool:
    return task.solver in _NAMED or task.batch_size != 1 or task.sampling != "auto"


def check_solver(problem: Problem, task: Task) -> None:
    """Raise `ValueError` if the options ask for a solver that can't fit this task."""
    name, penalty = task.solver, task.penalty
    if _draws_rows(task) and not problem.is_local:
        raise ValueError(
            "Dask input is fitted in full passes: use solver='newton' or 'auto', and leave "
            "sampling and batch_size unset"
        )
    if _draws_rows(task) and not task.has_huber_loss:
        raise ValueError("Only solver='newton' fits a loss other than Huber's")
    if name == "newton" and _draws_rows(task):
        raise ValueError("solver='newton' draws no rows: for sampling or batch_size, use 'saga'")
    if name in ("sgd", "sdca") and not penalty.smooth:
        raise ValueError(f"solver={name!r} serves neither l1_ratio nor positive: use 'saga'")
    if name == "sdca" and not penalty.curvature:
        raise ValueError("solver='sdca' needs alpha > 0: use 'saga' or 'newton'")
    if name == "sdca" and task.batch_size != 1:
        raise ValueError("solver='sdca' takes one row a step: for batch_size, use 'saga'")


def uses_gram(problem: Problem, task: Task) -> bool:
    """Whether Newton's method will run with a Gram matrix."""
    return not _draws_rows(task) and is_narrow(problem, task)


def is_narrow(problem: Problem, task: Task) -> bool:
    """Whether a Gram matrix costs little beside the fit."""
    return first_form(problem.shape, task.penalty).complete


def is_small(problem: Problem, task: Task) -> bool:
    """Whether to try the whole fit in one call."""
    n, d = problem.shape.n, problem.shape.d
    if not problem.is_local or n * (d + 1) > MOST_SMALL_VALUES:
        return False
    if problem.blocks.compiled and problem.shape.is_large:
        return False
    if d > max(_ALWAYS_SMALL_COLUMNS, n / _SMALL_ROWS_PER_COLUMN):
        return False
    is_plain = task.penalty.smooth and not len(problem.pinned) and not task.surrogates
    return (
        is_plain
        and task.has_huber_loss
        and task.rule.ratio is not None
        and uses_gram(problem, task)
    )


def solvers_for(
    problem: Problem, task: Task, tall_and_near: bool = False
) -> tuple[type[Solver], ...]:
    """Return the solvers to run in turn. A later one takes over if the one before it stalls.

    `tall_and_near` says that the data has many rows for each column, and the start is near the
    optimum.
    """
    if isinstance(task.rule, ExactQuantile):
        per_row = (Sdca,) if is_sparse_ridge(problem, task) else ()
        return (*per_row, InteriorPoint) if problem.d <= MOST_GRAM_COLUMNS else per_row
    if not task.has_huber_loss or task.surrogates:
        return (Newton,)
    if _draws_rows(task):
        return (_NAMED.get(task.solver, Saga),)
    if uses_gram(problem, task):
        return (JointNewton, Newton) if tall_and_near else (Newton,)
    may_compile = task.solver == "auto" and problem.blocks.compiled
    return (Sdca, Newton) if may_compile and is_sparse_ridge(problem, task) else (Newton,)


def needs_no_smoothing(problem: Problem, task: Task) -> bool:
    """Whether a quantile's exact loss is the quicker one to minimise."""
    d = problem.d
    # Newton's method eliminates large factors, which beats any full Gram matrix.
    affords_gram = uses_gram(problem, task) or (
        d <= MOST_GRAM_COLUMNS and not problem.shape.factors
    )
    is_crowded = d > _FEW_COLUMNS and problem.count < _CROWDED_ROWS_PER_COLUMN * d
    suits_interior = affords_gram and is_crowded and task.penalty.smooth and problem.is_local
    return suits_interior or is_sparse_ridge(problem, task)


def is_sparse_ridge(problem: Problem, task: Task) -> bool:
    """Whether this is a ridge on sparse rows that are at hand, and too wide for a Gram matrix."""
    is_ridge = task.penalty.smooth and task.penalty.curvature > 0
    return (
        is_ridge and problem.shape.is_sparse and problem.is_local and not uses_gram(problem, task)
    )


# Running
# -------
# A fit starts from the caller's guess or from an earlier fit. Tall data, which has many rows for
# each column, otherwise starts from a fit to a sample of its rows.

_SAMPLE_ROWS = 2000  # With this many rows, the median residual has an error of about 2.5%.
# With this many rows for each column, the sample fit's error is about 10% of the noise.
_SAMPLE_ROWS_PER_COLUMN = 80
# A sample with fewer rows, in all or for each column, would give too rough a start to pay.
_LEAST_SAMPLE_ROWS, _LEAST_SAMPLE_ROWS_PER_COLUMN = 500, 10
_MOST_SAMPLE_SHARE = 1 / 8  # A larger sample would save too little.
# The sample's fit is discarded if its duality gap on all rows is over this multiple of the mean ψ².
# Such an error is larger than the noise, and shows that columns were collinear in the sample alone.
_MOST_START_GAP = 2.0


def solve(
    problem: Problem, task: Task, start: Guess | None = None, history: History | None = None
) -> Fit:
    """Minimise the task's objective, at the threshold that its rule asks for."""
    return Continuation(problem, start).solve(task, history)


class Continuation:
    """Solves a task, and then any that differ from it in their penalty, each from the last fit."""

    def __init__(self, problem: Problem, start: Guess | None, is_warm: bool = False) -> None:
        """A warm start may be optimal already, or may be the fit of other data."""
        self._problem, self._start, self._is_warm = problem, start, is_warm and start is not None
        self._tall_and_near = False
        self._descent: Descent | None = None

    def solve(self, task: Task, history: History | None = None) -> Fit:
        problem, history = self._problem, history or History(self._problem)
        if self._start and self._is_warm:
            self._start = Guess(_feasible(problem, task, self._start.theta), self._start.delta)
        found = self._try_one_call(task, history) if is_small(problem, task) else None
        if not found:
            if self._descent and self._is_worth_resuming(self._descent, task):
                self._descent.resume(task)
            else:
                self._descent = self._new_descent(task)
            found = self._descent.run(history)
        self._start = Guess(found.theta, 0.0 if found.at_floor else found.delta)
        self._is_warm = False
        self._tall_and_near = bool(_sample_rows(problem)) and not found.at_floor
        return found

    def _try_one_call(self, task: Task, history: History) -> Fit | None:
        """Return the fit if it is proved. Otherwise it may still serve as the start."""
        problem, self._descent = self._problem, None
        state = fit_in_one_call(problem, task, self._start or Guess(problem.constant_fit()))
        if not state.estimate < np.inf:
            return None
        judge(problem, task, state)
        history.add(state, state.converged)
        self._start = Guess(state.theta, state.delta, state.distance <= NEAR_DISTANCE)
        return Fit.of(state, problem, task, Newton.name, history) if state.converged else None

    def _is_worth_resuming(self, descent: Descent, task: Task) -> bool:
        """Narrow data goes back to the first, quicker solver if that has handed over."""
        solvers = solvers_for(self._problem, task, self._tall_and_near)
        has_handed_over = len(descent.successors) + 1 < len(solvers)
        return not (has_handed_over and uses_gram(self._problem, task))

    def _new_descent(self, task: Task) -> Descent:
        problem, start = self._problem, self._start
        descent = None if start else _descent_from_sample(problem, task)
        if not descent:
            descent = Descent(problem, task, solvers_for(problem, task, self._tall_and_near), start)
        state = descent.state
        if self._is_warm and state.settled and state.estimate == np.inf:
            # The solver gave no gap for its first point, so check whether that is optimal already.
            checked = measure(problem, task, state.theta, task.goal(state.delta, state))
            judge(problem, task, checked)
            descent.state = checked if checked.converged else state
        return descent


def _feasible(problem: Problem, task: Task, theta: Array) -> Array:
    """Make the coefficients of an earlier fit meet the constraints of this one."""
    theta = np.append(task.penalty.project(theta[:-1]), theta[-1] if problem.fit_intercept else 0.0)
    theta[problem.pinned] = 0.0
    return theta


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


def _descent_from_sample(problem: Problem, task: Task) -> Descent | None:
    """Start tall data from a sample's fit. Return None if there is no sample or it misleads."""
    rows = _sample_rows(problem) if uses_gram(problem, task) and task.has_huber_loss else 0
    if not rows:
        return None
    # The sample is fitted roughly, but well within its own sampling error.
    sample = problem.on_rows(stratified_sample(problem, rows), large=False)
    found = solve(sample, task._replace(solver="newton", tol=1e-3, max_iter=30, certified=False))
    if not found.converged or found.at_floor:
        return None
    solvers = solvers_for(problem, task, tall_and_near=True)
    descent = Descent(problem, task, solvers, Guess(found.theta, found.delta))
    gap, mean_square = descent.state.estimate, descent.state.point.totals.squares
    return None if _MOST_START_GAP * mean_square < gap < np.inf else descent
