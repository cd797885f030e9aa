"""Reweighted least squares on all rows, for an MM fit with too many dummies to search."""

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
from ..._linalg.subproblem import Subproblem, first_form
from ..._linalg.system import Accuracy
from ..._solvers.problem import Problem
from ..._solvers.scale.m_scale import log_step
from ..._solvers.task import Guess
from .sample import typical_sizes

_RTOL = 1e-3  # A weighted fit is solved to this share of what it has to explain.
_PARTIALLING_STEPS = 6  # Each moves a level's centre most of the way that is left to its median.
_LEAST_DISTANCE = 1.0  # Rows nearer to their level's centre, in typical sizes, all count fully.
_LEAST_UNIT = 1e-3  # What the dummies leave of a column counts as at least this share of it.
# The reweighting takes at most this many steps, since a descent finishes its work.
_MOST_STEPS = 60
# Once the scale falls by less than this share in a step, the minimum has been chosen.
_SETTLED = 1e-4
_REJECTED_WEIGHT = 1e-3  # A row at the threshold keeps this much, so that no level loses it all.
_SCALE_STEPS = 8  # Newton's method finds the M-scale well within this many steps.


def _subproblem(problem: Problem, curvatures: RowState, last: Subproblem | None) -> Subproblem:
    rows = WeightedRows(problem, curvatures)
    form = first_form(problem.shape, Penalty())
    return Subproblem(problem, rows.hessian(form, rows.sums(form)), Penalty(), last)


def _residual_lines(X: Design, y: Array, thetas: Array) -> Array:
    """The last of the `thetas` is a fit to the targets, and the others are fits to 0."""
    lines = X.matmat(thetas)
    lines[:, -1] -= y
    return lines


def _weigh_by_distance(
    block: Block, _: Any, thetas: Array, units: Array
) -> tuple[Array, Curvatures]:
    gradients, h = np.zeros(thetas.shape), np.empty(block.X.n)
    for part in block.X.chunks(len(units), thetas.size):
        lines = _residual_lines(block.X[part], block.y[part], thetas)
        h[part] = 1 / np.maximum(np.abs(lines / units).max(axis=1), _LEAST_DISTANCE)
        block.X[part].add_rmatmat(lines * (h[part] * block.weights[part])[:, None], gradients)
    return gradients, Curvatures(h)


def partial_out(problem: Problem, numeric: Array, sample: Data) -> tuple[Array, Array]:
    """What the dummies leave of each numeric column, and their fit to the targets: as a column of
    coefficients each, and in the sample's rows.

    The fits are robust, as in Maronna and Yohai (2000). They share their weights, which fall with a
    row's largest residual, so that each step needs one factorisation.
    """
    dummies, subproblem = problem.with_pinned(numeric), None
    thetas = np.zeros((problem.d + 1, len(numeric) + 1))
    thetas[numeric, np.arange(len(numeric))] = 1.0
    if problem.fit_intercept:
        thetas[-1] = -np.median(_residual_lines(sample.X, sample.y, thetas), axis=0)
    units = typical_sizes(lines := _residual_lines(sample.X, sample.y, thetas))
    # A column that is mostly 0 keeps the typical size of its other values.
    least_units = _LEAST_UNIT * units
    is_dense = np.average(lines != 0, 0, sample.weights) > 0.5
    for _ in range(_PARTIALLING_STEPS):
        gradients, curvatures = problem.scan_map(_weigh_by_distance, thetas, units)
        subproblem = _subproblem(dummies, curvatures, subproblem)
        for k, unit in enumerate(units):
            thetas[:, k] += subproblem.solve(
                np.zeros(len(thetas)), gradients[:, k], unit, Accuracy(_RTOL * unit**2, 0.0)
            ).move
        lines = _residual_lines(sample.X, sample.y, thetas)
        units = np.where(is_dense, np.maximum(typical_sizes(lines), least_units), units)
    return thetas, lines


def _weigh_by_bisquare(block: Block, r: Array, c: float) -> tuple[Array, Curvatures]:
    weights = bisquare_root_weight(r.clip(-c, c), c) ** 2
    h = np.maximum(weights, _REJECTED_WEIGHT * np.square(c / np.maximum(np.abs(r), c)))
    return block.X.rmatvec(block.weights * weights * r.clip(-c, c)), Curvatures(h)


def _residuals(block: Block, _: Any, theta: Array) -> tuple[None, Array]:
    return None, block.residuals(theta)


def _scale_sums(block: Block, r: Array, c: float) -> Array:
    return block.kernels.evaluate(Bisquare(c), block.weights, r, None)[0]


def reweight(problem: Problem, start: Guess, share: float) -> Guess:
    """The S-estimate's plain iteration. It takes shorter steps than Newton's method, and so often
    finds a lower minimum where levels have few rows.
    """
    theta, c, subproblem = start.theta, start.delta, None
    for step in range(_MOST_STEPS):
        residuals, before = problem.scan_map(_residuals, theta)[1], c
        for _ in range(_SCALE_STEPS):
            loss, _, products, *_ = problem.sum(_scale_sums, c, state=residuals)
            c = problem.floored(c * math.exp(log_step(loss, products, c, share)), theta)
        if step and c > (1 - _SETTLED) * before:
            break
        gradient, curvatures = problem.scan_map(_weigh_by_bisquare, c, state=residuals)
        subproblem = _subproblem(problem, curvatures, subproblem)
        theta = (
            theta
            + subproblem.solve(theta, gradient, c, Accuracy(_RTOL * _SETTLED * c * c, 0.0)).move
        )
    return Guess(theta, c)
