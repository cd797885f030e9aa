"""Find the loss's threshold, `delta`.

A scale rule says which loss to use at a threshold, and which threshold a fit's residuals imply. The
fit depends on the threshold in turn, so a search moves it until the two agree. There is a rule for
each estimator.
"""

import math
from abc import ABC, abstractmethod
from math import inf
from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block
from .._data.problem import Problem, median
from .._kernels.arrays import Array, Values, Weighted
from .._kernels.loss import Bisquare, Huber, Loss, Pinball
from .._kernels.operands import BiasSums, Distribution, Line
from .._linalg.penalty import Penalty
from .state import Objective, Point, State, residuals_above

# The search
# ----------
# The shortfall `implied − delta` is known only as well as the fit has converged. While the fit's
# error could explain it, the threshold is simply set to `implied` after every step, as long as that
# makes quick progress. Otherwise each threshold is held until its fit can be trusted, and the next
# comes from a bracketed secant. The search starts high: where most targets tie, 0 is a fixed point
# too, and the wrong one. docs/derivations.md has the reasoning.

# A fit is trusted once the error of its residuals is below this share of the shortfall.
_TRUSTED_ERROR = 0.3
_QUICK_SHARE = 0.5  # A step that leaves more than this share of the shortfall is slow.
# After more than this many slow steps, only trusted fits move the threshold.
_SLOW_STEPS = 3
# Until a fit is trusted, one step may divide the threshold by 3 or multiply it by 8. A threshold
# that is too low costs more than one that is too high.
_MOST_FALL, _MOST_RISE = 3.0, 8.0
_MOST_DAMPING = 3.0  # After an overshoot, the next change is divided by at most this.
# A secant step may go at most these factors below and above the rule's own threshold.
_LEAP_DOWN, _LEAP_UP = 30.0, 4.0
# A shortfall below this share of the threshold gives a slope that is mostly the median's noise.
_NOISY_SHORTFALL = 3e-3
# The shortfall's slope in the threshold is clipped to this range before it is kept for the next
# penalty of a path. A slope of -1 means that `implied` doesn't depend on the threshold.
_STEEPEST, _FLATTEST = -5.0, -0.4
# A bracket narrower than this share of the shortfall rests on a misleading observation.
_SHUT_BRACKET = 0.1
# If the shortfall falls only slowly, a bracket narrower than this many shortfalls is dropped too.
_CREEPING_BRACKET = 3.0
# A secant steeper than this comes from one huge shortfall, at a threshold that is far too low. Its
# steps would creep along the bracket's other end, so the bracket is bisected instead.
_STEEPEST_SECANT = -30.0
_NEAR = 2.0  # Within this factor of the threshold, a slope from an earlier penalty still holds.


class Observation(NamedTuple):
    delta: float
    shortfall: float


