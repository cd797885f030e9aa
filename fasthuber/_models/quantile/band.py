"""After a quantile fit to a sample, find the rows whose residuals may change sign in the full fit.

They form a band around the fit. A residual is judged against the standard error of the sample's
fitted value at that row, as in Portnoy and Koenker (1997).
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

# The bandwidth of the kernel that estimates the residuals' density at 0, as a share of the median
# absolute residual. It leaves about a sixth of the rows within one bandwidth of the fit.
_KERNEL_WIDTH = 0.3
# This share of each column's variance is added to the Hessian's diagonal. A row that varies in a
# direction in which the sample doesn't then gets a huge standard error, and falls in the band.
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


def _gradient(block: Block, _state: Any, theta: Array, loss: Loss) -> Array:
    return block.kernels.gradient_pass(block.X, block.y, block.weights, theta, loss)[0]


def band_about(task: Task, sample: Data, sample_fit: State, share: float) -> tuple[Array, Band]:
    """Return a fit, and a band that holds about that `share` of the rows on each side of it.

    The fit is the sample's. Without a penalty, it is first improved by a Newton step on all rows.

    If the noise grows with a column, leverage understates the error of the fitted values where that
    column is large. So the step and the band both use the Hessian H of the exact quantile loss,
    which weights each row by the residuals' density at 0.
    """
    problem, theta, delta = task.problem, sample_fit.theta, sample_fit.delta
    X, y, weights = sample
    r = X.matvec(theta[:-1], theta[-1]) - y
    weights = np.full(X.n, 1 / X.n) if weights is None else weights / weights.sum()

    # Residuals within the threshold are ties, which would drive the bandwidth to 0.
    median = weighted_median(np.abs(r), np.where(np.abs(r) > delta, weights, 0.0))
    width = _KERNEL_WIDTH * median if median else delta
    densities = weights * width / (np.pi * (width**2 + r * r))  # Cauchy's kernel
    root = _inverse_root(problem, sample, densities) / densities.sum() ** 0.5
    if not task.penalty.shrinks:
        gradient = problem.scan(_gradient, theta, sample_fit.objective.loss) / delta
        theta = theta - root @ (gradient @ root)
        r = X.matvec(theta[:-1], theta[-1]) - y

    # With G the ordinary Gram matrix, the fit's covariance is proportional to `H⁻¹ G H⁻¹`. Here
    # `root` is a square root of H⁻¹, and `gram_root` one of G⁻¹. If `root @ M = gram_root`, then
    # `root @ M⁻ᵀ` is a square root of that covariance.
    gram_root = _inverse_root(problem, sample, weights)
    change_of_basis = np.linalg.lstsq(root, gram_root)[0]
    basis = root @ np.linalg.pinv(change_of_basis).T
    errors = np.sqrt(np.maximum(X.projected_norms(basis), np.finfo(float).tiny))
    distances = np.sort(r / errors)
    first_nonnegative = int(distances.searchsorted(0.0))
    rows_each_side = int(share * X.n) + problem.d
    low = distances[max(first_nonnegative - rows_each_side, 0)]
    high = distances[min(first_nonnegative + rows_each_side, X.n - 1)]
    return theta, Band(basis, min(low, 0.0), max(high, 0.0))
