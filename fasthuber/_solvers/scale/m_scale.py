"""The rules of an MM-estimate: the M-scale of the S-estimate, and then that scale held fixed."""

import math

from ..._kernels.jit import Array
from ..._kernels.loss import Bisquare, Loss
from ..._kernels.s_search import TUNING, log_step
from ..methods.solver import Step
from ..objective.residuals import Point
from ..problem import Problem
from .fixed_point import FixedPointRule
from .rule import FixedThreshold, Reading
from .search import Search


class MScale(FixedPointRule):
    """The mean loss is `share` of the greatest. Each step then lowers the scale, so no search is
    needed.
    """

    symmetric = False

    def __init__(self, share: float) -> None:
        super().__init__(TUNING)
        self._share = share

    def loss(self, delta: float) -> Loss:
        return Bisquare(delta)

    def _scale(self, point: Point, delta: float, rtol: float) -> float:
        totals = point.totals
        return delta / TUNING * math.exp(log_step(totals.loss, totals.products, delta, self._share))

    def advance(self, problem: Problem, search: Search, step: Step, reading: Reading) -> Search:
        return Search(reading.wanted)


class FixedBisquare(FixedThreshold):
    """The threshold is `tuning` times the scale."""

    ratio, symmetric = None, False

    def __init__(self, tuning: float, scale: float = 1.0) -> None:
        super().__init__(tuning * scale)
        self.tuning = tuning

    def loss(self, delta: float) -> Loss:
        return Bisquare(delta)

    def first(self, problem: Problem, theta: Array, guess: float) -> float:
        return self.fixed

    def scale(self, problem: Problem, step: Step, reading: Reading) -> float:
        return 0.0 if reading.at_floor else step.objective.delta / self.tuning