class Search(NamedTuple):
    """What the search knows so far, and the threshold that it has chosen."""

    delta: float
    slope: float = -1.0  # the slope of the shortfall in the threshold; it carries over along a path
    last: Observation | None = None
    trusted: Observation | None = None  # the latest trusted one, until an untrusted step is taken
    low: float = 0.0  # The solution is taken to lie between `low` and `high`.
    high: float = inf
    patience: int = _SLOW_STEPS  # the slow steps that are still allowed

    def restarted(self, delta: float) -> "Search":
        return Search(delta, self.slope)

    def after(self, implied: float, error: float) -> "Search":
        """Choose the next threshold, after a fit at `delta` that asked for `implied`.

        `error` is how far that fit's objective was above its minimum, so its residuals are off by
        about `√(2 · error)`.
        """
        delta = self.delta
        current = Observation(delta, implied - delta)
        last_shortfall = abs(self.last.shortfall) if self.last else inf
        slow = (
            abs(current.shortfall) > _QUICK_SHARE * last_shortfall or implied < delta / _MOST_FALL
        )
        seen = self._replace(last=current, patience=self.patience - 1 if slow else self.patience)
        allowed_error = _TRUSTED_ERROR * abs(current.shortfall)
        if 2 * error <= allowed_error * min(allowed_error, _TRUSTED_ERROR * delta):
            return self._secant(current, seen)
        return (
            seen if seen.patience < 0 else seen._replace(delta=self._damped(current), trusted=None)
        )

    def _damped(self, current: Observation) -> float:
        """Return the threshold that was asked for, or a smaller change after an overshoot."""
        last, change = self.last, current.shortfall
        if last and last.shortfall * change < 0 and last.delta != current.delta:
            steepness = (last.shortfall - change) / (current.delta - last.delta)
            change /= min(max(steepness, 1.0), _MOST_DAMPING)
        return min(
            max(current.delta + change, current.delta / _MOST_FALL), _MOST_RISE * current.delta
        )

    def _bracket(self, current: Observation) -> tuple[float, float]:
        """Narrow the bracket by a trusted observation, or reopen it if it has shut too early."""
        delta, shortfall = current
        low, high = (delta, self.high) if shortfall > 0 else (self.low, delta)
        last_shortfall = self.last.shortfall if self.last and self.trusted else 0.0
        creeping = last_shortfall and _TRUSTED_ERROR < shortfall / last_shortfall < 1
        # A threshold that is far too low has a huge shortfall, though the bracket may be right.
        size = min(abs(shortfall), delta)
        if high - low < (_CREEPING_BRACKET if creeping else _SHUT_BRACKET) * size:
            return (delta, inf) if shortfall > 0 else (0.0, delta)
        return low, high

    def _secant(self, current: Observation, seen: "Search") -> "Search":
        """Take a secant step through the last two trusted observations, within the bracket."""
        delta, shortfall = current
        low, high = self._bracket(current)
        slope = kept_slope = self.slope
        new_delta = implied = delta + shortfall
        if self.trusted and self.trusted.delta != delta:
            slope = (shortfall - self.trusted.shortfall) / (delta - self.trusted.delta)
            # The shortfall should fall as the threshold rises. If it doesn't, the secant points the
            # wrong way, so take a long step in the shortfall's own direction.
            new_delta = delta - shortfall / slope if slope < 0 else delta + _LEAP_DOWN * shortfall
            new_delta = min(
                max(new_delta, min(implied, delta) / _LEAP_DOWN), _LEAP_UP * max(implied, delta)
            )
            if abs(self.trusted.shortfall) > _NOISY_SHORTFALL * delta:
                kept_slope = min(max(slope, _STEEPEST), _FLATTEST)
        elif delta / _NEAR < implied < _NEAR * delta:
            new_delta = delta - shortfall / self.slope
        # Where that step is of no use, bisect the bracket on a logarithmic scale.
        is_bracketed = low > 0 and high < inf
        if not low < new_delta < high or (is_bracketed and slope < _STEEPEST_SECANT):
            new_delta = (low * high) ** 0.5 if is_bracketed else implied
        return seen._replace(delta=new_delta, slope=kept_slope, trusted=current, low=low, high=high)


# Rules, and a threshold that is given
# ------------------------------------

# This is the median of `|r|` for Gaussian noise with a standard deviation of 1.
GAUSSIAN_MAD = 0.6744897501960817
# The scale against which `tol` is measured has a floor, so that rounding can't keep a fit from
# ending. That floor rises as `tol` falls, but only until `tol` reaches this value.
FINEST_TOL = 1e-6
# This stands for an infinite threshold. It is above any residual, and its square is finite.
UNBOUNDED = 1e150


class ScaleRule:
    """A rule holds no state of a fit: the threshold belongs to a `Search`."""

    # This is the threshold divided by the median absolute residual, where the rule holds that
    # constant. It is 0 for a fixed threshold, and None for any other rule.
    ratio: float | None = None
    fixed = 0.0  # the threshold, if it is given

    def loss(self, delta: float) -> Loss:
        return Huber(-delta, delta)

    def objective(self, delta: float, penalty: Penalty) -> Objective:
        return Objective(delta, self.loss(delta), penalty)

    def first(self, problem: Problem, theta: Array, guess: float) -> float:
        """Return the threshold to start from. A `guess` of 0 means that there is no guess."""
        raise NotImplementedError

    def expected_median(self, delta: float) -> float | None:
        """Return the median absolute residual to expect, or None if `apply` won't need it."""
        return None

    def apply(self, problem: Problem, state: State, rtol: float) -> None:
        """Fill in the rule's part of the state, to within `rtol` where the rule is nearly met."""
        raise NotImplementedError

    def advance(self, problem: Problem, search: Search, state: State) -> Search:
        """Choose the next step's threshold."""
        return search

    def scale(self, problem: Problem, state: State) -> float:
        """Return the noise's scale at the end of a fit, or 0 where most rows fit exactly."""
        scale = state.point.median(0.0) / GAUSSIAN_MAD
        return 0.0 if problem.floored(scale, state.theta) > scale else scale


