"""Set the threshold `delta` to `epsilon` times a scale of the fit's own residuals.

The fit depends on the threshold in turn, so the solution is a fixed point. The "mismatch" is the
relative difference between the threshold and the one that the residuals ask for. The "floor" is the
least threshold, which the problem sets from rounding and the targets' spread.
"""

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
# A small mismatch needs a finer scale, which is then found to this share of the mismatch.
_MISMATCH_SHARE = 0.02
# The floor moves with the coefficients, so it need be met only to this share.
_FLOOR_MISMATCH = 0.01
# With more rows for each column than this, the median hardly feels the error of a Newton step.
_TALL_ROWS_PER_COLUMN = 200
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

    def apply(self, problem: Problem, state: State, rtol: float) -> State:
        point, delta = state.point, state.delta
        asked = self.epsilon * self._scale(point, delta, max(rtol, _FIRST_RTOL))
        mismatch = abs(asked / delta - 1)
        precision = max(rtol, (mismatch - _FIRST_RTOL) * _MISMATCH_SHARE)
        if precision < _FIRST_RTOL:
            asked = self.epsilon * self._scale(point, delta, precision)
        wanted = problem.floored(asked, point.theta)
        mismatch = abs(delta / wanted - 1)
        at_floor = wanted > asked
        if at_floor and mismatch < _FLOOR_MISMATCH:
            mismatch = 0.0
        return state._replace(wanted=wanted, mismatch=mismatch, at_floor=at_floor)

    def advance(self, problem: Problem, search: Search, state: State) -> Search:
        if not state.iterations:  # No step was taken, so this is a start near the optimum.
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
        return point.squares**0.5
