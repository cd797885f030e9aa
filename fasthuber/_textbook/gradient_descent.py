"""Minimise the Huber loss by full-gradient descent, with an optional Armijo line search."""

from typing import Any

import numpy as np

from .._data import options
from .._data.inputs import as_data
from .._data.pool import Pool
from .._kernels.arrays import Array
from .functions import Objective, row_constants
from .loop import Callback, Loop, Method, Result

# A step must gain this share of the decrease that the gradient predicts. Every step up to 1/L then
# passes, where L is the gradient's Lipschitz constant, so halving ends by 1/(2L).
_ARMIJO = 0.5
_LONGEST = 1e300  # No step is longer, since halving an infinite one would never end.


class _Descent(Method):
    objective: Objective
    block = 1

    def __init__(self, objective: Objective, intercept: bool, search: bool, theta: Array) -> None:
        self.objective, self.intercept, self.search = objective, intercept, search
        self.n = self.batch = objective.X.n
        self.theta = theta
        constants = row_constants(objective.X, objective.weights, intercept, objective.pool)
        self.smoothness = float(constants.mean()) + objective.alpha

    def advance(self, start: int, stop: int, steps: Array) -> None:
        gradient = self.objective.gradient(self.theta)
        gradient[-1] *= 1.0 if self.intercept else 0.0
        step = self._backtrack(gradient, steps[0]) if self.search else steps[0]
        self.theta -= step * gradient

    def _backtrack(self, gradient: Array, safe: float) -> float:
        """Double the last step, then halve it until it gains enough or is at most `safe`, 1/L."""
        slope = np.square(gradient).sum()
        step = self.accepted or safe
        if slope > 0:
            step = min(2 * step, _LONGEST)
            while True:
                self.searched += self.n
                change = self.objective.difference(self.theta, -step * gradient)
                if change <= -_ARMIJO * step * slope or step <= safe:
                    break
                step /= 2
        self.accepted = float(step)
        return step

    def point(self) -> Array:
        return self.theta.copy()


def gradient_descent(
    X: Any,
    y: Any,
    *,
    delta: float = 1.0,
    alpha: float = 0.0,
    fit_intercept: bool = False,
    sample_weight: Any = None,
    step: float | str | None = None,
    schedule: str = "constant",
    epochs: int = 100,
    w0: Any = None,
    n_jobs: int | None = 1,
    record_every: float | None = None,
    callback: Callback | None = None,
) -> Result:
    """Minimise `objective` by gradient descent, exactly as stated: one step an epoch.

    The arguments are those of `sgd`, and one more kind of step.

    Parameters
    ----------
    step : float or "line_search", optional
        By default `1/L`. `"line_search"` is Armijo backtracking: it tries twice the last accepted
        step (at first `2/L`), and halves it until the objective falls by `step · ‖∇f‖² / 2`. It
        takes only the constant schedule. Its trials count in `n_accesses`, and not in `epochs`.

    Examples
    --------
    >>> gradient_descent([[1.0], [2.0]], [2.0, 4.0], step="line_search").coef.round(6)
    array([2.])
    """
    search = isinstance(step, str)
    if search:
        options.choice("step", step, ["line_search"])
        if schedule != "constant":
            raise ValueError(f"schedule must be 'constant' for a line search, got {schedule!r}")
    loop = Loop(None if isinstance(step, str) else step, schedule, epochs, record_every, callback)
    with Pool(n_jobs) as pool:
        objective = Objective(as_data(X, y, sample_weight, pool), delta, alpha, pool)
        return loop.run(_Descent(objective, fit_intercept, search, objective.start(w0)))
