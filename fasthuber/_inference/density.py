"""A quantile fit's influence: Powell's sandwich, with Hall and Sheather's bandwidth."""

from statistics import NormalDist

import numpy as np

from .._kernels.jit import Array
from .covariance import Influence

_LEVEL = 0.95  # of the intervals that the bandwidth is best for
_TIED = 1e-4  # of the median residual: the smoothing leaves less of one that is 0


def bandwidth(size: float, quantile: float) -> float:
    """The share of the rows, on each side of the fit, that show the density at it."""
    normal = NormalDist()
    x, z = normal.inv_cdf(quantile), normal.inv_cdf((1 + _LEVEL) / 2)
    share = (1.5 * z**2 * normal.pdf(x) ** 2 / (2 * x**2 + 1) / size) ** (1 / 3)
    return min(share, quantile, 1 - quantile)


def quantile_influence(r: Array, weights: Array, quantile: float, parameters: int) -> Influence:
    """The fit passes through one row for each parameter. Those say nothing of the density, so
    they get the mean curvature, and the mean score's size.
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
    if not half > _TIED * middle or not middle > _TIED * np.average(sizes, weights=weights) ** 2 / (
        sizes.max() or 1
    ):
        raise ValueError(
            "Many residuals are 0, as with a discrete target, so there is no density at the "
            "quantile and no standard error. Add uniform noise of one step's width to y, or use "
            "FastHuberRegressor"
        )
    curvatures, scores = (sizes <= half) * 1.0, np.where(r < 0, -quantile, 1 - quantile)
    curvatures[fitted] = weights[others] @ curvatures[others] / running[-1]
    scores[fitted] = 0.0
    return Influence(scores, curvatures, 2 * half, quantile * (1 - quantile))
