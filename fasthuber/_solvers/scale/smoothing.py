"""A quantile's loss, as the limit of an asymmetric Huber loss whose threshold shrinks.

Over the threshold, the smoothed problem's dual values are feasible for the exact one. The exact
duality gap is then the smoothed one plus a bias: see docs/derivations.md.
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

_SHRINK = 8.0  # The threshold falls by at most this factor at once.
_BIAS_SHARE = 0.4  # The smoothing's bias may take this share of `tol`.
# The next threshold aims at this share of that, so that the last one is seldom too high.
_AIM = 0.5
# A row whose dual value oversteps a bound is assumed to move by at most this many median residuals.
_FARTHEST = 30.0
_TIES = 8.0  # Where many rows lie on the fit, their residuals must end this many times below `tol`.
# The floor moves with the coefficients, so a threshold within this factor has reached it.
_NEAR_ROUNDING = 2.0
_SIZE_RTOL = 0.1  # The median nonzero residual is needed only to this share.
# One histogram within this factor of the targets' spread serves nearly any median.
_SIZE_WINDOW = 2.0**20


def _sums(block: Block, line: Line, t: float, loss: Huber, window: Any) -> Any:
    sums, sizes, weights = block.kernels.smoothing_bias(loss, block.weights, line, t)
    return sums, window and block.kernels.distribution(sizes, weights, *window)


class Smoothing(ScaleRule):
    def __init__(self, quantile: float, tol: float, size: float = 0.0) -> None:
        """`size` is the median nonzero absolute residual, if the rows at hand can't show it."""
        self.quantile, self._tol, self._size = quantile, tol, size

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
        point, theta, delta = state.point, state.theta, state.delta

        def sums(*window: float) -> Any:
            arguments = point.t, state.objective.loss, window or None
            return problem.sum(_sums, *arguments, state=point.lines)

        spread, size = 0.0 if self._size else problem.target_spread, self._size
        window = () if size else (spread / _SIZE_WINDOW, spread * _SIZE_WINDOW)
        (smoothing, duals, overstep), sizes = sums(*window)
        if not size:
            size = sizes.median(lambda *window: sums(*window)[1], _SIZE_RTOL) / (1 + _SIZE_RTOL)
        least = problem.rounding(theta)
        excused = problem.unavoidable_rounding(theta, size)
        size = size or problem.floored(0.0, np.zeros_like(theta))
        size = max(size, excused / max(self._tol, FINEST_TOL))
        unit, allowed = delta * size, _BIAS_SHARE * self._tol
        bias = max(smoothing / unit, 0.0)
        exact = max((smoothing + duals) / unit, 0.0)
        exact += _FARTHEST * overstep / delta
        bias = max(bias, _TIES * (1 - point.outlying) ** 2 * delta / size)
        if bias <= allowed or delta <= _NEAR_ROUNDING * least:
            return state._replace(wanted=delta, mismatch=0.0, bias=exact, unit=unit)
        wanted = max(delta * max(_AIM * allowed / bias, 1 / _SHRINK**2) ** 0.5, least)
        return state._replace(
            wanted=wanted, mismatch=max(bias**0.5, 2 * rtol), bias=exact, unit=unit
        )

    def advance(self, problem: Problem, search: Search, state: State) -> Search:
        # The threshold falls once the fit's own error is below the bias of smoothing.
        centred = state.estimate <= state.mismatch**2 * state.unit
        return Search(state.wanted) if centred else search
