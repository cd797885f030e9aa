"""A quantile fit's influence: Powell's sandwich, with Hall and Sheather's bandwidth."""

from statistics import NormalDist

import numpy as np

from .._kernels.arrays import Array
from .covariance import Influence

_LEVEL = 0.95  # of the intervals that the bandwidth is best for
_ROWS_A_PARAMETER = 3  # near the fit, at which their own Hessian counts half
_TIED = 1e-4  # of the median residual: the smoothing leaves less of one that is 0


def bandwidth(size: float, quantile: float) -> float:
    """The share of the rows, on each side of the fit, that show the density at it."""
    normal = NormalDist()
    x, z = normal.inv_cdf(quantile), normal.inv_cdf((1 + _LEVEL) / 2)
    share = (1.5 * z**2 * normal.pdf(x) ** 2 / (2 * x**2 + 1) / size) ** (1 / 3)
    return min(share, quantile, 1 - quantile)


def quantile_influence(r: Array, weights: Array, quantile: float, parameters: int) -> Influence:
    """The fit passes through one row for each parameter. Those say nothing of the density, so
    they get the mean curvature. Where the rows near the fit are few for each parameter, their
    Hessian is noise whose inverse is far too large, so it is shrunk toward an even density.
    """
    sizes, size = np.abs(r), float(weights.sum())
    order = np.flatnonzero(weights)
    order = order[np.argsort(sizes[order], kind="stable")]
    fitted, others = order[:parameters], order[parameters:]
    if not len(others):
        raise ValueError(f"The sample has {len(order)} rows: it must exceed p = {parameters}")
    running = np.cumsum(weights[others])
    share = 2 * bandwidth(size, quantile)
    half, middle = sizes[others[running.searchsorted([share * running[-1], running[-1] / 2])]]
    mean = np.average(sizes, weights=weights)
    if not (half > _TIED * middle and middle * sizes.max() > _TIED * mean**2):
        raise ValueError(
            "Many residuals are 0, as with a discrete target, so there is no density at the "
            "quantile and no standard error. Add uniform noise of one step's width to y, or use "
            "FastHuberRegressor"
        )
    near, scores = sizes <= half, np.where(r < 0, -quantile, 1 - quantile)
    count, prior = weights[others] @ near[others], _ROWS_A_PARAMETER * parameters
    curvatures = (near + prior / running[-1]) * count / (count + prior)
    curvatures[fitted], scores[fitted] = count / running[-1], 0.0
    variance = quantile * (1 - quantile)
    variances = scores**2  # a tail has lost rows to the fit, so their mean is set to the known one
    variances *= variance * running[-1] / (weights @ variances)
    variances[fitted] = variance
    variances *= running[-1] / size  # which needs no correction for the degrees of freedom
    return Influence(scores, variances, curvatures, 2 * half, variance, fitted)
