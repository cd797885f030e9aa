"""Choose the solvers that suit the data's shape, the penalty and the options.

Newton's method serves most fits. Options that ask for rows to be drawn select a stochastic solver.
A ridge on sparse data that is too wide for a Gram matrix goes to the primal-dual method, SDCA.
"""

from .._linalg.subproblem import MOST_GRAM_COLUMNS, first_form
from .methods.interior import InteriorPoint
from .methods.joint import JointNewton
from .methods.newton import Newton
from .methods.saga import AveragedSgd, Saga
from .methods.sdca import Sdca
from .methods.small import MOST_SMALL_VALUES
from .methods.solver import Solver
from .scale.exact import ExactQuantile
from .task import Task

SOLVERS = ("auto", "sgd", "saga", "sdca", "newton")
# With more columns than this, and fewer rows for each, `SmallNewton` meets too many weak pivots.
_ALWAYS_SMALL_COLUMNS, _TALL_ROWS_PER_COLUMN = 64, 10
# With more columns than this, and fewer rows for each, a smoothed quantile takes too many steps.
_FEW_COLUMNS, _CROWDED_ROWS_PER_COLUMN = 100, 60
_NAMED: dict[str, type[Solver]] = {"sgd": AveragedSgd, "saga": Saga, "sdca": Sdca}


def _draws_rows(task: Task) -> bool:
    options = task.options
    return options.solver in _NAMED or options.batch_size != 1 or options.sampling != "auto"


def check(task: Task) -> None:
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


def methods(task: Task, tall_and_near: bool = False) -> tuple[type[Solver], ...]:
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
