"""Which solvers suit the data and the options."""

from .linalg.subproblem import first_form
from .methods.joint import JointNewton
from .methods.lbfgs import Lbfgs
from .methods.newton import Newton
from .methods.saga import AveragedSgd, Saga
from .methods.sdca import RestartedSdca, Sdca, SweepingSdca
from .methods.small import is_small
from .task import Method, Task

SOLVERS = ("auto", "sgd", "saga", "sdca", "newton")
_TALL = 10  # rows a column, below which SDCA needs far fewer passes than L-BFGS
_NAMED: dict[str, Method] = {"sgd": AveragedSgd, "saga": Saga, "sdca": Sdca}


def _draws_rows(task: Task) -> bool:
    settings = task.settings
    return settings.solver in _NAMED or settings.batch_size != 1 or settings.sampling != "auto"


def check(task: Task) -> None:
    """Raise where the solver that was named can't serve."""
    name, penalty = task.settings.solver, task.penalty
    if _draws_rows(task) and not task.problem.blocks.local:
        raise ValueError(
            "Dask input is fitted in full passes: use solver='newton' or 'auto', and leave "
            "sampling and batch_size unset"
        )
    if name == "newton" and _draws_rows(task):
        raise ValueError("solver='newton' draws no rows: for sampling or batch_size, use 'saga'")
    if name in ("sgd", "sdca") and not penalty.smooth:
        raise ValueError(f"solver={name!r} serves neither l1_ratio nor positive: use 'saga'")
    if name == "sdca" and not penalty.curvature:
        raise ValueError("solver='sdca' needs alpha > 0: use 'saga' or 'newton'")
    if name == "sdca" and task.settings.batch_size != 1:
        raise ValueError("solver='sdca' takes one row a step: for batch_size, use 'saga'")


def is_narrow(task: Task) -> bool:
    """Whether Newton's method will run with a Gram matrix."""
    return not _draws_rows(task) and first_form(task.problem.shape, task.penalty).complete


def has_compiled_form(task: Task) -> bool:
    return (
        is_narrow(task)
        and task.rule.ratio is not None
        and task.penalty.smooth
        and not len(task.problem.pinned)
    )


def is_compiled(task: Task) -> bool:
    """Whether to try the whole fit in one compiled call."""
    problem = task.problem
    return bool(problem.blocks.local) and is_small(problem.shape) and has_compiled_form(task)


def methods(task: Task, tall_and_near: bool = False) -> tuple[Method, ...]:
    """The solvers to run in turn. A later one takes over if the one before it stalls."""
    local, penalty = task.problem.blocks.local, task.penalty
    if _draws_rows(task):
        return (_NAMED.get(task.settings.solver, Saga),)
    if is_narrow(task):
        return (JointNewton, Newton) if tall_and_near and task.rule.symmetric else (Newton,)
    shape, ridge = task.problem.shape, penalty.smooth and penalty.curvature > 0
    if not (ridge and task.rule.symmetric and shape.stored < shape.n * shape.d):
        return (Newton,)
    draws = bool(task.settings.solver == "auto" and local and not local.X.mapped)
    if task.problem.count >= _TALL * shape.d:
        return (Lbfgs, RestartedSdca, Newton) if draws else (Lbfgs, Newton)
    return (SweepingSdca, Newton) if draws else (Newton,)
