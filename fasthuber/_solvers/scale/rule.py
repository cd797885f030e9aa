"""The scale rule interface, and its simplest kind: a threshold that is given."""

from typing import NamedTuple

from ..._kernels.jit import Array
from ..._kernels.loss import Huber, Loss
from ..methods.solver import Step
from ..objective.objective import Objective
from ..objective.penalty import Penalty
from ..problem import Problem
from .search import Search

MAD_TO_SD = 0.6744897501960817
UNBOUNDED = 1e150  # stands for an infinite threshold: above any residual, and its square is finite


class Reading(NamedTuple):
    """What the residuals ask for."""

    wanted: float
    mismatch: float = 0.0  # of the threshold from that, as a share
    at_floor: bool = False
    bias: float = 0.0  # the excess that comes of the threshold itself, where the loss is smoothed
    unit: float | None = None  # of the excess, if that is not half the mean of ψ²


class ScaleRule:
    """A rule holds no state of a fit: the threshold belongs to a `Search`."""

    # The threshold over the median absolute residual, or 0 if it is fixed. None if it is neither,
    # or the loss is not Huber's own, which rules out the compiled fit.
    ratio: float | None = None
    fixed = 0.0  # the threshold, if it is given
    symmetric = True  # whether the loss is Huber's own, which every solver serves

    def loss(self, delta: float) -> Loss:
        return Huber(-delta, delta)

    def objective(self, delta: float, penalty: Penalty) -> Objective:
        return Objective(delta, self.loss(delta), penalty)

    def first(self, problem: Problem, theta: Array, guess: float) -> float:
        """The threshold to start from. A `guess` of 0 is none."""
        raise NotImplementedError

    def guess(self, delta: float) -> float | None:
        """The median absolute residual to expect, if `read` will need that median."""
        return None

    def read(self, problem: Problem, step: Step, rtol: float) -> Reading:
        """Apply the rule, to within `rtol` where that is nearly met."""
        raise NotImplementedError

    def advance(self, problem: Problem, search: Search, step: Step, reading: Reading) -> Search:
        """Choose the next step's threshold."""
        return search

    def scale(self, problem: Problem, step: Step, reading: Reading) -> float:
        """Of the noise at the end of a fit, or 0 where most rows fit exactly."""
        scale = step.point.residuals.median(0.0) / MAD_TO_SD
        return 0.0 if problem.floored(scale, step.point.theta) > scale else scale


class FixedThreshold(ScaleRule):
    ratio: float | None = 0.0

    def __init__(self, delta: float) -> None:
        self.fixed = min(delta, UNBOUNDED)

    def first(self, problem: Problem, theta: Array, guess: float) -> float:
        return self.fixed

    def read(self, problem: Problem, step: Step, rtol: float) -> Reading:
        return Reading(self.fixed)
