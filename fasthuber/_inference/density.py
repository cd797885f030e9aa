"""Compute the influence function of a quantile fit, from the noise's density at the quantile.

That density differs between rows. A regression of `log |r|` on the columns gives each row a scale.
The rows that lie within a few scales of the fit then show the density (Powell, 1991), and their
share follows Hall and Sheather (1988). The result is consistent even where the regression is wrong.
"""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block, RowState
from .._kernels.arrays import Array, dot, weighted_quantiles
from .._linalg.direct import DirectSystem
from .._linalg.matrix_free import Curvatures, WeightedRows
from .._linalg.penalty import Penalty
from .._solvers.problem import Problem
from .influence import Influence, residuals_of, sample_of_values

_LEVEL = 0.95  # The bandwidth is best for intervals of this level.
_ROWS_PER_PARAMETER = 3  # With this many rows near the fit, their own Hessian counts half.
# After the smoothing, a residual that should be 0 is below this share of the median residual.
_TIED = 1e-4
# Where all residuals should be 0, their median is below this share of the targets' spread.
_EXACT = 1e-7
_MOST_TIES = 0.25  # More ties than this share of the rows near the fit would falsify the density.
_LOG_SIZE_VARIANCE = 1.25  # This is the variance of `log |r|` for Gaussian noise.
_TRIMMED = 0.002  # The scales of this share of the rows, at each end, are not extrapolated.
_NO_DENSITY = (
    "Many residuals are 0, as with a discrete target, so there is no density at the quantile and "
    "no standard error. Add uniform noise of one step's width to y, or use FastHuberRegressor"
)


def bandwidth(size: float, quantile: float) -> float:
    """The share of the rows, on each side of the fit, that show the density at it."""
    normal = NormalDist()
    x, z = normal.inv_cdf(quantile), normal.inv_cdf((1 + _LEVEL) / 2)
    share = (1.5 * z**2 * normal.pdf(x) ** 2 / (2 * x**2 + 1) / size) ** (1 / 3)
    return min(share, quantile, 1 - quantile)


class _Density(NamedTuple):
    quantile: float
    zero: float  # Up to this size, a residual is one that the fit passes through.
    reach: float  # Up to this size, in its row's scales, a residual is near the fit.
    near: float  # the curvature of such a row, times its scale
    far: float  # that of the others
    mean: float  # that of a row on the fit, which says nothing of the density
    variance_factor: float
    kept: float  # the share of the rows off the fit, which undoes a correction that they don't need


class _QuantileTerms(NamedTuple):
    r: Array
    scales: Array
    density: _Density

    @property
    def unscored(self) -> Array:
        return np.flatnonzero(np.abs(self.r) <= self.density.zero)

    @property
    def scores(self) -> Array:
        scores = (self.r > 0) - self.density.quantile
        scores[self.unscored] = 0.0
        return scores

    @property
    def h(self) -> Array:
        density = self.density
        h = np.where(np.abs(self.r) <= density.reach * self.scales, density.near, density.far)
        h[self.unscored] = density.mean
        return h / self.scales

    @property
    def expected_h(self) -> Array:
        return self.density.mean / self.scales

    @property
    def curvatures(self) -> Array:
        return self.h

    @property
    def inlier_curvatures(self) -> Any:
        return self.density.near / self.scales

    def variances(self, scores: Array) -> Array:
        variances, quantile = self.density.variance_factor * scores**2, self.density.quantile
        variances[self.unscored] = quantile * (1 - quantile)
        return variances * self.density.kept

    @property
    def threshold_scores(self) -> Array | None:
        return None

    def threshold_slopes(self, block: Block, scores: Array) -> Array:
        return np.zeros((2, block.X.d + 1))


def _log_sizes(block: Block, r: Array, zero: float, least: float) -> tuple[Array, Curvatures]:
    counted = 1.0 * (np.abs(r) > zero)
    logs = np.log(np.maximum(np.abs(r), least) / least)
    return block.X.rmatvec(block.weights * counted * logs), Curvatures(counted)