class FixedThreshold(ScaleRule):
    ratio: float | None = 0.0

    def __init__(self, delta: float) -> None:
        self.fixed = min(delta, UNBOUNDED)

    def first(self, problem: Problem, theta: Array, guess: float) -> float:
        return self.fixed

    def apply(self, problem: Problem, state: State, rtol: float) -> None:
        state.implied_delta, state.delta_error = self.fixed, 0.0


# Huber's rule
# ------------
# The threshold is `epsilon` times a scale of the fit's own residuals.

# The scale is first found to this share, which one histogram gives wherever the median lies.
_FIRST_RTOL = 0.02
# A small `delta_error` needs a finer scale, which is then found to this share of that error.
_ERROR_SHARE = 0.02
# The floor moves with the coefficients, so it need be met only to this share.
_FLOOR_RTOL = 0.01
# With more rows for each column than this, the median hardly feels the error of a Newton step.
_VERY_TALL_ROWS_PER_COLUMN = 200
# On such tall data, the fit's error is divided by this before the search judges it.
_TALL_DISCOUNT = 100


class FixedPointRule(ScaleRule, ABC):
    """The threshold is `epsilon` times a scale."""

    def __init__(self, epsilon: float) -> None:
        self.epsilon = epsilon

    @abstractmethod
    def _scale(self, point: Point, delta: float, rtol: float) -> float: ...

    def first(self, problem: Problem, theta: Array, guess: float) -> float:
        if guess:
            return guess
        return problem.floored(self.epsilon * problem.constant_fit_error / GAUSSIAN_MAD, theta)

    def apply(self, problem: Problem, state: State, rtol: float) -> None:
        point, delta = state.point, state.delta
        implied = self.epsilon * self._scale(point, delta, max(rtol, _FIRST_RTOL))
        precision = max(rtol, (abs(implied / delta - 1) - _FIRST_RTOL) * _ERROR_SHARE)
        if precision < _FIRST_RTOL:
            implied = self.epsilon * self._scale(point, delta, precision)
        state.implied_delta = problem.floored(implied, point.theta)
        state.at_floor = state.implied_delta > implied
        error = abs(delta / state.implied_delta - 1)
        state.delta_error = 0.0 if state.at_floor and error < _FLOOR_RTOL else error

    def advance(self, problem: Problem, search: Search, state: State) -> Search:
        if not state.iterations:  # No step was taken, so this is a start near the optimum.
            return search if state.at_floor else search.restarted(state.implied_delta)
        tall = (
            state.decrease is not None and problem.shape.n > _VERY_TALL_ROWS_PER_COLUMN * problem.d
        )
        search = search.after(state.implied_delta, state.estimate / (_TALL_DISCOUNT if tall else 1))
        if search.delta >= state.implied_delta:
            return search
        return search._replace(delta=problem.floored(search.delta, state.theta))

    def scale(self, problem: Problem, state: State) -> float:
        return 0.0 if state.at_floor else state.delta / self.epsilon


class MedianRule(FixedPointRule):
    """The scale is the median absolute residual over 0.67449, with any `earlier` ones counted."""

    def __init__(self, epsilon: float, earlier: Weighted | None = None) -> None:
        super().__init__(epsilon)
        self._earlier = earlier  # the absolute residuals and weights of a stream's earlier rows
        self._ratio = epsilon / GAUSSIAN_MAD
        self.ratio = None if earlier else self._ratio

    def expected_median(self, delta: float) -> float | None:
        return delta / self._ratio

    def _scale(self, point: Point, delta: float, rtol: float) -> float:
        return point.median(rtol, self._earlier) / GAUSSIAN_MAD


class JointRule(FixedPointRule):
    """The scale minimises the objective jointly with the coefficients, as in scikit-learn.

    The square of that scale equals the mean square of the residuals clipped to the threshold. The
    penalty is multiplied by the scale.
    """

    def objective(self, delta: float, penalty: Penalty) -> Objective:
        return super().objective(delta, penalty.scaled(delta / self.epsilon))

    def _scale(self, point: Point, delta: float, rtol: float) -> float:
        return point.totals.squares**0.5


# The MM rules
# ------------
# The first stage, the S-estimate, minimises the M-scale: the scale at which the mean loss is a
# given share of the loss's maximum. The second stage holds that scale fixed.

TUNING = 1.54764  # This threshold, in scales, gives the S-estimate a breakdown point of one half.
# One step changes the threshold's logarithm by at most this. Newton's step can be huge where nearly
# all rows are rejected.
_MOST_LOG_STEP = 2.0


