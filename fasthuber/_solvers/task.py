"""Define the task that `solve` is given, and derive from it the goal of each step.

`theta` is the coefficients followed by the intercept, and `delta` is the loss's threshold. The gap
is how far the objective is above its minimum. The excess is the gap divided by a unit, usually half
the mean square of the clipped residuals, and it is what `tol` limits.
"""

from typing import Any, NamedTuple

from .._kernels.arrays import Array
from .._linalg.penalty import Penalty
from .objective import Objective, Surrogate
from .problem import Problem
from .scale.rule import ScaleRule
from .state import State

_LOOSEST_RTOL = 0.05  # The threshold is found to within this share, however loose `tol` is.
# Once the gap meets `tol` but the fit goes on, the target gap is multiplied by this. The search for
# the threshold trusts only a fit whose error is well below the threshold's.
_SHARPER_GOAL = 0.01
# If the threshold's error is within this many tolerances, the next step may well settle it.
_NEARLY_SETTLED = 4


def threshold_rtol(tol: float) -> float:
    """Return the threshold's relative tolerance, which is half of `√tol` up to a cap.

    The other half is left for the error of the median absolute residual.
    """
    return min(tol**0.5 / 2, _LOOSEST_RTOL)


class Options(NamedTuple):
    solver: str = "auto"
    sampling: Any = "auto"
    batch_size: int = 1
    tol: float = 1e-6
    max_iter: int = 1000
    seed: int = 0
    certified: bool = True  # A fit that only guides another may stop on an estimate of its excess.


class Guess(NamedTuple):
    """Where a fit may start."""

    theta: Array
    delta: float = 0.0  # 0 leaves the first threshold to the scale rule
    near: bool = True  # whether its inliers are a fair guide to those of the optimum


class Goal(NamedTuple):
    """What a step is to minimise, and how well."""

    objective: Objective
    # the expected median of `|r|`, if the scale rule will need that median
    expected_median: float | None
    gap: float = 0.0  # the duality gap that is small enough
    final: bool = False  # whether the threshold has nearly settled, so this step may be the last
    most_iterations: int = 1


class Task(NamedTuple):
    problem: Problem
    rule: ScaleRule
    penalty: Penalty
    options: Options
    surrogates: tuple[Surrogate, ...] = ()  # They stand for the rows of a stream that are gone.
    # the least unit of the excess, for rows that are only a part of the data
    least_unit: float = 0.0

    @property
    def has_huber_loss(self) -> bool:
        """Whether the loss is Huber's own at the rule's threshold, which every solver can fit."""
        return self.rule.loss(1.0).huber_threshold == 1.0

    @property
    def rtol(self) -> float:
        return threshold_rtol(self.options.tol)

    def goal(self, delta: float, last: State | None = None, most_iterations: int = 1) -> Goal:
        """Set the goal of a step at this threshold, which follows the `last` state."""
        objective = self.rule.objective(delta, self.penalty)._replace(surrogates=self.surrogates)
        expected_median = self.rule.expected_median(delta)
        if last is None:
            return Goal(objective, expected_median)
        gap = self.options.tol * last.unit
        # The gap may be small enough while the threshold is unsettled, or its bias is too large.
        if last.excess - (last.bias if last.settled else 0.0) <= self.options.tol:
            gap *= _SHARPER_GOAL
        final = last.mismatch <= _NEARLY_SETTLED * self.rtol
        return Goal(objective, expected_median, gap, final, most_iterations)
