"""Where many targets tie, a quantile is exactly their value, which comparisons must show.

The smoothed fit ends within its threshold of that value, on either side. So coefficients that lie
so near to a round number take it, provided that the exact objective does not rise.
"""

from typing import Any

import numpy as np

from ..._data.blocks import Block
from ..._kernels.arrays import Array, dot
from ..._solvers.problem import Problem
from ..fit import Fit

_ERROR = 30  # thresholds, by which the smoothing may have moved a coefficient's effect
_ROUND = 100  # such errors at least lie between round numbers, so few are near one by chance
_TIED = 3e-5  # of the median residual: the threshold falls below this only where targets tie


def _rounded(values: Array, errors: Array) -> Array:
    places = -np.ceil(np.log10(_ROUND * errors))
    up, down = 10.0 ** np.maximum(places, 0), 10.0 ** np.maximum(-places, 0)
    near = np.rint(values * up / down) * down / up
    return np.where(np.abs(near - values) <= errors, near, values)


def _rise(block: Block, _: Any, theta: Array, move: Array, quantile: float) -> float:
    r, q = block.residuals(theta), block.X.matvec(move[:-1], move[-1])
    before, after = (r > 0) - quantile, (r + q > 0) - quantile
    return dot(block.weights, after * q + (after - before) * r)


def snapped(problem: Problem, fit: Fit, quantile: float) -> Array:
    """The fit's theta, or a rounder one that is as good on all of the problem's rows."""
    theta, delta = fit.theta, fit.state.delta
    if delta > _TIED * fit.state.unit / delta:
        return theta
    squares, presence = problem.column_moments[:-1, 1], problem.level_weights
    sizes = np.sqrt(squares / np.where(presence > 0, presence, 1.0))  # of the stored values
    w = _rounded(theta[:-1], _ERROR * delta / np.where(sizes > 0, sizes, 1.0))
    level = theta[-1] + dot(problem.centre, theta[:-1] - w) * problem.fit_intercept
    new = np.append(w, _rounded(level, np.array(_ERROR * delta)))
    move = new - theta
    if not move.any():
        return theta
    rise = problem.scan(_rise, theta, move, quantile)
    return new if rise + fit.task.penalty.difference(theta[:-1], move[:-1]) <= 0 else theta
