"""The scale rule interface, and its simplest kind: a threshold that is given."""

from ..._kernels.arrays import Array
from ..._kernels.loss import Huber, Loss
from ..._linalg.penalty import Penalty
from ..objective import Objective
from ..problem import Problem
from ..state import State
from .search import Search

# This is the median of `|r|` for Gaussian noise with a standard deviation of 1.
GAUSSIAN_MAD = 0.6744897501960817
FINEST_TOL = 1e-6  # A finer `tol` doesn't raise the floor of the excess's unit any further.
# This stands for an infinite threshold. It is above any residual, and its square is finite.
UNBOUNDED = 1e150


class ScaleRule:
    """A rule holds no state of a fit: the threshold belongs to a `Search`."""

    # The threshold over the median absolute residual, or 0 if it is fixed.
    # It is None if the threshold is neither.
    ratio: float | None = None
    fixed = 0.0  # the threshold, if it is given

    def loss(self, delta: float) -> Loss:
        return Huber(-delta, delta)

    def objective(self, delta: float, penalty: Penalty) -> Objective:
        return Objective(delta, self.loss(delta), penalty)

    def first(self, problem: Problem, theta: Array, guess: float) -> float:
        """The threshold to start from. A `guess` of 0 is none."""
        raise NotImplementedError

    def expected_median(self, delta: float) -> float | None:
        """The median absolute residual to expect, if `apply` will need that median."""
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
