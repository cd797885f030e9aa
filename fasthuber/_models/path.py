"""Fit a path of falling penalties, starting each fit from the one before."""

from collections.abc import Iterator

from .._kernels.arrays import Array
from .._solvers import select
from .._solvers.history import History
from .._solvers.solve import begin, begin_warm, resume
from .._solvers.task import Guess, Task
from .fit import Fit, fit
from .ties import past_ties


def follow_path(task: Task, alphas: Array, first: Guess | None = None) -> Iterator[Fit]:
    """Yield a fit for each of the `alphas`, which multiply the task's penalty."""
    descent = None
    for alpha in alphas.tolist():
        penalised = task._replace(penalty=task.penalty.scaled(alpha))
        # Without a penalty, categorical columns need reference levels, which `fit` gives them.
        if not alpha and task.problem.shape.factors:
            yield fit(penalised)
            continue
        select.check(penalised)
        history = History(task.problem)
        if descent:
            descent = resume(descent, penalised)
        else:
            descent = begin_warm(penalised, first) if first else begin(penalised, None)
        state = past_ties(penalised, descent.run(history), history)
        yield Fit(state.theta, state, penalised)
