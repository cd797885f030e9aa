"""Compute the influence function of a Huber, an MM or a quantile fit.

The fit solves `mean ψ(r) x = 0`, and its threshold δ solves an equation of its own. Stacking the
two (Huber and Ronchetti, 2009, section 6.4) gives a row's influence on the coefficients:

    −(H + u vᵀ)⁻¹ (ψ x + u e)

Here `H` is the mean of `ψ′ x xᵀ`, and `u` is how the first equation moves with `log δ`. The vector
`v` is how `log δ` moves with the coefficients, and `e` is the row's direct influence on `log δ`.
Under symmetric noise `u` is 0, and this is the usual sandwich. For the MM fit, see Croux, Dhaene
and Hoorelbeke (2003).
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from .._data.blocks import Block, RowState, spread_rows
from .._data.problem import Problem
from .._kernels.arrays import Array, dot, weighted_quantiles
from .._kernels.loss import Bisquare, Huber, bisquare_root_weight
from .._kernels.small import median_window
from .._linalg.direct import DirectSystem
from .._linalg.hessian import Curvatures, WeightedRows
from .._linalg.penalty import NO_PENALTY
from .._models.levels import count_parameters
from .._solvers.threshold import TUNING, UNBOUNDED

# A row with no curvature keeps this share of its IRLS weight, so that a level which has only
# outliers can still be partialled out. It changes nothing else.
_LEAST_CURVATURE = 1e-7
_CONCAVE_CURVATURE = 0.1  # Where the bisquare is concave, a row keeps this share of that weight.
_SAMPLE_ROWS = 100_000  # This many residuals give any quantile that is needed to about 1%.


@dataclass
class Terms(ABC):
    """The terms of an estimator's equations, for the rows of one block.

    It stores little but their residuals, and computes the rest on demand. Both are in the
    influence's unit.
    """

    r: Array

    @property
    @abstractmethod
    def scores(self) -> Array:
        """Each row's ψ."""

    @property
    @abstractmethod
    def h(self) -> Array:
        """Each row's weight in the Hessian: ψ′, but positive unless the fit rejects the row."""

    @property
    def curvatures(self) -> Array:
        """Each row's ψ′, which may be negative."""
        return self.h

    @property
    def expected_h(self) -> Array:
        """The mean of `h` at the row's columns, where a model of the noise gives it."""
        return self.h

    def variances(self, scores: Array) -> Array:
        """Estimate each score's variance, before a correction for leverage."""
        return scores * scores

    @property
    def threshold_scores(self) -> Array | None:
        """Each row's `e`, or None if the threshold is not estimated."""
        return None

    def threshold_slopes(self, block: Block, scores: Array) -> Array:
        """Sum the block's parts of `u` and `v`, and return them as the two rows of an array."""
        return np.zeros((2, block.X.d + 1))

    @property
    def unscored(self) -> Array:
        """The rows that a quantile fit passes through. Their scores may be anything up to ±1."""
        return np.empty(0, np.intp)


class Influence(NamedTuple):
    name: str  # what a summary calls the fit
    scale: float  # that of the noise, or 0 if the fit estimates none
    terms: RowState  # the `Terms` of each block
    unit: float  # the unit of the scores, in the units of y
    largest_score: float
    convex: bool = True  # whether `h` is as good as `curvatures`
    smooth: bool = True  # A quantile's scores are only signs, which leverage doesn't shrink.
    df_per_row: float = 1.0  # A quantile's is less, since only rows near the fit show the density.


def _residuals(block: Block, theta: Array, unit: float) -> tuple[None, Array]:
    r = block.residuals(theta)
    r /= unit
    return None, r


def _sample(block: Block, values: Array, share: float) -> list[tuple[Array, Array]]:
    weights = block.weights
    if share < 1:
        rows = spread_rows(len(values), math.ceil(share * len(values)))
        values, weights = values[rows], weights[rows]
    if not weights.all():
        values, weights = values[weights > 0], weights[weights > 0]
    return [(values, weights)]


def _residuals_of(problem: Problem, theta: Array, unit: float) -> RowState:
    return problem.scan_map(_residuals, theta, unit)[1]


def _sample_of_values(problem: Problem, values: RowState) -> tuple[Array, Array]:
    """Sample the blocks' values, or take all if they are few. The weights returned sum to 1."""
    pieces = problem.sum(_sample, values, _SAMPLE_ROWS / problem.count)
    sample, weights = map(np.concatenate, zip(*pieces, strict=True))
    return sample, weights / weights.sum()


# Huber
# -----


