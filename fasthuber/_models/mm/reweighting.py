"""Reweight least squares on all rows, for an MM fit with too many dummies to search.

`partial_out` removes the dummies' effects from the other columns. `reweight` descends towards the
S-estimate, the fit whose residuals have the least robust scale. Here `r` holds residuals, `c` is
the bisquare threshold, and `h` holds the rows' weights in the Hessian.
"""

import math
from typing import Any

import numpy as np

from ..._data.blocks import Block, RowState
from ..._data.design import Design
from ..._data.inputs import Data
from ..._kernels.arrays import Array
from ..._kernels.loss import Bisquare, bisquare_root_weight
from ..._linalg.matrix_free import Curvatures, WeightedRows
from ..._linalg.penalty import Penalty
from ..._linalg.subproblem import NO_HINTS, Hints, Subproblem, first_form
from ..._linalg.system import Accuracy
from ..._solvers.problem import Problem
from ..._solvers.scale.m_scale import log_step
from ..._solvers.task import Guess
from .sample import typical_sizes

_RTOL = 1e-3  # A weighted fit is solved to this share of what it has to explain.
# Partialling takes this many steps. Each moves a level's centre most of the way to its median.
_PARTIALLING_STEPS = 6
# Rows within this many typical sizes of their level's centre all have full weight.
_LEAST_DISTANCE = 1.0
# The typical size of a column's residuals counts as at least this share of the column's own.
_LEAST_UNIT = 1e-3
# The reweighting takes at most this many steps, since a descent finishes its work.
_MOST_STEPS = 60
# Once the scale falls by less than this share in a step, the minimum has been chosen.
_SETTLED = 1e-4
# A row at the threshold keeps this weight in the Hessian, so that no level loses all curvature.
_REJECTED_WEIGHT = 1e-3
_SCALE_STEPS = 8  # Newton's method finds the M-scale well within this many steps.


def _subproblem(problem: Problem, curvatures: RowState, hints: Hints) -> Subproblem:
    """Set up least squares with the weights `curvatures`."""
    rows = WeightedRows(problem, curvatures)
    form = first_form(problem.shape, Penalty())
    return Subproblem(problem, rows.hessian(form, rows.sums(form)), Penalty(), hints)


def _residuals_of_fits(X: Design, y: Array, thetas: Array) -> Array:
    """Return the residuals of each column of `thetas`. The last fits `y`, and the others fit 0."""
    residuals = X.matmat(thetas)
    residuals[:, -1] -= y
    return residuals


def _weigh_by_distance(
    block: Block, _state: Any, thetas: Array, units: Array
) -> tuple[Array, Curvatures]:
    """Weigh each row by one over its largest residual in `units`, and sum each fit's gradient."""
    gradients, h = np.zeros(thetas.shape), np.empty(block.X.n)
    for part in block.X.chunks(len(units), thetas.size):
        residuals = _residuals_of_fits(block.X[part], block.y[part], thetas)
        h[part] = 1 / np.maximum(np.abs(residuals / units).max(axis=1), _LEAST_DISTANCE)
        block.X[part].add_rmatmat(residuals * (h[part] * block.weights[part])[:, None], gradients)
    return gradients, Curvatures(h)


def partial_out(problem: Problem, numeric: Array, sample: Data) -> tuple[Array, Array]:
    """Regress each numeric column, and then the targets, on the dummies.

    Return `thetas` and the sample's residuals, both with a column for each regression. X times a
    column of `thetas` is what the dummies leave of that numeric column. For the last one, it is the
    dummies' fit to the targets.

    The fits are robust, as in Maronna and Yohai (2000). They share their weights, which fall with a
    row's largest residual, so that each step needs one factorisation.
    """
    dummies = problem.with_pinned(numeric)
    hints = NO_HINTS
    thetas = np.zeros((problem.d + 1, len(numeric) + 1))
    thetas[numeric, np.arange(len(numeric))] = 1.0
    if problem.fit_intercept:
        thetas[-1] = -np.median(_residuals_of_fits(sample.X, sample.y, thetas), axis=0)
    residuals = _residuals_of_fits(sample.X, sample.y, thetas)
    units = typical_sizes(residuals)
    least_units = _LEAST_UNIT * units
    # A column that is mostly 0 keeps the typical size of its other values.
    is_dense = np.average(residuals != 0, 0, sample.weights) > 0.5
    for _ in range(_PARTIALLING_STEPS):
        gradients, curvatures = problem.scan_map(_weigh_by_distance, thetas, units)
        subproblem = _subproblem(dummies, curvatures, hints)
        for k, unit in enumerate(units):
            thetas[:, k] += subproblem.solve(
                np.zeros(len(thetas)), gradients[:, k], unit, Accuracy(_RTOL * unit**2, 0.0)
            ).move
        hints = subproblem.hints()
        residuals = _residuals_of_fits(sample.X, sample.y, thetas)
        units = np.where(is_dense, np.maximum(typical_sizes(residuals), least_units), units)
    return thetas, residuals


def _weigh_by_bisquare(block: Block, r: Array, c: float) -> tuple[Array, Curvatures]:
    """Return the gradient of the bisquare loss, and the rows' weights for the next step."""
    weights = bisquare_root_weight(r.clip(-c, c), c) ** 2
    h = np.maximum(weights, _REJECTED_WEIGHT * np.square(c / np.maximum(np.abs(r), c)))
    return block.X.rmatvec(block.weights * weights * r.clip(-c, c)), Curvatures(h)


def _residuals(block: Block, _state: Any, theta: Array) -> tuple[None, Array]:
    return None, block.residuals(theta)


def _scale_sums(block: Block, r: Array, c: float) -> Array:
    return block.kernels.evaluate(Bisquare(c), block.weights, r, None)[0]


def reweight(problem: Problem, start: Guess, share: float) -> Guess:
    """Alternate between solving for the M-scale and a step of reweighted least squares.

    The M-scale is that at which the mean loss is `share` of the greatest. The steps are shorter
    than Newton's, and so often find a lower minimum where levels have few rows.
    """
    theta, c = start.theta, start.delta
    hints = NO_HINTS
    for step in range(_MOST_STEPS):
        residuals = problem.scan_map(_residuals, theta)[1]
        previous_c = c
        for _ in range(_SCALE_STEPS):
            loss, _, products, *_ = problem.sum(_scale_sums, c, state=residuals)
            c = problem.floored(c * math.exp(log_step(loss, products, c, share)), theta)
        if step and c > (1 - _SETTLED) * previous_c:
            break
        gradient, curvatures = problem.scan_map(_weigh_by_bisquare, c, state=residuals)
        subproblem = _subproblem(problem, curvatures, hints)
        accuracy = Accuracy(_RTOL * _SETTLED * c * c, 0.0)
        theta = theta + subproblem.solve(theta, gradient, c, accuracy).move
        hints = subproblem.hints()
    return Guess(theta, c)
