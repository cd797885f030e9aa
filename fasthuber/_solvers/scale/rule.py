"""Define the interface of a scale rule, and its simplest kind: a threshold that is given.

A scale rule says which loss to use at a threshold `delta`, and which threshold the residuals of a
fit ask for. The fit's loop changes the threshold until the two agree.
"""

from ..._kernels.arrays import Array
from ..._kernels.loss import Huber, Loss
from ..._linalg.penalty import Penalty
from ..objective import Objective
from ..problem import Problem
from ..state import State
from .search import Search

# This is the median of `|r|` for Gaussian noise with a standard deviation of 1.
GAUSSIAN_MAD = 0.6744897501960817
# The scale against which `tol` is measured has a floor, so that rounding can't keep a fit from
# ending. That floor rises as `tol` falls, but only until `tol` reaches this value.
FINEST_TOL = 1e-6
# This stands for an infinite threshold. It is above any residual, and its square is finite.
UNBOUNDED = 1e150


class ScaleRule:
    """A rule holds no state of a fit: the threshold belongs to a `Search`."""

    # This is the threshold divided by the median absolute residual, where the rule holds that
    # constant. It is 0 for a fixed threshold, and None for any other rule.
    ratio: float | None = None
    fixed = 0.0  # the threshold, if it is given

    def loss(self, delta: float) -> Loss:
        return Huber(-delta, delta)

    def objective(self, delta: float, penalty: Penalty) -> Objective:
        return Objective(delta, self.loss(delta), penalty)

    def first(self, problem: Problem, theta: Array, guess: float) -> float:
        """Return the threshold to start from. A `guess` of 0 means that there is no guess."""
        raise NotImplementedError

    def expected_median(self, delta: float) -> float | None:
        """Return the median absolute residual to expect, or None if `apply` won't need it."""
        return None

    def apply(self, problem: Problem, state: State, rtol: float) -> State:
        """Fill in the rule's part of the state, to within `rtol` where the rule is nearly met."""
        raise NotImplementedError

    def advance(self, problem: Problem, search: Search, state: State) -> Search:
        """Choose the next step's threshold."""
        return search

    def scale(self, problem: Problem, state: State) -> float:
        """Return the noise's scale at the end of a fit, or 0 where most rows fit exactly."""
        scale = state.point.median(0.0) / GAUSSIAN_MAD
        return 0.0 if problem.floored(scale, state.theta) > scale else scale


class FixedThreshold(ScaleRule):
    ratio: float | None = 0.0

    def __init__(self, delta: float) -> None:
        self.fixed = min(delta, UNBOUNDED)

    def first(self, problem: Problem, theta: Array, guess: float) -> float:
        return self.fixed

    def apply(self, problem: Problem, state: State, rtol: float) -> State:
        return state._replace(wanted=self.fixed, mismatch=0.0)