class _MedianWindow(NamedTuple):
    """An interval of `|r|` around its median, `middle`, which shows the density there."""

    low: float
    middle: float
    high: float
    share: float  # the share of the weight, from `low` to `high`


@dataclass
class _HuberTerms(Terms):
    loss: Huber
    window: _MedianWindow | None  # None if the threshold was given

    @property
    def scores(self) -> Array:
        return self.r.clip(*self.loss)

    @property
    def curvatures(self) -> Array:
        return self.loss.curvature(self.r)

    @property
    def h(self) -> Array:
        magnitudes = np.abs(self.r)
        h = np.maximum(magnitudes, self.loss.high)
        np.divide(_LEAST_CURVATURE * self.loss.high, h, out=h)
        return np.maximum(h, magnitudes <= self.loss.high, out=h)

    @property
    def threshold_scores(self) -> Array | None:
        """A row moves the median of `|r|` towards its side, by less where the rows are dense."""
        if self.window is None:
            return None
        low, middle, high, share = self.window
        magnitudes = np.abs(self.r)
        sides = np.subtract(magnitudes > middle, magnitudes < middle, dtype=np.int8)
        return sides * ((high - low) / (2 * share * middle))

    def threshold_slopes(self, block: Block, scores: Array) -> Array:
        """Only the outliers' scores move with δ, and only the rows near the median move it."""
        assert self.window
        low, middle, high, share = self.window
        u = block.X.rmatvec(block.weights * scores * (scores != self.r))
        magnitudes = np.abs(self.r)
        near = np.flatnonzero((low <= magnitudes) & (magnitudes <= high))
        v = np.zeros_like(u)
        if len(near):
            signs = np.where(self.r[near] > 0, 1.0, -1.0)
            v = block.X.take(near).rmatvec(block.weights[near] * signs / (share * middle))
        return np.array([u, v])


def _huber_terms(
    _: Block, r: Array, loss: Huber, window: _MedianWindow | None
) -> tuple[None, Terms]:
    return None, _HuberTerms(r, loss, window)


def huber_influence(
    problem: Problem, theta: Array, delta: float, scale: float, estimated: bool, size: float
) -> Influence:
    """`estimated` says whether the threshold came from the median residual, and `size` is the
    sample size.
    """
    unit = min(delta, scale)
    threshold = min(delta / unit, UNBOUNDED)
    loss = Huber(-threshold, threshold)
    residuals = _residuals_of(problem, theta, unit)
    window = None
    if estimated:
        r, weights = _sample_of_values(problem, residuals)
        half = median_window(min(size, _SAMPLE_ROWS))
        magnitudes = np.abs(r)
        low, middle, high = weighted_quantiles(magnitudes, weights, [0.5 - half, 0.5, 0.5 + half])
        if middle > 0:
            share = dot(weights, (low <= magnitudes) & (magnitudes <= high))
            window = _MedianWindow(low, middle, high, share)
    terms = problem.map(_huber_terms, residuals, loss, window)[1]
    return Influence("Huber regression", scale, terms, unit, threshold)


# MM
# --


@dataclass
class _BisquareTerms(Terms):
    loss: Bisquare
    influences: Array  # on the scale

    @property
    def threshold_scores(self) -> Array:
        return self.influences

    @property
    def scores(self) -> Array:
        return self.loss.derivative(self.r)

    @property
    def curvatures(self) -> Array:
        return self.loss.curvature(self.r)

    @property
    def h(self) -> Array:
        irls_weights = bisquare_root_weight(self.r, self.loss.c) ** 2
        return np.maximum(self.curvatures, _CONCAVE_CURVATURE * irls_weights)

    def threshold_slopes(self, block: Block, scores: Array) -> Array:
        """The S-estimate minimises the scale, so that doesn't move with it, and `v` is 0."""
        u = block.X.rmatvec(block.weights * (scores - self.r * self.curvatures))
        return np.array([u, np.zeros_like(u)])


def _bisquare_terms(
    block: Block,
    s_residuals: Array,
    theta: Array,
    scale: float,
    loss: Bisquare,
    mean: float,
    slope: float,
) -> tuple[None, Terms]:
    r = np.clip(block.residuals(theta) / scale, -loss.c, loss.c)
    s_losses = Bisquare(TUNING).value(np.clip(s_residuals, -TUNING, TUNING))
    return None, _BisquareTerms(r, loss, (s_losses - mean) / slope)


