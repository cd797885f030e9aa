"""The one judge of whether a solver is too slow. It also keeps the best point so far."""

import math
from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array
from .state import State
from .task import Goal, Guess

_PROGRESS = 0.9  # A distance from the end counts as progress if it is below this share of the best.
_IDLE_DECREASE = 1e-4  # A step that gains less than this share of its goal is lost in rounding.
_MOST_IDLE_STEPS = 6  # Even idle steps improve the dual values for a while.
_NEAR_EXCESS = 1e-3  # Above this, a point's inliers are still a poor guide to the optimum's.
_TINY = 1e-300  # It keeps logarithms finite.


class Patience(NamedTuple):
    """How long a solver may go on. By default it is never stopped for being slow."""

    trial: float = np.inf  # the iterations that show its rate of convergence
    budget: float = np.inf  # the iterations for which its successor would finish the fit
    passes: float = np.inf  # that it may take without any progress


class Monitor:
    def __init__(self, theta: Array, delta: float) -> None:
        # These describe the best point.
        self._theta, self._delta, self._distance = (
            theta,
            delta,
            np.inf,
        )
        self._lowest_delta = np.inf

    @property
    def best(self) -> Guess:
        return Guess(self._theta, self._delta, self._distance <= _NEAR_EXCESS)

    def watch(self, patience: Patience, passes: int) -> None:
        """Begin with a new solver, after the given number of `passes`."""
        self._patience, self._passes_at_progress = patience, passes
        self._iterations = self._idle_steps = 0
        self._log_gaps: list[tuple[int, float]] = []
        self._last_delta = 0.0

    def is_stalled(self, state: State, goal: Goal | None, passes: int) -> bool:
        """Take note of a state. `goal` is that of the step which led to it, if one did."""
        self._keep_if_best(state, passes)
        if state.failed or passes > self._passes_at_progress + self._patience.passes:
            return True
        return goal is not None and (self._is_idle(state, goal) or self._is_slow(state, goal))

    def _keep_if_best(self, state: State, passes: int) -> None:
        distance = max(state.estimated_excess, state.mismatch**2)
        if distance < _PROGRESS * self._distance or state.delta < self._lowest_delta / 2:
            self._passes_at_progress = passes
            self._lowest_delta = min(self._lowest_delta, state.delta)
        descended = state.decrease is not None and state.delta == self._delta
        if distance <= self._distance or descended:
            self._theta, self._delta = state.theta, state.delta
            self._distance = min(distance, self._distance)

    def _is_idle(self, state: State, goal: Goal) -> bool:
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
        log_gap = math.log(max(state.estimate, state.gap_to_close, _TINY))
        if self._log_gaps:  # The gap need not fall at every step, so its lowest value counts.
            log_gap = min(log_gap, self._log_gaps[-1][1])
        self._log_gaps.append((self._iterations, log_gap))
        window = max(trial, self._iterations / 2)
        earlier = [pair for pair in self._log_gaps if pair[0] <= self._iterations - window]
        if not earlier:
            return False
        then, log_gap_then = earlier[-1]
        rate = max(log_gap_then - log_gap, 0.0) / (self._iterations - then)
        left = log_gap - math.log(max(goal.gap, _TINY))
        return not left <= budget * rate or self._iterations > trial + 2 * budget
