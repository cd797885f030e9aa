"""Choose the solvers for a task, and run them in turn."""

import numpy as np

from .._data.inputs import Data
from .._data.problem import Problem, stratified_sample
from .._linalg.subproblem import MOST_GRAM_COLUMNS, first_form
from .._solvers.interior import InteriorPoint
from .._solvers.loop import Descent, judged
from .._solvers.newton import MOST_SMALL_VALUES, JointNewton, Newton, SmallNewton, measure
from .._solvers.state import History, State
from .._solvers.task import Guess, Options, Solver, Task
from .._solvers.threshold import ExactQuantile
from .._stochastic.saga import AveragedSgd, Saga
from .._stochastic.sdca import Sdca

# Choosing
# --------
# Choose the solvers that suit the data's shape, the penalty and the options.
#
# Newton's method serves most fits. Options that ask for rows to be drawn select a stochastic
# solver. A ridge on sparse data that is too wide for a Gram matrix goes to the primal-dual method,
# SDCA.

SOLVERS = ("auto", "sgd", "saga", "sdca", "newton")
# With more columns than this, and fewer rows for each, `SmallNewton` meets too many weak pivots.
_ALWAYS_SMALL_COLUMNS, _TALL_ROWS_PER_COLUMN = 64, 10
# With more columns than this, and fewer rows for each, a smoothed quantile takes too many steps.
_FEW_COLUMNS, _CROWDED_ROWS_PER_COLUMN = 100, 60
_NAMED: dict[str, type[Solver]] = {"sgd": AveragedSgd, "saga": Saga, "sdca": Sdca}


def _draws_rows(task: Task) -> bool:
    options = task.options
    return options.solver in _NAMED or options.batch_size != 1 or options.sampling != "auto"


def check_solver(task: Task) -> None:
    """Raise `ValueError` if the options ask for a solver that can't fit this task."""
    name, penalty = task.options.solver, task.penalty
    if _draws_rows(task) and not task.problem.blocks.local:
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
    if name == "sdca" and task.options.batch_size != 1:
        raise ValueError("solver='sdca' takes one row a step: for batch_size, use 'saga'")


def is_narrow(task: Task) -> bool:
    """Whether Newton's method will run with a Gram matrix."""
    return not _draws_rows(task) and has_gram(task)


def has_gram(task: Task) -> bool:
    """Whether a Gram matrix costs little beside the fit."""
    return first_form(task.problem.shape, task.penalty).complete


def is_small(task: Task) -> bool:
    """Whether `SmallNewton` can try the whole fit in one call."""
    problem = task.problem
    n, d = problem.shape.n, problem.shape.d
    if not problem.blocks.local or n * (d + 1) > MOST_SMALL_VALUES:
        return False
    if problem.blocks.compiled and problem.shape.is_large:
        return False
    if d > max(_ALWAYS_SMALL_COLUMNS, n / _TALL_ROWS_PER_COLUMN):
        return False
    is_plain = task.penalty.smooth and not len(problem.pinned) and not task.surrogates
    return is_plain and task.has_huber_loss and task.rule.ratio is not None and is_narrow(task)


def solvers_for(task: Task, tall_and_near: bool = False) -> tuple[type[Solver], ...]:
    """Return the solvers to run in turn. A later one takes over if the one before it stalls.

    `tall_and_near` says that the data has many rows for each column, and the start is near the
    optimum.
    """
    if isinstance(task.rule, ExactQuantile):
        per_row = (Sdca,) if is_sparse_ridge(task) else ()
        return (*per_row, InteriorPoint) if task.problem.d <= MOST_GRAM_COLUMNS else per_row
    if not task.has_huber_loss or task.surrogates:
        return (Newton,)
    if _draws_rows(task):
        return (_NAMED.get(task.options.solver, Saga),)
    if is_narrow(task):
        return (JointNewton, Newton) if tall_and_near else (Newton,)
    may_compile = task.options.solver == "auto" and task.problem.blocks.compiled
    return (Sdca, Newton) if may_compile and is_sparse_ridge(task) else (Newton,)


def needs_no_smoothing(task: Task) -> bool:
    """Whether a quantile's exact loss is the quicker one to minimise."""
    problem, d = task.problem, task.problem.d
    # Newton's method eliminates large factors, which beats any full Gram matrix.
    affords_gram = is_narrow(task) or (d <= MOST_GRAM_COLUMNS and not problem.shape.factors)
    is_crowded = d > _FEW_COLUMNS and problem.count < _CROWDED_ROWS_PER_COLUMN * d
    suits_interior = (
        affords_gram and is_crowded and task.penalty.smooth and bool(problem.blocks.local)
    )
    return suits_interior or is_sparse_ridge(task)


def is_sparse_ridge(task: Task) -> bool:
    """Whether this is a ridge on sparse rows that are at hand, and too wide for a Gram matrix."""
    shape, penalty = task.problem.shape, task.penalty
    is_ridge = penalty.smooth and penalty.curvature > 0
    is_sparse = shape.stored < shape.n * shape.d
    return is_ridge and is_sparse and bool(task.problem.blocks.local) and not is_narrow(task)


# Running
# -------
# The descent starts from the caller's guess or from an earlier fit. Tall data, which has many rows
# for each column, otherwise starts from a Newton fit to a stratified sample of its rows.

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
    if is_small(task):
        descent = Descent(
            task, (SmallNewton, *solvers_for(task)), start or Guess(task.problem.constant_fit())
        )
        if descent.state.estimate < np.inf:
            return descent
    if start is None and (sample_start := _start_from_sample(task)):
        descent = Descent(task, solvers_for(task, tall_and_near=True), sample_start)
        gap, mean_square = descent.state.estimate, descent.state.point.totals.squares
        is_misleading = np.isfinite(gap) and gap > _MOST_START_GAP * mean_square
        if not is_misleading:
            return descent
    return Descent(task, solvers_for(task, tall_and_near), start)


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
    has_handed_over = len(descent.successors) + 1 < len(solvers_for(task, tall_and_near))
    if is_small(task) or (is_narrow(task) and has_handed_over):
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
    rows = _sample_rows(task.problem) if is_narrow(task) and task.has_huber_loss else 0
    if not rows:
        return None
    found = fit_sample(task, stratified_sample(task.problem, rows), _SAMPLE_OPTIONS, large=False)
    return Guess(found.theta, found.delta) if found.converged and not found.at_floor else None
