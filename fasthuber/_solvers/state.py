"""Define `State`, which describes a fit after one step.

Three parties fill it in: the solver that took the step, the scale rule that chooses the loss's
threshold, and the loop in `descent.py` that decides when to stop.

The gap is how far the objective is above its minimum. The excess is the gap divided by `unit`, and
is what `tol` limits. Neither is known exactly, so a state has an estimate of each and an upper
bound, which comes from a duality gap. ψ is the loss's derivative, and `delta` its threshold.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._kernels.arrays import Array
from .objective import Objective, Surrogate
from .point import Point

Record = dict[str, Any]  # one entry of `history_`


class State(NamedTuple):
    # The solver says where its latest step ended.
    objective: Objective
    point: Point
    iterations: int = 0  # the iterations of that step
    estimate: float = np.inf  # an estimate of the gap
    bound: float = np.inf  # an upper bound on the gap; only this can end a fit
    decrease: float | None = None  # the decrease of the objective, if a line search made sure of it
    failed: bool = False  # whether this solver's further steps would be in vain
    model: Surrogate | None = None  # a quadratic model of the loss, if one is at hand

    # The scale rule says which threshold the residuals ask for.
    wanted: float = 0.0  # that threshold
    mismatch: float = np.inf  # the threshold's relative error; infinite until the rule is applied
    at_floor: bool = False  # whether the residuals ask for less than the floor, the least allowed
    bias: float = 0.0  # the excess that comes from the threshold itself, where a loss is smoothed
    # the unit of the excess; if the rule leaves it at 0, the loop sets it to half the mean of ψ²
    unit: float = 0.0

    # The loop judges the point, and at the end adds how it was reached.
    estimated_excess: float = np.inf
    excess: float = np.inf  # an upper bound on the excess
    settled: bool = False  # whether the threshold is within its tolerance
    converged: bool = False
    solver: str = ""
    n_iter: int = 0
    history: Sequence[Record] = ()
    tied_scale: float = 0.0  # the scale, where it is that of the rows off a tie of most targets
    first_stage: Array | None = None  # the theta that gave the scale, where a fit has two stages

    @property
    def theta(self) -> Array:
        return self.point.theta

    @property
    def delta(self) -> float:
        return self.objective.delta

    @property
    def value(self) -> float:
        return self.objective.value(self.theta, self.point.loss)

    @property
    def lost_scale(self) -> bool:
        """Whether the threshold has fallen to its floor, though some residuals aren't 0."""
        return self.at_floor and not self.point.is_exact_fit()
