"""Define what a solver is asked to do, and what it must offer."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from .._data.problem import Problem
from .._kernels.arrays import Array
from .._linalg.penalty import NO_PENALTY, Penalty
from .state import Objective, State, Surrogate
from .threshold import ScaleRule

_LOOSEST_RTOL = 0.05  # The threshold is found to within this share, however loose `tol` is.
# Once the gap meets `tol` but the fit goes on, the target gap is multiplied by this. The search for
# the threshold trusts only a fit whose error is well below the threshold's.
_SHARPER_GOAL = 0.01
# If the threshold's error is within this many tolerances, the next step may well settle it.
_NEARLY_SETTLED = 4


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
    """What to minimise on a problem's rows, and how."""

    rule: ScaleRule  # gives the loss, and chooses its threshold
    penalty: Penalty = NO_PENALTY
    solver: str = "newton"
    tol: float = 1e-6
    max_iter: int = 1000
    certified: bool = True  # A fit that only guides another may stop on an estimate of its excess.
    sampling: Any = "auto"  # a name, or an `AliasTable`
    batch_size: int = 1
    seed: int = 0
    surrogates: tuple[Surrogate, ...] = ()  # They stand for the rows of a stream that are gone.
    least_unit: float = 0.0  # the least unit of the excess, for rows that are a part of the data

    @property
    def has_huber_loss(self) -> bool:
        """Whether the loss is Huber's own at the rule's threshold, which every solver can fit."""
        return self.rule.loss(1.0).huber_threshold == 1.0

    @property
    def rtol(self) -> float:
        """The threshold's relative tolerance.

        It is half of `√tol`, which leaves the other half for the error of the median.
        """
        return min(self.tol**0.5 / 2, _LOOSEST_RTOL)

    def goal(self, delta: float, last: State | None = None, most_iterations: int = 1) -> Goal:
        """Set the goal of a step at this threshold, which follows the `last` state."""
        objective = self.rule.objective(delta, self.penalty)._replace(surrogates=self.surrogates)
        expected_median = self.rule.expected_median(delta)
        if last is None:
            return Goal(objective, expected_median)
        gap = self.tol * last.unit
        # The gap may be small enough while the threshold is unsettled, or its bias is too large.
        if last.excess - (last.bias if last.settled else 0.0) <= self.tol:
            gap *= _SHARPER_GOAL
        final = last.delta_error <= _NEARLY_SETTLED * self.rtol
        return Goal(objective, expected_median, gap, final, most_iterations)


class Patience(NamedTuple):
    """How long a solver may go on. By default it is never stopped for being slow."""

    trial: float = np.inf  # the iterations that show its rate of convergence
    budget: float = np.inf  # the iterations for which its successor would finish the fit
    passes: float = np.inf  # the passes over the data that it may take without any progress


class Solver(ABC):
    name: str  # as users see it in `solver_`
    patience = Patience()
    # Whether an unconverged fit ends at this solver's last point and bound. Otherwise Newton's
    # method bounds the best point, which on wide data could cost more than the whole fit.
    bounds_itself = False

    def __init__(self, problem: Problem, task: Task) -> None:
        self.problem, self.task = problem, task

    @abstractmethod
    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        """Evaluate the first point, which may be `near` the optimum."""

    @abstractmethod
    def step(self, last: State, goal: Goal) -> State:
        """Make at least one iteration from this solver's `last` state."""

    def certify(self, state: State, goal: Goal) -> None:  # noqa: B027
        """Spend more on the latest state, to tighten its bound."""

    def resume(self, task: Task, last: State, goal: Goal) -> State:
        """Make the latest point the start of a task that differs in its penalty alone."""
        self.task = task
        return State(goal.objective, last.point)
