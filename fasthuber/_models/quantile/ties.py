"""Move a quantile fit onto tied targets, so that it equals their value exactly.

The fit minimises a loss whose kink is smoothed within a small threshold, so it ends within a few
thresholds of that value. It is then moved to pass exactly through its inliers, and a coefficient
that is within rounding of a round number takes that number. Neither change is made if the exact
objective would rise.
"""

from typing import Any

import numpy as np

from ..._data.blocks import Block
from ..._kernels.arrays import Array, dot
from ..._kernels.loss import Pinball
from ..._linalg.matrix_free import Curvatures, WeightedRows
from ..._linalg.penalty import Penalty
from ..._linalg.subproblem import Subproblem, first_form
from ..._linalg.system import Accuracy
from ..._solvers.problem import Problem
from ..fit import Fit
from ..levels import references

# The smoothing may have moved a coefficient's effect by this many thresholds.
_SMOOTHING_ERROR = 30
# Round numbers lie at least this many errors apart, so few values are near one by chance.
_ERRORS_BETWEEN = 100
_TIED = 1e-3  # Below this share of the median residual, a threshold has been driven down by ties.
# An outlier keeps this weight, which holds still what no inlier determines.
_OUTLIER_WEIGHT = 1e-12
# That weight and rounding leave a fit within this many thresholds of its inliers.
_LEFT_ERROR = 1e-3
_SLACK = 1e-15  # A rise of this share of the median residual is rounding.


def _rounded(values: Array, errors: Array) -> Array:
    """Replace each value by a round decimal number, if one lies within its error."""
    places = -np.ceil(np.log10(_ERRORS_BETWEEN * errors))
    up, down = 10.0 ** np.maximum(places, 0), 10.0 ** np.maximum(-places, 0)
    near = np.rint(values * up / down) * down / up
    return np.where(np.abs(near - values) <= errors, near, values)


def _rise(block: Block, _state: Any, theta: Array, move: Array, quantile: float) -> float:
    """Sum the rise of the exact loss under `move`, without subtracting two large sums."""
    r, q = block.residuals(theta), block.X.matvec(move[:-1], move[-1])
    before, after = (r > 0) - quantile, (r + q > 0) - quantile
    return dot(block.weights, after * q + (after - before) * r)


def _inliers(block: Block, _state: Any, theta: Array, reach: float) -> tuple[Array, Curvatures]:
    r = block.residuals(theta)
    inliers = 1.0 * (np.abs(r) <= reach)
    return block.X.rmatvec(block.weights * inliers * r), Curvatures(inliers + _OUTLIER_WEIGHT)


def _through_inliers(problem: Problem, fit: Fit) -> Array:
    """Fit least squares to the rows that may lie on the exact fit. What they don't determine stays
    as it is.
    """
    gradient, curvatures = problem.scan_map(_inliers, fit.theta, _SMOOTHING_ERROR * fit.state.delta)
    rows = WeightedRows(problem, curvatures)
    form = first_form(problem.shape, Penalty())
    delta = fit.state.delta
    subproblem = Subproblem(problem, rows.hessian(form, rows.sums(form)), Penalty())
    return fit.theta + subproblem.solve(fit.theta, gradient, delta, Accuracy(delta**2)).move


def snapped(problem: Problem, fit: Fit, quantile: float) -> Array:
    """Return the fit's theta, or a rounder one that is as good on all of the problem's rows."""
    theta, delta, size = fit.theta, fit.state.delta, fit.state.unit / fit.state.delta
    is_smoothed = not isinstance(fit.state.objective.loss, Pinball)
    if not is_smoothed:  # Where targets tie, the error of such a fit is about its gap.
        delta = fit.task.options.tol * size
    if delta > _TIED * size:
        return theta
    squares, presence = problem.column_moments[:-1, 1], problem.level_weights
    sizes = np.sqrt(squares / np.where(presence > 0, presence, 1.0))  # of the stored values

    def rounded(theta: Array, error: float) -> Array:
        w = _rounded(theta[:-1], error / np.where(sizes > 0, sizes, 1.0))
        shift = dot(problem.centre, theta[:-1] - w) if problem.fit_intercept else 0.0
        return np.append(w, _rounded(theta[-1] + shift, np.array(error)))

    def is_no_worse(new: Array) -> bool:
        move = new - theta
        rise = problem.scan(_rise, theta, move, quantile) if move.any() else 0.0
        return rise + fit.task.penalty.difference(theta[:-1], move[:-1]) <= _SLACK * size

    if is_smoothed and not fit.task.penalty.shrinks:
        pinned = references(problem.shape.factors, presence, problem.fit_intercept)
        exact = rounded(_through_inliers(problem.with_pinned(pinned), fit), _LEFT_ERROR * delta)
        if is_no_worse(exact):
            return exact
    near = rounded(theta, _SMOOTHING_ERROR * delta)
    return near if is_no_worse(near) else theta
