"""Fit a quantile's exact loss, for the one solver that needs no smoothing.

The loss has no threshold. It is multiplied by a constant `delta`, the targets' spread, which gives
its slopes the unit of the residuals, as those of Huber's loss have.
"""

from functools import partial
from typing import Any

import numpy as np

from ..._data.blocks import Block
from ..._kernels.arrays import Array
from ..._kernels.loss import Pinball
from ..._linalg.penalty import Penalty
from ..objective import Objective
from ..problem import Problem
from ..state import State
from .rule import FINEST_TOL, ScaleRule

# If many rows that belong on the fit were off it by this many gaps, the gap would be larger.
_GAPS_OF_ZERO = 10
_TYPICAL_RTOL = 0.1  # The typical residual is needed only to this share.


def _nonzero_residuals(block: Block, r: Array, least: float, *window: float) -> Any:
    sizes = np.abs(r)
    return block.kernels.distribution(sizes, block.weights * (sizes > least), *window)


class ExactQuantile(ScaleRule):
    def __init__(self, quantile: float, tol: float) -> None:
        self.quantile, self._tol = quantile, tol

    def loss(self, delta: float) -> Any:
        return Pinball(-self.quantile * delta, (1 - self.quantile) * delta)

    def objective(self, delta: float, penalty: Penalty) -> Objective:
        return Objective(delta, self.loss(delta), penalty.scaled(delta), factor=delta)

    def first(self, problem: Problem, theta: Array, guess: float) -> float:
        return problem.floored(problem.constant_fit_error, theta)

    def apply(self, problem: Problem, state: State, rtol: float) -> State:
        """Set the unit of the excess, which is the median nonzero residual.

        Far from the optimum only gross outliers count as nonzero, so the targets' spread caps it.
        If no residual is nonzero, the objective stands in for it, which is then the penalty.
        """
        delta, tail = state.delta, min(self.quantile, 1 - self.quantile)
        least = _GAPS_OF_ZERO * state.estimate / (tail * delta)
        zoom = partial(state.point.sum, _nonzero_residuals, least)
        median = zoom(self._tol * delta, 2 * delta).median(zoom, _TYPICAL_RTOL)
        typical = min(median / (1 + _TYPICAL_RTOL) or state.value / delta, delta)
        # Keep it above what rounding lets a fit resolve.
        rounding = problem.unavoidable_rounding(state.theta, typical)
        floor = problem.floored(0.0, np.zeros_like(state.theta))
        typical = max(typical, floor, rounding / max(self._tol, FINEST_TOL))
        return state._replace(wanted=delta, mismatch=0.0, unit=delta * typical)
