"""Rules that take the threshold from the fit's own residuals."""

from abc import ABC, abstractmethod

from ..._kernels.jit import Array
from ..methods.solver import Step
from ..objective.objective import Objective
from ..objective.penalty import Penalty
from ..objective.residuals import Point, Sizes
from ..problem import Problem
from .rule import MAD_TO_SD, Reading, ScaleRule
from .search import Search

_ROUGH = 0.02  # a first look's precision; a histogram gives this wherever the median lies
_PRECISION = 0.02  # of a second look, as a share of the mismatch
_FLOOR_MISMATCH = 0.01  # the floor moves with the coefficients, and need be met no better
_TALL = 200  # rows a column, past which the median hardly feels the error of a Newton step ...
_TALL_DISCOUNT = 100  # ... so that error counts this much less
_LEAST_GAIN, _MOST_GAIN = 0.3, 3.0  # of a forecast's step, over the rule's own


class FixedPointRule(ScaleRule, ABC):
    """The threshold is `epsilon` times a scale."""

    def __init__(self, epsilon: float) -> None:
        self.epsilon = epsilon

    @abstractmethod
    def _scale(self, point: Point, delta: float, rtol: float) -> float: ...

    def first(self, problem: Problem, theta: Array, guess: float) -> float:
        if guess:
            return guess
        return problem.floored(self.epsilon * problem.constant_miss / MAD_TO_SD, theta)

    def read(self, problem: Problem, step: Step, rtol: float) -> Reading:
        point, delta = step.point, step.objective.delta
        asked = self.epsilon * self._scale(point, delta, max(rtol, _ROUGH))
        mismatch = abs(asked / delta - 1)
        precision = max(rtol, (mismatch - _ROUGH) * _PRECISION)
        if precision < _ROUGH:
            asked = self.epsilon * self._scale(point, delta, precision)
        wanted = problem.floored(asked, point.theta)
        mismatch, at_floor = abs(delta / wanted - 1), wanted > asked
        return Reading(
            wanted, 0.0 if at_floor and mismatch < _FLOOR_MISMATCH else mismatch, at_floor
        )

    def advance(self, problem: Problem, search: Search, step: Step, reading: Reading) -> Search:
        if not step.iterations:  # a start near the optimum
            return search if reading.at_floor else search.restarted(reading.wanted)
        tall = step.descended and problem.shape.n > _TALL * problem.d
        search = search.after(reading.wanted, step.estimate / (_TALL_DISCOUNT if tall else 1))
        if search.delta >= reading.wanted:
            return search
        return search._replace(delta=problem.floored(search.delta, step.point.theta))

    def scale(self, problem: Problem, step: Step, reading: Reading) -> float:
        return 0.0 if reading.at_floor else step.objective.delta / self.epsilon


class MedianRule(FixedPointRule):
    """The scale is the median absolute residual over 0.67449, with any `earlier` ones counted."""

    def __init__(self, epsilon: float, earlier: Sizes | None = None) -> None:
        super().__init__(epsilon)
        self._earlier, self._ratio = earlier, epsilon / MAD_TO_SD
        self.ratio = None if earlier else self._ratio

    def guess(self, delta: float) -> float | None:
        return delta / self._ratio

    def _scale(self, point: Point, delta: float, rtol: float) -> float:
        return point.residuals.median(rtol, self._earlier) / MAD_TO_SD

    def advance(self, problem: Problem, search: Search, step: Step, reading: Reading) -> Search:
        if not step.forecast or reading.at_floor:
            return super().advance(problem, search, step, reading)
        shortfall = reading.wanted + self._ratio * step.forecast.shift - search.delta
        gain = 1 / min(max(1 - self._ratio * step.forecast.slope, 1 / _MOST_GAIN), 1 / _LEAST_GAIN)
        return search.restarted(max(search.delta + gain * shortfall, search.delta / _MOST_GAIN))


class JointRule(FixedPointRule):
    """scikit-learn's: the scale minimises the objective jointly with the coefficients.

    At that scale the mean of ψ² is its square, and the penalty is multiplied by it.
    """

    def objective(self, delta: float, penalty: Penalty) -> Objective:
        return super().objective(delta, penalty.scaled(delta / self.epsilon))

    def _scale(self, point: Point, delta: float, rtol: float) -> float:
        return point.totals.squares**0.5