def log_step(loss: Values, products: Values, c: Values, share: float) -> Values:
    """Return Newton's step in `log c` towards a mean loss of `share` times the greatest, `c²/6`.

    `c` is the threshold, and `loss` the mean loss there. `products` is the mean of `ψ(r) · r`, for
    the residuals `r` and the loss's derivative ψ. The arguments may be arrays, with an entry for
    each fit.
    """
    surplus = loss - share * c * c / 6
    return surplus / np.maximum(products, np.abs(surplus) / _MOST_LOG_STEP + np.finfo(float).tiny)


class MScale(FixedPointRule):
    """The threshold is that at which the mean loss is `share` of the loss's maximum.

    Each step of the fit then lowers the scale, so no search is needed.
    """

    def __init__(self, share: float, kind: type[Bisquare] = Bisquare) -> None:
        super().__init__(TUNING)
        self._share, self._kind = share, kind

    def loss(self, delta: float) -> Loss:
        return self._kind(delta)

    def _scale(self, point: Point, delta: float, rtol: float) -> float:
        return (
            delta
            / TUNING
            * math.exp(log_step(point.totals.loss, point.totals.products, delta, self._share))
        )

    def apply(self, problem: Problem, state: State, rtol: float) -> None:
        super().apply(problem, state, rtol)
        if state.at_floor and not state.delta_error:  # No fit can have a scale below 0.
            state.estimate = state.bound = 0.0

    def advance(self, problem: Problem, search: Search, state: State) -> Search:
        return Search(state.implied_delta)


class FixedBisquare(FixedThreshold):
    """The threshold is `tuning` times the scale."""

    ratio = None

    def __init__(self, tuning: float, scale: float = 1.0) -> None:
        super().__init__(tuning * scale)
        self.tuning = tuning

    def loss(self, delta: float) -> Loss:
        return Bisquare(delta)

    def scale(self, problem: Problem, state: State) -> float:
        return 0.0 if state.at_floor else state.delta / self.tuning


# A quantile's smoothed loss
# --------------------------
# A quantile's loss is the limit of an asymmetric Huber loss, divided by its threshold. The smoothed
# problem's dual values are feasible for the exact one. So the exact duality gap is the smoothed one
# plus a bias, and `delta` shrinks until that is a small enough share of `tol`. Both are measured
# against the typical residual: the median absolute residual of the rows beyond the threshold.
# docs/derivations.md has the proof.

_MOST_SHRINK = 8.0  # The threshold falls by at most this factor at once.
_BIAS_SHARE = 0.4  # The smoothing's bias may take this share of `tol`.
# The next threshold aims at this share of the allowed bias, so that the last is seldom too high.
_AIMED_SHARE = 0.5
# A row whose dual value oversteps a bound is assumed to move by at most this many median residuals.
_FARTHEST_MOVE = 30.0
# Where many rows lie on the fit, their residuals must end this many times below `tol`.
_TIE_MARGIN = 8.0
# A threshold within this factor of the residuals' rounding error can fall no further. That error
# moves with the coefficients, so it is never met exactly.
_NEAR_ROUNDING = 2.0
_TYPICAL_RTOL = 0.1  # The typical residual is needed only to this share.
# One histogram within this factor of the targets' spread serves nearly any median.
_TYPICAL_WINDOW = 2.0**20


def _bias_sums(
    block: Block, line: Line, t: float, loss: Huber, window: tuple[float, float] | None
) -> tuple[BiasSums, Distribution | None]:
    """With a `window`, the same pass gives the distribution of the outliers' `|r|`."""
    sums = block.kernels.smoothing_bias(loss, block.weights, line, t)
    if not window:
        return sums, None
    return sums, block.kernels.distribution(*_outliers(block, line.r + t * line.q, loss), *window)


def _outliers(block: Block, r: Array, loss: Huber) -> Weighted:
    return Weighted(np.abs(r), block.weights * ((r < loss.low) | (loss.high < r)))


