"""Find the band of rows that may yet change sides, after a quantile fit to a sample.

A residual is judged against the standard error of the sample's fitted value at that row, as in
Portnoy and Koenker (1997).
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._data.blocks import Block
from ..._data.inputs import Data
from ..._kernels.arrays import Array, weighted_median
from ..._kernels.loss import Loss
from ..._linalg.direct import DirectSystem, whitening
from ..._linalg.hessian import DiagonalHessian, FullHessian
from ..._linalg.matrix_free import row_products
from ..._linalg.penalty import Penalty
from ..._solvers.problem import Problem
from ..._solvers.state import State
from ..._solvers.task import Task

_KERNEL_WIDTH = 0.3  # The density is smoothed over this share of the median residual.
# This share of a column's square is added to the Hessian. A row with a direction that the sample
# lacks then lies in the band.
_RIDGE = 1e-6


class Band(NamedTuple):
    """A row x is near the fit if its residual over `‖x @ basis‖` is between `low` and `high`."""

    basis: Array
    low: float
    high: float


def rows_hessian(problem: Problem, rows: Data) -> FullHessian:
    """Compute the Hessian of least squares on a few of the problem's rows."""
    X, _, weights = rows.on(problem.blocks.compiled)
    s = np.full(X.n, 1 / X.n) if weights is None else weights / weights.sum()
    hessian = FullHessian.of(
        X.sandwich(problem.centre, s), problem.centre, partial(row_products, X, s)
    )
    return hessian if problem.fit_intercept else hessian.without_intercept()


def _inverse_root(problem: Problem, sample: Data, weights: Array) -> Array:
    """Find a root of the inverse of the sample's weighted Hessian, with a ridge for what it hasn't
    seen.
    """
    hessian = rows_hessian(problem, sample._replace(weights=weights))
    unseen = _RIDGE * np.where(hessian.varies, hessian.diagonal, np.maximum(hessian.mean**2, 1))
    hessian += DiagonalHessian(0.0, hessian.mean, unseen)
    return whitening(DirectSystem(hessian, Penalty(), hessian.diagonal > 0), problem.fit_intercept)


def _gradient(block: Block, _: Any, theta: Array, loss: Loss) -> Array:
    return block.kernels.gradient_pass(block.X, block.y, block.weights, theta, loss)[0]


def band_about(task: Task, sample: Data, found: State, share: float) -> tuple[Array, Band]:
    """Return a better fit than the sample's, and a band that holds about that `share` of the rows
    on each side of it. The better fit is one Newton step on all rows.

    Where the noise grows with a column, the rows far out in it are known far less well than their
    leverage says. So both use the Hessian of the exact loss, which weighs a row by its density.
    """
    problem, (X, y, weights) = task.problem, sample
    r = X.matvec(found.theta[:-1], found.theta[-1]) - y
    weights = np.full(X.n, 1 / X.n) if weights is None else weights / weights.sum()
    plain = _inverse_root(problem, sample, weights)
    width = (
        weighted_median(np.abs(r), weights * (np.abs(r) > found.delta)) * _KERNEL_WIDTH
        or found.delta
    )
    densities = weights * width / (np.pi * (width**2 + r * r))  # Cauchy's kernel
    root = _inverse_root(problem, sample, densities) / densities.sum() ** 0.5
    theta = found.theta
    if not task.penalty.shrinks:
        gradient = problem.scan(_gradient, theta, found.objective.loss) / found.delta
        theta = theta - root @ (gradient @ root)
        r = X.matvec(theta[:-1], theta[-1]) - y
    # The covariance of the sample's fit is `H⁻¹ G H⁻¹`, where `root` gives H⁻¹ and `plain` G⁻¹.
    basis = root @ np.linalg.pinv(np.linalg.lstsq(root, plain)[0]).T
    distances = np.sort(r / np.sqrt(np.maximum(X.projected_norms(basis), np.finfo(float).tiny)))
    zero, rows = int(distances.searchsorted(0.0)), int(share * X.n) + problem.d
    low, high = distances[max(zero - rows, 0)], distances[min(zero + rows, X.n - 1)]
    return theta, Band(basis, min(low, 0.0), max(high, 0.0))
