"""A quantile's loss, as the limit of an asymmetric Huber loss whose threshold shrinks.

Over the threshold, the smoothed problem's dual values are feasible for the exact one. The exact
duality gap is then the smoothed one plus a bias: see docs/derivations.md.
"""

from typing import Any

import numpy as np

from ..._data.median import Histogram, median
from ..._kernels import residuals as kernels
from ..._kernels.jit import Array
from ..._kernels.loss import Huber
from ..._kernels.residuals import Line
from ..methods.solver import Step
from ..objective.objective import Objective
from ..objective.penalty import Penalty
from ..problem import Problem
from ..stopping import FINEST_TOL
from .rule import Reading, ScaleRule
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


def _sums(block: Any, line: Line, t: float, loss: Huber, window: Any) -> Any:
    sums, sizes, weights = np.empty(3), np.empty(len(line.r)), np.empty(len(line.r))
    kernels.smoothing_bias(loss, block.weights, line, t, sizes, weights, sums)
    return sums, window and Histogram.of(sizes, weights, *window)


class Smoothing(ScaleRule):
    symmetric = False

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
        return problem.floored(problem.constant_miss / tail**0.5, theta)

    def read(self, problem: Problem, step: Step, rtol: float) -> Reading:
        (theta, totals, residuals), delta = step.point, step.objective.delta

        def sums(*window: float) -> Any:
            how = residuals.t, step.objective.loss, window or None
            return problem.sum(_sums, *how, state=residuals.lines)

        spread, size = 0.0 if self._size else problem.spread, self._size
        window = () if size else (spread / _WINDOW, spread * _WINDOW)
        (smoothing, duals, overstep), sizes = sums(*window)
        if not size:
            size = median(sizes, lambda *window: sums(*window)[1], _SIZE_RTOL) / (1 + _SIZE_RTOL)
        least, excused = problem.rounding(theta), problem.excused_rounding(theta, size)
        size = size or problem.floored(0.0, np.zeros_like(theta))
        size = max(size, excused / max(self._tol, FINEST_TOL))
        unit, allowed = delta * size, _BIAS_SHARE * self._tol
        bias, exact = max(smoothing / unit, 0.0), max((smoothing + duals) / unit, 0.0)
        exact += _FARTHEST * overstep / delta
        bias = max(bias, _TIES * (1 - totals.outlying) ** 2 * delta / size)
        if bias <= allowed or delta <= _NEAR_ROUNDING * least:
            return Reading(delta, 0.0, False, exact, unit)
        wanted = max(delta * max(_AIM * allowed / bias, 1 / _SHRINK**2) ** 0.5, least)
        return Reading(wanted, max(bias**0.5, 2 * rtol), False, exact, unit)

    def advance(self, problem: Problem, search: Search, step: Step, reading: Reading) -> Search:
        centred = step.estimate <= _CENTRED * reading.mismatch**2 * (reading.unit or 0.0)
        return Search(reading.wanted) if centred else search
