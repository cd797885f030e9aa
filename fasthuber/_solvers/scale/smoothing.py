"""Fit a quantile's loss as the limit of an asymmetric Huber loss whose threshold shrinks.

Divided by the threshold `delta`, the smoothed problem's dual values are feasible for the exact one.
The exact duality gap is then the smoothed one plus a bias, and `delta` shrinks until that bias is a
small enough share of `tol`. Both are measured against the typical residual: the median absolute
residual of the rows beyond the threshold. docs/derivations.md has the proof.
"""

from typing import Any

import numpy as np

from ..._data.blocks import Block
from ..._kernels.arrays import Array
from ..._kernels.loss import Huber
from ..._kernels.operands import Line
from ..._linalg.penalty import Penalty
from ..objective import Objective
from ..problem import Problem
from ..state import State
from .rule import FINEST_TOL, ScaleRule
from .search import Search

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


def _sums(block: Block, line: Line, t: float, loss: Huber, window: Any) -> Any:
    """Return three sums that make up the bias, and the outliers' `|r|` if there is a window."""
    sums, abs_residuals, weights = block.kernels.smoothing_bias(loss, block.weights, line, t)
    if window is None:
        return sums, None
    return sums, block.kernels.distribution(abs_residuals, weights, *window)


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

    def apply(self, problem: Problem, state: State, rtol: float) -> State:
        """Measure the bias of smoothing, and ask for a lower threshold if it is too large."""
        point, theta, delta = state.point, state.theta, state.delta

        def sums(*window: float) -> Any:
            arguments = point.t, state.objective.loss, window or None
            return problem.sum(_sums, *arguments, state=point.lines)

        # One pass gives the bias, and the typical residual unless that was given.
        typical = self._typical_residual
        spread = 0.0 if typical else problem.target_spread
        window = () if typical else (spread / _TYPICAL_WINDOW, spread * _TYPICAL_WINDOW)
        (from_inliers, from_duals, overstep), abs_residuals = sums(*window)
        if not typical:
            typical = abs_residuals.median(lambda *window: sums(*window)[1], _TYPICAL_RTOL) / (
                1 + _TYPICAL_RTOL
            )
        # Keep the typical residual above 0, and above what rounding lets a fit resolve.
        rounding = problem.rounding(theta)
        unavoidable = problem.unavoidable_rounding(theta, typical)
        typical = typical or problem.floored(0.0, np.zeros_like(theta))
        typical = max(typical, unavoidable / max(self._tol, FINEST_TOL))
        unit = delta * typical
        allowed = _BIAS_SHARE * self._tol
        # `bias` steers the threshold. `total_bias` goes into the bound, so it also counts the dual
        # values that differ from the loss's slope or overstep their bounds.
        bias = max(from_inliers / unit, 0.0)
        total_bias = max((from_inliers + from_duals) / unit, 0.0)
        total_bias += _FARTHEST_MOVE * overstep / delta
        bias = max(bias, _TIE_MARGIN * (1 - point.outlying) ** 2 * delta / typical)
        if bias <= allowed or delta <= _NEAR_ROUNDING * rounding:
            return state._replace(wanted=delta, mismatch=0.0, bias=total_bias, unit=unit)
        # The bias falls as the square of the threshold.
        wanted = max(
            delta * max(_AIMED_SHARE * allowed / bias, 1 / _MOST_SHRINK**2) ** 0.5, rounding
        )
        return state._replace(
            wanted=wanted, mismatch=max(bias**0.5, 2 * rtol), bias=total_bias, unit=unit
        )

    def advance(self, problem: Problem, search: Search, state: State) -> Search:
        # The threshold falls once the fit's own error is below the bias of smoothing.
        is_accurate = state.estimate <= state.mismatch**2 * state.unit
        return Search(state.wanted) if is_accurate else search