def mm_influence(
    problem: Problem, theta: Array, s_theta: Array | None, delta: float, scale: float
) -> Influence:
    """`s_theta` is the S-estimate, whose residuals gave the scale. None takes that as known."""
    loss = Bisquare(delta / scale)
    s_loss = Bisquare(TUNING)
    s_residuals = _residuals_of(problem, theta if s_theta is None else s_theta, scale)
    r, weights = _sample_of_values(problem, s_residuals)
    r = np.clip(r, -TUNING, TUNING)
    mean = dot(weights, s_loss.value(r))
    slope = dot(weights, s_loss.derivative(r) * r) or np.inf
    slope = np.inf if s_theta is None else slope
    terms = problem.scan_map(_bisquare_terms, s_residuals, theta, scale, loss, mean, slope)[1]
    return Influence("MM regression", scale, terms, scale, loss.c, convex=False)


# Quantiles
# ---------
# A quantile's influence needs the noise's density at the quantile, which differs between rows.
# A regression of `log |r|` on the columns gives each row a scale. The rows within a few scales of
# the fit then show the density (Powell, 1991), and their share follows Hall and Sheather (1988).
# The result is consistent even where the regression is wrong.

_LEVEL = 0.95  # The bandwidth is best for intervals of this level.
_LEAST_NEAR_ROWS = 8  # Fewer rows near the fit would often show far too high a density.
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


def _bandwidth(size: float, quantile: float) -> float:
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


@dataclass
class _QuantileTerms(Terms):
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

    def variances(self, scores: Array) -> Array:
        variances, quantile = self.density.variance_factor * scores**2, self.density.quantile
        variances[self.unscored] = quantile * (1 - quantile)
        return variances


def _log_sizes(block: Block, r: Array, zero: float, least: float) -> tuple[Array, Curvatures]:
    counted = 1.0 * (np.abs(r) > zero)
    logs = np.log(np.maximum(np.abs(r), least) / least)
    return block.X.rmatvec(block.weights * counted * logs), Curvatures(counted)


def _scale_model(
    problem: Problem, residuals: RowState, columns: Array, zero: float, least: float, size: float
) -> Array:
    """The coefficients of the logarithm of a row's scale, shrunk as James and Stein would."""
    products, counted = problem.scan_map(_log_sizes, residuals, zero, least)
    theta = np.zeros(problem.d + 1)
    if not len(columns):
        return theta
    hessian = WeightedRows(problem, counted).restrict(columns)
    system = DirectSystem(hessian, NO_PENALTY, hessian.varies)
    covariances = products[columns] - hessian.mean * products[-1]
    slopes = system.inverse(system.usable)(covariances)
    explained = dot(slopes, covariances)
    by_chance = _LOG_SIZE_VARIANCE * (len(columns) + 2) / size
    theta[columns] = slopes * (1 - by_chance / explained if explained > by_chance else 0.0)
    theta[-1] = -dot(hessian.mean, theta[columns])
    return theta


def _log_scales(block: Block, theta: Array) -> tuple[None, Array]:
    return None, block.X.matvec(theta[:-1], theta[-1])


def _terms(
    _: Block, r: Array, log_scales: Array, bounds: Array, density: _Density
) -> tuple[None, Terms]:
    return None, _QuantileTerms(r, np.exp(log_scales.clip(*bounds)), density)


def quantile_influence(
    problem: Problem, theta: Array, quantile: float, size: float, columns: Array
) -> Influence:
    """The noise's scale may depend on `columns`."""
    parameters = count_parameters(problem)  # The fit passes through a row for each.
    residuals = _residuals_of(problem, theta, 1.0)
    r, weights = _sample_of_values(problem, residuals)
    sizes, on_fit = np.abs(r), int(parameters * len(r) / problem.count)
    if on_fit >= len(r):
        raise ValueError(f"The sample has {problem.count} rows: it must exceed p = {parameters}")
    ordered, bandwidth = np.sort(sizes), _bandwidth(size, quantile)
    share = 2 * bandwidth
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
    logs = _sample_of_values(problem, log_scales)[0]
    bounds, off_fit = np.quantile(logs, [_TRIMMED, 1 - _TRIMMED]), sizes > zero
    relative, weights = (sizes / np.exp(logs.clip(*bounds)))[off_fit], weights[off_fit]
    share = min(max(share, _LEAST_NEAR_ROWS / (size * weights.sum())), 1.0)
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
    )
    terms = problem.map(_terms, residuals, log_scales, bounds, density)[1]
    name = f"Quantile regression at {quantile:g}"
    # An error is inversely proportional to the count of near rows, so two make a degree of freedom.
    return Influence(name, 0.0, terms, 2 * reach, np.inf, smooth=False, df_per_row=bandwidth)
