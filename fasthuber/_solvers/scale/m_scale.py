"""Set the threshold of Tukey's bisquare loss in the two stages of an MM-estimate.

The first stage, the S-estimate, minimises the M-scale: the scale at which the mean loss is a given
share of the loss's maximum. The second stage holds that scale fixed.
"""

import math
from typing import Any

import numpy as np

from ..._kernels.arrays import Array
from ..._kernels.loss import Bisquare, Loss
from ..point import Point
from ..problem import Problem
from ..state import State
from .fixed_point import FixedPointRule
from .rule import FixedThreshold
from .search import Search

TUNING = 1.54764  # This threshold, in scales, gives the S-estimate a breakdown point of one half.
# One step changes the threshold's logarithm by at most this. Newton's step can be huge where nearly
# all rows are rejected.
_MOST_LOG_STEP = 2.0


def log_step(loss: Any, products: Any, c: Any, share: float) -> Any:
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

    def __init__(self, share: float) -> None:
        super().__init__(TUNING)
        self._share = share

    def loss(self, delta: float) -> Loss:
        return Bisquare(delta)

    def _scale(self, point: Point, delta: float, rtol: float) -> float:
        return delta / TUNING * math.exp(log_step(point.loss, point.products, delta, self._share))

    def apply(self, problem: Problem, state: State, rtol: float) -> State:
        state = super().apply(problem, state, rtol)
        if state.at_floor and not state.mismatch:  # No fit can have a scale below 0.
            return state._replace(estimate=0.0, bound=0.0)
        return state

    def advance(self, problem: Problem, search: Search, state: State) -> Search:
        return Search(state.wanted)


class FixedBisquare(FixedThreshold):
    """The threshold is `tuning` times the scale."""

    ratio = None

    def __init__(self, tuning: float, scale: float = 1.0) -> None:
        super().__init__(tuning * scale)
        self.tuning = tuning

    def loss(self, delta: float) -> Loss:
        return Bisquare(delta)

    def first(self, problem: Problem, theta: Array, guess: float) -> float:
        return self.fixed

    def scale(self, problem: Problem, state: State) -> float:
        return 0.0 if state.at_floor else state.delta / self.tuning
