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

_SHRINK = 8.0  # the most that the threshold falls at once
_BIAS_SHARE = 0.4  # of `tol`, which the smoothing may take
_AIM = 0.5  # of that, so that the last threshold is seldom too high
_CENTRED = 1.0  # the threshold falls once the fit's own error is below this many times the bias
_FARTHEST = 30.0  # median residuals that a row may yet move, if its dual value oversteps a bound
_TIES = 8.0  # where many rows lie on the fit, their residuals must end well below `tol`
_NEAR_ROUNDING = 2.0  # the threshold's floor moves with the coefficients, so this is as good
_SIZE_RTOL = 0.1  # of the median nonzero residual
_WINDOW = 2.0**20  # about the targets' spread: one histogram then serves nearly any median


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
        window = () if size else (spread / _WINDOW, spread * _WINDOW)
        (smoothing, duals, overstep), sizes = sums(*window)
        if not size:
            size = sizes.median(lambda *window: sums(*window)[1], _SIZE_RTOL) / (1 + _SIZE_RTOL)
        least, excused = problem.rounding(theta), problem.unavoidable_rounding(theta, size)
        size = size or problem.floored(0.0, np.zeros_like(theta))
        size = max(size, excused / max(self._tol, FINEST_TOL))
        unit, allowed = delta * size, _BIAS_SHARE * self._tol
        bias, exact = max(smoothing / unit, 0.0), max((smoothing + duals) / unit, 0.0)
        exact += _FARTHEST * overstep / delta
        bias = max(bias, _TIES * (1 - point.outlying) ** 2 * delta / size)
        if bias <= allowed or delta <= _NEAR_ROUNDING * least:
            return state._replace(wanted=delta, mismatch=0.0, bias=exact, unit=unit)
        wanted = max(delta * max(_AIM * allowed / bias, 1 / _SHRINK**2) ** 0.5, least)
        return state._replace(
            wanted=wanted, mismatch=max(bias**0.5, 2 * rtol), bias=exact, unit=unit
        )

    def advance(self, problem: Problem, search: Search, state: State) -> Search:
        centred = state.estimate <= _CENTRED * state.mismatch**2 * state.unit
        return Search(state.wanted) if centred else search
