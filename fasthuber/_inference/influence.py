"""Compute the influence function of a Huber or an MM fit, with that of its estimated threshold.

The fit solves `mean ψ(r) x = 0`, and its threshold δ solves an equation of its own. Stacking the
two (Huber and Ronchetti, 2009, section 6.4) gives a row's influence on the coefficients:

    −(H + u vᵀ)⁻¹ (ψ x + u e)

Here `H` is the mean of `ψ′ x xᵀ`, and `u` is how the first equation moves with `log δ`. The vector
`v` is how `log δ` moves with the coefficients, and `e` is the row's direct influence on `log δ`.
Under symmetric noise `u` is 0, and this is the usual sandwich. For the MM fit, see Croux, Dhaene
and Hoorelbeke (2003).
"""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._data.blocks import Block, RowState, spread_rows
from .._kernels.arrays import Array, dot, weighted_quantiles
from .._kernels.loss import Bisquare, Huber, Loss, bisquare_root_weight
from .._kernels.row_variance import median_window, typical_variance
from .._solvers.problem import Problem
from .._solvers.scale.m_scale import TUNING
from .._solvers.scale.rule import UNBOUNDED

# A row with no curvature keeps this share of its IRLS weight, so that a level which has only
# outliers can still be partialled out. It changes nothing else.
LEAST_CURVATURE = 1e-7
_CONCAVE_CURVATURE = 0.1  # Where the bisquare is concave, a row keeps this share of that weight.
_SAMPLE_ROWS = 100_000  # This many residuals give any quantile that is needed to about 1%.


class Terms(Protocol):
    """The terms of an estimator's equations, for the rows of one block.

    It stores little but their residuals, and computes the rest on demand. Scores are in the
    influence's unit.
    """

    @property
    def scores(self) -> Array:
        """Each row's ψ, the derivative of the loss at its residual."""

    @property
    def curvatures(self) -> Array:
        """Each row's ψ′, which may be negative."""

    @property
    def h(self) -> Array:
        """Each row's weight in the Hessian: ψ′, but positive unless the fit rejects the row."""

    @property
    def expected_h(self) -> Array:
        """The mean of `h` at the row's columns, where a model of the noise gives it. Else `h`."""

    @property
    def inlier_curvatures(self) -> Any:
        """What `h` would be if the row lay on the fit, or 0 if the row is rejected."""

    def variances(self, scores: Array) -> Array:
        """Estimate each score's variance, before a correction for the degrees of freedom."""

    @property
    def threshold_scores(self) -> Array | None:
        """Each row's `e`, or None if the threshold is not estimated."""

    def threshold_slopes(self, block: Block, scores: Array) -> Array:
        """Sum the block's parts of `u` and `v`, and return them as the two rows of an array."""

    @property
    def unscored(self) -> Array:
        """The rows that a quantile fit passes through. Their scores may be anything up to ±1."""


class Influence(NamedTuple):
    terms: RowState  # the `Terms` of each block
    unit: float  # the unit of the scores, in the units of y
    typical: float  # the variance that a row's score would show if the fit had not bent to it
    convex: bool = True  # whether `h` is as good as `curvatures`
    has_noise_model: bool = False  # whether `expected_h` differs from `h`
    tail_rows: float = math.inf  # the rows on a quantile's thinner side, for each parameter


def _residuals(block: Block, _state: Any, theta: Array, unit: float) -> tuple[None, Array]:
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


def residuals_of(problem: Problem, theta: Array, unit: float) -> RowState:
    return problem.scan_map(_residuals, theta, unit)[1]


def sample_of_values(problem: Problem, values: RowState) -> tuple[Array, Array]:
    """Sample the blocks' values, or take all if they are few. The weights returned sum to 1."""
    pieces = problem.sum(_sample, _SAMPLE_ROWS / problem.count, state=values)
    sample, weights = map(np.concatenate, zip(*pieces, strict=True))
    return sample, weights / weights.sum()


