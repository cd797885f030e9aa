"""After a quantile fit to a sample, find the rows whose residuals may change sign in the full fit.

They form a band around the fit. A residual is judged against the standard error of the sample's
fitted value at that row, as in Portnoy and Koenker (1997).
"""

from functools import partial
from typing import Any

import numpy as np

from ..._data.blocks import Block, RowState
from ..._data.inputs import Data
from ..._kernels.arrays import Array, weighted_median
from ..._kernels.loss import Loss
from ..._linalg.direct import DirectSystem, whitening
from ..._linalg.hessian import DiagonalHessian, FullHessian
from ..._linalg.matrix_free import row_products
from ..._linalg.penalty import Penalty
from ..._solvers.problem import Problem
from ..._solvers.scale.smoothing import Smoothing
from ..._solvers.state import State
from ..._solvers.task import Task

# The bandwidth of the kernel that estimates the residuals' density at 0, as a share of the median
# absolute residual. It leaves about a sixth of the rows within one bandwidth of the fit.
_KERNEL_WIDTH = 0.3
# This share of each column's variance is added to the Hessian's diagonal. A row that varies in a
# direction in which the sample doesn't then gets a huge standard error, and falls in the band.
_RIDGE = 1e-6
# A fitted value with a leverage of 1 / k rests on about k rows of the sample. It is trusted only if
# this many of those are expected beyond the quantile. With fewer, rows outside the band still
# change sides now and then, and the fit has to be repeated.
_LEAST_TAIL_ROWS = 3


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


def _errors(block: Block, _state: Any, basis: Array) -> tuple[None, Array]:
    """Find numbers that are proportional to the standard errors of the fitted values."""
    return None, np.sqrt(block.X.projected_norms(basis))


def _gradient(block: Block, errors: Array, most_error: float, theta: Array, loss: Loss) -> Array:
    """Sum the gradient over the rows whose error is at most `most_error`."""
    weights = block.weights * (errors <= most_error)
    return block.kernels.gradient_pass(block.X, block.y, weights, theta, loss)[0]


def _sides(block: Block, errors: Array, theta: Array, low: float, high: float, tie: float) -> Any:
    """A row is in the band if its residual over its error is between `low` and `high`."""
    r = block.residuals(theta)
    return None, (r > high * errors + tie).astype(np.int8) - (r < low * errors - tie)


def _low_leverage_rows(problem: Problem, sample: Data, quantile: float) -> Data:
    """Return the sample's rows of low leverage. Weights are divided by the whole sample's total.

    The fit bends to the other rows, such as those of a rare level, so their residuals understate
    its error. Once they are left out, all rows like them count as unseen, and fall in the band.
    """
    X, _, weights = sample
    weights = np.full(X.n, 1 / X.n) if weights is None else weights / weights.sum()
    leverages = weights * X.projected_norms(_inverse_root(problem, sample, weights))
    kept = leverages < min(quantile, 1 - quantile) / _LEAST_TAIL_ROWS
    return sample._replace(weights=weights).take(np.flatnonzero(kept))


def assign_sides(
    task: Task, sample: Data, sample_fit: State, share: float
) -> tuple[Array, RowState]:
    """Return a fit, and each row's side of a band about it: 1 or −1 beyond it, and 0 within it.

    The band holds about that `share` of the rows on each side. The fit is the sample's. Without a
    penalty, it is first improved by a Newton step on all rows.

    If the noise grows with a column, leverage understates the error of the fitted values where that
    column is large. So the step and the band both use the Hessian H of the exact quantile loss,
    which weights each row by the residuals' density at 0.
    """
    assert isinstance(task.rule, Smoothing)
    problem, theta, delta = task.problem, sample_fit.theta, sample_fit.delta
    sample = _low_leverage_rows(problem, sample, task.rule.quantile)
    X, y, weights = sample
    assert weights is not None
    r = X.matvec(theta[:-1], theta[-1]) - y

    # Residuals within the threshold are ties, which would drive the bandwidth to 0.
    median = weighted_median(np.abs(r), np.where(np.abs(r) > delta, weights, 0.0))
    width = _KERNEL_WIDTH * median if median else delta
    densities = weights * width / (np.pi * (width**2 + r * r))  # Cauchy's kernel
    root = _inverse_root(problem, sample, densities) / densities.sum() ** 0.5

    # With G the ordinary Gram matrix, the fit's covariance is proportional to `H⁻¹ G H⁻¹`. Here
    # `root` is a square root of H⁻¹, and `gram_root` one of G⁻¹. If `root @ M = gram_root`, then
    # `root @ M⁻ᵀ` is a square root of that covariance.
    gram_root = _inverse_root(problem, sample, weights)
    change_of_basis = np.linalg.lstsq(root, gram_root)[0]
    basis = root @ np.linalg.pinv(change_of_basis).T
    sample_errors = np.sqrt(np.maximum(X.projected_norms(basis), np.finfo(float).tiny))
    _, errors = problem.scan_map(_errors, basis)

    if not task.penalty.shrinks:
        # H knows nothing of rows that are unlike the sample's, and they would throw the step far.
        arguments = sample_errors.max(), theta, sample_fit.objective.loss
        gradient = problem.scan(_gradient, *arguments, state=errors) / delta
        theta = theta - root @ (gradient @ root)
        r = X.matvec(theta[:-1], theta[-1]) - y

    distances = np.sort(r / sample_errors)
    first_nonnegative = int(distances.searchsorted(0.0))
    rows_each_side = int(share * X.n) + problem.d
    low = distances[max(first_nonnegative - rows_each_side, 0)]
    high = distances[min(first_nonnegative + rows_each_side, X.n - 1)]
    _, sides = problem.scan_map(_sides, theta, min(low, 0.0), max(high, 0.0), delta, state=errors)
    return theta, sides
