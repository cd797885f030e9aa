"""Decide when a solver has stalled, and keep the best point that the fit has reached.

A solver stalls if it reports failure, if it takes too many passes without progress, if its steps
gain next to nothing, or if its gap falls too slowly. The gap is how far the objective is above its
minimum, and the excess is that gap in the relative unit of `tol`. A point's distance from the end
is the larger of its excess and the square of its threshold's relative error.
"""

import math
from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array
from .state import State
from .task import Goal, Guess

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
        distance = max(state.estimated_excess, state.mismatch**2)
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
