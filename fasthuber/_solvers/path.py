"""Fits over falling penalties, each starting from the last."""

from collections.abc import Iterator

import numpy as np

from .._kernels.jit import Array
from . import initialize, select
from .driver import minimise
from .fit import Fit, descend, fit
from .history import History
from .initialize import Guess
from .task import Task

_NOISE = 2e-3  # a threshold that changed by less shows no trend
_MOST_ACCELERATION, _MOST_GROWTH = 1.5, 0.5  # of its logarithm, from one penalty to the next


def _growth(deltas: list[float]) -> float:
    """The threshold moves smoothly, and each step spent on finding it costs passes."""
    if len(deltas) < 3:
        return 1.0
    before, last = np.diff(np.log(deltas[-3:]))
    trend = np.clip(last / before, 0.0, _MOST_ACCELERATION) if abs(before) > _NOISE else 0.0
    return float(np.exp(np.clip(last * trend, -_MOST_GROWTH, _MOST_GROWTH)))


def follow_path(task: Task, alphas: Array, first: Guess | None = None) -> Iterator[Fit]:
    """The task's penalty is that at `alpha=1`."""
    last, deltas = None, []
    for alpha in alphas.tolist():
        now = task._replace(penalty=task.penalty.scaled(alpha))
        if not alpha and task.problem.shape.factors:  # that is another model: see `fit`
            yield fit(now)
            continue
        select.check(now)
        if last is None:
            last = descend(now, None, first)
        else:
            history = History(task.problem)
            last = minimise(now, initialize.resumed(now, last, _growth(deltas)), history)
        deltas.append(last.delta)
        yield Fit(last.theta, last, now)