def _typical(loss: Loss, r: Array, weights: Array) -> float:
    return typical_variance(dot(weights, loss.derivative(r) ** 2), dot(weights, loss.curvature(r)))


class _MedianWindow(NamedTuple):
    """An interval of `|r|` around its median, `middle`, which shows the density there."""

    low: float
    middle: float
    high: float
    share: float  # the share of the weight, from `low` to `high`


class _HuberTerms(NamedTuple):
    r: Array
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
        np.divide(LEAST_CURVATURE * self.loss.high, h, out=h)
        return np.maximum(h, magnitudes <= self.loss.high, out=h)

    @property
    def expected_h(self) -> Array:
        return self.h

    @property
    def inlier_curvatures(self) -> Any:
        return 1.0

    def variances(self, scores: Array) -> Array:
        return scores * scores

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

    @property
    def unscored(self) -> Array:
        return np.empty(0, np.intp)


def _huber_terms(_: Block, r: Array, loss: Huber, window: _MedianWindow | None) -> Any:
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
    residuals = residuals_of(problem, theta, unit)
    window = None
    r, weights = sample_of_values(problem, residuals)
    if estimated:
        half = median_window(min(size, _SAMPLE_ROWS))
        magnitudes = np.abs(r)
        low, middle, high = weighted_quantiles(magnitudes, weights, [0.5 - half, 0.5, 0.5 + half])
        if middle > 0:
            share = dot(weights, (low <= magnitudes) & (magnitudes <= high))
            window = _MedianWindow(low, middle, high, share)
    terms = problem.map(_huber_terms, loss, window, state=residuals)[1]
    return Influence(terms, unit, _typical(loss, r, weights))


class _BisquareTerms(NamedTuple):
    r: Array
    loss: Bisquare
    threshold_scores: Array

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

    @property
    def expected_h(self) -> Array:
        return self.h

    @property
    def inlier_curvatures(self) -> Any:
        return 1.0 * (np.abs(self.r) < self.loss.c)

    def variances(self, scores: Array) -> Array:
        return scores * scores

    def threshold_slopes(self, block: Block, scores: Array) -> Array:
        """The S-estimate minimises the scale, so that doesn't move with it, and `v` is 0."""
        u = block.X.rmatvec(block.weights * (scores - self.r * self.curvatures))
        return np.array([u, np.zeros_like(u)])

    @property
    def unscored(self) -> Array:
        return np.empty(0, np.intp)


def _bisquare_terms(
    block: Block,
    s_residuals: Array,
    theta: Array,
    scale: float,
    loss: Bisquare,
    mean: float,
    slope: float,
) -> Any:
    r = np.clip(block.residuals(theta) / scale, -loss.c, loss.c)
    s_losses = Bisquare(TUNING).value(np.clip(s_residuals, -TUNING, TUNING))
    return None, _BisquareTerms(r, loss, (s_losses - mean) / slope)


def mm_influence(
    problem: Problem, theta: Array, s_theta: Array | None, delta: float, scale: float
) -> Influence:
    """`s_theta` is the S-estimate, whose residuals gave the scale. None takes that as known."""
    loss = Bisquare(delta / scale)
    s_loss = Bisquare(TUNING)
    s_residuals = residuals_of(problem, theta if s_theta is None else s_theta, scale)
    r, weights = sample_of_values(problem, s_residuals)
    r = np.clip(r, -TUNING, TUNING)
    mean = dot(weights, s_loss.value(r))
    slope = dot(weights, s_loss.derivative(r) * r) or np.inf
    slope = np.inf if s_theta is None else slope
    terms = problem.scan_map(_bisquare_terms, theta, scale, loss, mean, slope, state=s_residuals)[1]
    r, weights = sample_of_values(problem, problem.map(_residuals_of_terms, state=terms)[1])
    return Influence(terms, scale, _typical(loss, r, weights), convex=False)


def _residuals_of_terms(_: Block, terms: _BisquareTerms) -> tuple[None, Array]:
    return None, terms.r