class Smoothing(ScaleRule):
    def __init__(self, quantile: float, tol: float, size: float = 0.0) -> None:
        """`size` gives the typical residual where the rows at hand can't show it, or else is 0."""
        self.quantile, self._tol, self._typical_residual = quantile, tol, size

    def loss(self, delta: float) -> Huber:
        return Huber(-self.quantile * delta, (1 - self.quantile) * delta)

    def objective(self, delta: float, penalty: Penalty) -> Objective:
        return Objective(delta, self.loss(delta), penalty.scaled(delta), factor=delta)

    def first(self, problem: Problem, theta: Array, guess: float) -> float:
        if guess:
            return guess
        tail = min(self.quantile, 1 - self.quantile)
        return problem.floored(problem.constant_fit_error / tail**0.5, theta)

    def apply(self, problem: Problem, state: State, rtol: float) -> None:
        """Measure the bias of smoothing, and ask for a lower threshold if it is too large."""
        point, theta, delta = state.point, state.theta, state.delta
        loss, typical, window = state.objective.loss, self._typical_residual, None
        if not typical:
            window = (
                problem.target_spread / _TYPICAL_WINDOW,
                problem.target_spread * _TYPICAL_WINDOW,
            )
        sums, outliers = problem.sum(_bias_sums, point.lines, point.t, loss, window)
        if window:
            typical = median(point.sum, _outliers, loss, rtol=_TYPICAL_RTOL, first=outliers)
            typical /= 1 + _TYPICAL_RTOL
        # Keep the typical residual above 0, and above what rounding lets a fit resolve.
        rounding = problem.rounding(theta)
        unavoidable = problem.unavoidable_rounding(theta, typical)
        typical = typical or problem.floored(0.0, np.zeros_like(theta))
        typical = max(typical, unavoidable / max(self._tol, FINEST_TOL))
        state.unit = delta * typical
        # The bias in the bound also counts the dual values that differ from the loss's slope or
        # overstep their bounds. The bias that steers the threshold doesn't.
        state.bias = max((sums.of_inliers + sums.of_duals) / state.unit, 0.0)
        state.bias += _FARTHEST_MOVE * sums.overstep / delta
        of_ties = _TIE_MARGIN * (1 - point.totals.outlying) ** 2 * delta / typical
        bias, allowed = max(sums.of_inliers / state.unit, of_ties), _BIAS_SHARE * self._tol
        if bias <= allowed or delta <= _NEAR_ROUNDING * rounding:
            state.implied_delta, state.delta_error = delta, 0.0
        else:  # The bias falls as the square of the threshold.
            shrink = max(_AIMED_SHARE * allowed / bias, 1 / _MOST_SHRINK**2) ** 0.5
            state.implied_delta = max(delta * shrink, rounding)
            state.delta_error = max(bias**0.5, 2 * rtol)

    def advance(self, problem: Problem, search: Search, state: State) -> Search:
        # The threshold falls once the fit's own error is below the bias of smoothing.
        is_accurate = state.estimate <= state.delta_error**2 * state.unit
        return Search(state.implied_delta) if is_accurate else search


# A quantile's exact loss
# -----------------------
# The loss has no threshold. It is multiplied by a constant `delta`, the targets' spread, which
# gives its slopes the unit of the residuals, as those of Huber's loss have.

# If many rows that belong on the fit were off it by this many gaps, the gap would be larger.
_GAPS_OF_ZERO = 10


class ExactQuantile(ScaleRule):
    def __init__(self, quantile: float, tol: float) -> None:
        self.quantile, self._tol = quantile, tol

    def loss(self, delta: float) -> Any:
        return Pinball(-self.quantile * delta, (1 - self.quantile) * delta)

    def objective(self, delta: float, penalty: Penalty) -> Objective:
        return Objective(delta, self.loss(delta), penalty.scaled(delta), factor=delta)

    def first(self, problem: Problem, theta: Array, guess: float) -> float:
        return problem.floored(problem.constant_fit_error, theta)

    def apply(self, problem: Problem, state: State, rtol: float) -> None:
        """Set the unit of the excess, which is the median nonzero residual.

        Far from the optimum only gross outliers count as nonzero, so the targets' spread caps it.
        If no residual is nonzero, the objective stands in for it, which is then the penalty.
        """
        delta, tail = state.delta, min(self.quantile, 1 - self.quantile)
        least = _GAPS_OF_ZERO * state.estimate / (tail * delta)
        window = self._tol * delta, 2 * delta
        typical = median(state.point.sum, residuals_above, least, window=window, rtol=_TYPICAL_RTOL)
        typical = min(typical / (1 + _TYPICAL_RTOL) or state.value / delta, delta)
        # Keep it above what rounding lets a fit resolve.
        rounding = problem.unavoidable_rounding(state.theta, typical)
        floor = problem.floored(0.0, np.zeros_like(state.theta))
        typical = max(typical, floor, rounding / max(self._tol, FINEST_TOL))
        state.implied_delta, state.delta_error, state.unit = delta, 0.0, delta * typical