def _scale_model(
    problem: Problem, residuals: RowState, columns: Array, zero: float, least: float, size: float
) -> Array:
    """The coefficients of the logarithm of a row's scale, shrunk as James and Stein would."""
    products, counted = problem.scan_map(_log_sizes, zero, least, state=residuals)
    theta = np.zeros(problem.d + 1)
    if not len(columns):
        return theta
    hessian = WeightedRows(problem, counted).restrict(columns)
    system = DirectSystem(hessian, Penalty(), hessian.varies)
    covariances = products[columns] - hessian.mean * products[-1]
    slopes = system.inverse(system.usable)(covariances)
    explained = dot(slopes, covariances)
    by_chance = _LOG_SIZE_VARIANCE * (len(columns) + 2) / size
    theta[columns] = slopes * (1 - by_chance / explained if explained > by_chance else 0.0)
    theta[-1] = -dot(hessian.mean, theta[columns])
    return theta


def _log_scales(block: Block, _state: Any, theta: Array) -> tuple[None, Array]:
    return None, block.X.matvec(theta[:-1], theta[-1])


def _terms(_: Block, state: tuple[Array, Array], bounds: Array, density: _Density) -> Any:
    return None, _QuantileTerms(state[0], np.exp(state[1].clip(*bounds)), density)


def quantile_influence(
    problem: Problem, theta: Array, quantile: float, parameters: int, size: float, columns: Array
) -> Influence:
    """The fit passes through a row for each of its `parameters`. The scale depends on `columns`."""
    residuals = residuals_of(problem, theta, 1.0)
    r, weights = sample_of_values(problem, residuals)
    sizes, on_fit = np.abs(r), int(parameters * len(r) / problem.count)
    if on_fit >= len(r):
        raise ValueError(f"The sample has {problem.count} rows: it must exceed p = {parameters}")
    ordered, share = np.sort(sizes), 2 * bandwidth(size, quantile)
    middle, mean_size = ordered[(on_fit + len(r)) // 2], dot(weights, sizes)
    zero = max(
        ordered[on_fit - 1] if on_fit else 0.0, _TIED * middle if len(r) == problem.count else 0.0
    )
    ties = np.count_nonzero(sizes <= _TIED * middle) - _ROWS_PER_PARAMETER * on_fit
    is_exact = (
        middle <= _EXACT * problem.target_spread or middle * ordered[-1] <= _TIED * mean_size**2
    )
    if is_exact or ties > max(_MOST_TIES * share * len(r), 1):
        raise ValueError(_NO_DENSITY)

    model = _scale_model(problem, residuals, columns, zero, _TIED * middle, size)
    log_scales = problem.scan_map(_log_scales, model)[1]
    logs = sample_of_values(problem, log_scales)[0]
    bounds, off_fit = np.quantile(logs, [_TRIMMED, 1 - _TRIMMED]), sizes > zero
    relative, weights = (sizes / np.exp(logs.clip(*bounds)))[off_fit], weights[off_fit]
    reach = float(weighted_quantiles(relative, weights, [share])[0])
    kept = weights.sum()
    near_share = dot(weights, relative <= reach) / kept

    # Where few rows lie near the fit for each parameter, their Hessian is noise, and its inverse is
    # far too large. So it is shrunk towards an even density.
    near_rows = near_share * kept * size
    even = _ROWS_PER_PARAMETER * parameters / (near_rows + _ROWS_PER_PARAMETER * parameters)
    # The fit takes rows from a tail, so the scores' variance is set to its known value.
    variance = quantile * (1 - quantile)
    shown = dot(weights, ((r[off_fit] > 0) - quantile) ** 2) / kept
    density = _Density(
        quantile,
        zero,
        reach,
        1 - even + even * near_share,
        even * near_share,
        near_share,
        variance / shown,
        kept,
    )
    terms = problem.map(
        _terms, bounds, density, state=list(zip(residuals, log_scales, strict=True))
    )[1]
    tail_rows = min(quantile, 1 - quantile) * size / max(parameters, 1)
    return Influence(terms, 2 * reach, variance, has_noise_model=True, tail_rows=tail_rows)
