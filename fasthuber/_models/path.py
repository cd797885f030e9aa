"""Fits over falling penalties, each starting from the last."""

from collections.abc import Iterator

from .._kernels.arrays import Array
from .._solvers import select
from .._solvers.history import History
from .._solvers.solve import begin, begin_warm, resume
from .._solvers.task import Guess, Task
from .fit import Fit, fit


def follow_path(task: Task, alphas: Array, first: Guess | None = None) -> Iterator[Fit]:
    """The task's penalty is that at `alpha=1`."""
    descent = None
    for alpha in alphas.tolist():
        now = task._replace(penalty=task.penalty.scaled(alpha))
        if not alpha and task.problem.shape.factors:  # That is another model: see `fit`.
            yield fit(now)
            continue
        select.check(now)
        history = History(task.problem)
        if descent:
            descent = resume(descent, now)
        else:
            descent = begin_warm(now, first) if first else begin(now, None)
        state = descent.run(history)
        yield Fit(state.theta, state, now)
