"""Define what a solver is given, how its progress is watched, and what it must offer."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from .._data.problem import Problem
from .._kernels.arrays import Array
from .._linalg.penalty import Penalty
from .state import Objective, State, Surrogate
from .threshold import ScaleRule

# The task
# --------
# Define the task that `solve` is given, and derive from it the goal of each step.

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
        final = last.delta_error <= _NEARLY_SETTLED * self.rtol
        return Goal(objective, expected_median, gap, final, most_iterations)


# Watching progress
# -----------------
# Decide when a solver has stalled, and keep the best point that the fit has reached.
#
# A solver stalls if it reports failure, if it takes too many passes without progress, if its steps
# gain next to nothing, or if its gap falls too slowly. A point's distance from the end is the
# larger of its excess and the square of its threshold's relative error.

_PROGRESS = 0.9  # A distance from the end counts as progress if it is below this share of the best.
# A step is idle if it gains at most this share of the target gap: its gain is lost in rounding.
_IDLE_DECREASE = 1e-4
# This many idle steps in a row are allowed, because they still improve the dual values.
_MOST_IDLE_STEPS = 6
# Above this distance, a point's inliers are still a poor guide to the optimum's.
_NEAR_EXCESS = 1e-3
_TINY = 1e-300  # Gaps count as at least this, so that their logarithms are finite.


class Patience(NamedTuple):
    """How long a solver may go on. By default it is never stopped for being slow."""

    trial: float = np.inf  # the iterations that show its rate of convergence
    budget: float = np.inf  # the iterations for which its successor would finish the fit
    passes: float = np.inf  # the passes over the data that it may take without any progress


class Monitor:
    def __init__(self, theta: Array, delta: float) -> None:
        self._best_theta = theta
        self._best_delta = delta
        self._best_distance = np.inf
        self._lowest_delta = np.inf

    @property
    def best(self) -> Guess:
        return Guess(self._best_theta, self._best_delta, self._best_distance <= _NEAR_EXCESS)

    def watch(self, patience: Patience, passes: float) -> None:
        """Begin with a new solver, after the given number of `passes`."""
        self._patience, self._passes_at_progress = patience, passes
        self._iterations = self._idle_steps = 0
        self._log_gaps: list[tuple[int, float]] = []
        self._last_delta = 0.0

    def is_stalled(self, state: State, goal: Goal | None, passes: float) -> bool:
        """Record a state, and return whether the solver has stalled.

        `goal` is that of the step which led to the state, or None at a solver's first point.
        """
        self._keep_if_best(state, passes)
        if state.failed or passes > self._passes_at_progress + self._patience.passes:
            return True
        return goal is not None and (self._is_idle(state, goal) or self._is_slow(state, goal))

    def _keep_if_best(self, state: State, passes: float) -> None:
        distance = max(state.estimated_excess, state.delta_error**2)
        if distance < _PROGRESS * self._best_distance or state.delta < self._lowest_delta / 2:
            self._passes_at_progress = passes
            self._lowest_delta = min(self._lowest_delta, state.delta)
        # A sure decrease at the same threshold is an improvement, whatever the estimate says.
        descended = state.decrease is not None and state.delta == self._best_delta
        if distance <= self._best_distance or descended:
            self._best_theta, self._best_delta = state.theta, state.delta
            self._best_distance = min(distance, self._best_distance)

    def _is_idle(self, state: State, goal: Goal) -> bool:
        """Count the idle steps in a row at one threshold, and return whether they are too many."""
        if state.delta != self._last_delta:
            self._idle_steps, self._last_delta = 0, state.delta
        idle = (
            goal.final
            and state.decrease is not None
            and state.decrease <= _IDLE_DECREASE * goal.gap
        )
        self._idle_steps = self._idle_steps + 1 if idle else 0
        return self._idle_steps > _MOST_IDLE_STEPS

    def _is_slow(self, state: State, goal: Goal) -> bool:
        """Whether, at its recent rate, the gap would reach the goal only after the budget."""
        trial, budget, _ = self._patience
        self._iterations += state.iterations
        log_gap = math.log(max(state.estimate, _TINY))
        log_goal = math.log(max(goal.gap, _TINY))
        # The gap need not fall at every step, so its lowest value counts. Without that, SDCA would
        # hand over too early on text, and fits would take four times as long. The exception is a
        # value that met the goal: the fit still goes on, so that value was too low an estimate, or
        # belonged to an earlier threshold.
        if self._log_gaps and self._log_gaps[-1][1] > log_goal:
            log_gap = min(log_gap, self._log_gaps[-1][1])
        self._log_gaps.append((self._iterations, log_gap))
        window = max(trial, self._iterations / 2)
        earlier = [pair for pair in self._log_gaps if pair[0] <= self._iterations - window]
        if not earlier:
            return False
        iterations_then, log_gap_then = earlier[-1]
        rate = max(log_gap_then - log_gap, 0.0) / (self._iterations - iterations_then)
        return not log_gap - log_goal <= budget * rate or self._iterations > trial + 2 * budget


# The solver
# ----------
# Define what the loop of a fit asks of a solver: a first point, steps, and a bound.


class Solver(ABC):
    name: str  # as users see it in `solver_`
    patience = Patience()

    def __init__(self, task: Task) -> None:
        self.task, self.problem, self.options = task, task.problem, task.options

    @abstractmethod
    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        """Evaluate the first point, which may be `near` the optimum."""

    @abstractmethod
    def step(self, last: State, goal: Goal) -> State:
        """Make at least one iteration from this solver's `last` state."""

    def certify(self, state: State, goal: Goal) -> State:
        """Spend more on a tighter bound on the latest state's distance from the optimum."""
        return state

    def give_up(self, last: State, goal: Goal) -> State | None:
        """Return the state at which an unconverged fit ends, or None to let the loop choose."""
        return None

    def resume(self, task: Task, last: State, goal: Goal) -> State:
        """Make the latest point the start of a task that differs in its penalty alone."""
        self.task = task
        return State(goal.objective, last.point)
