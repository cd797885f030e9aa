"""Rules that take the threshold from the fit's own residuals."""

from abc import ABC, abstractmethod

from ..._kernels.arrays import Array
from ..._linalg.penalty import Penalty
from ..objective import Objective
from ..point import Point, Sizes
from ..problem import Problem
from ..state import State
from .rule import GAUSSIAN_MAD, ScaleRule
from .search import Search

# The scale is first found to this share, which one histogram gives wherever the median lies.
_FIRST_RTOL = 0.02
_MISMATCH_SHARE = 0.02  # If more is needed, it is found to this share of the threshold's mismatch.
# The floor moves with the coefficients, so it need be met only to this share.
_FLOOR_MISMATCH = 0.01
# With more rows for each column than this, the median hardly feels the error of a Newton step.
_TALL_ROWS_PER_COLUMN = 200
_TALL_DISCOUNT = 100  # That error then counts this many times less.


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

    def apply(self, problem: Problem, state: State, rtol: float) -> State:
        point, delta = state.point, state.delta
        asked = self.epsilon * self._scale(point, delta, max(rtol, _FIRST_RTOL))
        mismatch = abs(asked / delta - 1)
        precision = max(rtol, (mismatch - _FIRST_RTOL) * _MISMATCH_SHARE)
        if precision < _FIRST_RTOL:
            asked = self.epsilon * self._scale(point, delta, precision)
        wanted = problem.floored(asked, point.theta)
        mismatch, at_floor = abs(delta / wanted - 1), wanted > asked
        if at_floor and mismatch < _FLOOR_MISMATCH:
            mismatch = 0.0
        return state._replace(wanted=wanted, mismatch=mismatch, at_floor=at_floor)

    def advance(self, problem: Problem, search: Search, state: State) -> Search:
        if not state.iterations:  # a start near the optimum
            return search if state.at_floor else search.restarted(state.wanted)
        tall = state.decrease is not None and problem.shape.n > _TALL_ROWS_PER_COLUMN * problem.d
        search = search.after(state.wanted, state.estimate / (_TALL_DISCOUNT if tall else 1))
        if search.delta >= state.wanted:
            return search
        return search._replace(delta=problem.floored(search.delta, state.theta))

    def scale(self, problem: Problem, state: State) -> float:
        return 0.0 if state.at_floor else state.delta / self.epsilon


class MedianRule(FixedPointRule):
    """The scale is the median absolute residual over 0.67449, with any `earlier` ones counted."""

    def __init__(self, epsilon: float, earlier: Sizes | None = None) -> None:
        super().__init__(epsilon)
        self._earlier, self._ratio = earlier, epsilon / GAUSSIAN_MAD
        self.ratio = None if earlier else self._ratio

    def expected_median(self, delta: float) -> float | None:
        return delta / self._ratio

    def _scale(self, point: Point, delta: float, rtol: float) -> float:
        return point.median(rtol, self._earlier) / GAUSSIAN_MAD


class JointRule(FixedPointRule):
    """scikit-learn's: the scale minimises the objective jointly with the coefficients.

    At that scale the mean of ψ² is its square, and the penalty is multiplied by it.
    """

    def objective(self, delta: float, penalty: Penalty) -> Objective:
        return super().objective(delta, penalty.scaled(delta / self.epsilon))

    def _scale(self, point: Point, delta: float, rtol: float) -> float:
        return point.squares**0.5
