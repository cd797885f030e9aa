"""Run the loop of a fit: take a step, apply the scale rule, and judge the result.

A fit has converged once the threshold has settled where the residuals imply, and the excess is
within `tol`. If a solver stalls before that, the next one takes over from the best point so far.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .._data.problem import Problem
from .._kernels.arrays import Array
from .newton import measure
from .state import State
from .task import Goal, Guess, Patience, Solver, Task
from .threshold import FINEST_TOL, Search

Record = dict[str, Any]  # one entry of `history_`
Report = Callable[[Record], None] | None

# The root mean square of a rounding error is about this share of its bound.
_TYPICAL_ROUNDING = 0.25
_PROGRESS = 0.9  # A state's distance counts as progress if it is below this share of the best.
# A step is idle if it gains at most this share of the target gap: its gain is lost in rounding.
_IDLE_DECREASE = 1e-4
# This many idle steps in a row are allowed, because they still improve the dual values.
_MOST_IDLE_STEPS = 6
# Above this distance, a point's inliers are still a poor guide to the optimum's.
NEAR_DISTANCE = 1e-3
_TINY = 1e-300  # Gaps count as at least this, so that their logarithms are finite.


# What a fit leaves
# -----------------


class History:
    def __init__(self, problem: Problem, report: Report = None) -> None:
        """Start counting time and passes. Create this before the fit first reads the data."""
        self._problem, self._report = problem, report
        self._start_time = time.perf_counter()
        self._passes_at_start = problem.passes
        self.records: list[Record] = []
        self.iterations = 0

    def add(self, state: State, last: bool) -> None:
        """Record a state. The `last` record holds a bound on the excess, and others an estimate."""
        self.iterations += state.iterations
        passes = self._problem.passes - self._passes_at_start
        # The keys are public. An "epoch" is any solver's iteration, and an access is one row read.
        # A smoothed quantile loss is minimised as a multiple, `factor`, of the one that users see.
        record = {
            "epoch": float(self.iterations),
            "n_accesses": round(passes * self._problem.shape.n),
            "objective": state.value / state.objective.factor,
            "seconds": time.perf_counter() - self._start_time,
            "delta": state.delta,
            "excess": state.excess if last else state.estimated_excess,
        }
        self.records.append(record)
        if self._report:
            self._report(record)


@dataclass(eq=False, kw_only=True)
class Fit(State):
    """The last state of a fit, with what was solved and how."""

    problem: Problem
    task: Task
    solver: str
    n_iter: int
    history: list[Record]
    coefficients: Array  # `theta`, or others with its fitted values that follow our conventions
    tied_scale: float = 0.0  # the scale, where it is that of the rows off a tie of most targets
    first_stage: Array | None = None  # the theta that gave the scale, where a fit has two stages

    @classmethod
    def of(cls, state: State, problem: Problem, task: Task, solver: str, history: History) -> Self:
        return cls(
            **vars(state),
            problem=problem,
            task=task,
            solver=solver,
            n_iter=history.iterations,
            history=history.records,
            coefficients=state.theta,
        )

    @property
    def scale(self) -> float:
        return self.tied_scale or self.task.rule.scale(self.problem, self)


# When to stop
# ------------


def judge(problem: Problem, task: Task, state: State, apply_rule: bool = True) -> None:
    """Apply the scale rule to a state, and add its excess and its verdict.

    Turn off `apply_rule` at a point whose residuals say nothing of the optimum's.
    """
    if apply_rule or task.rule.fixed:
        state.unit = 0.0
        task.rule.apply(problem, state, task.rtol)
    state.unit, hidden = _unit_and_hidden_gap(problem, task, state)
    objective_value = state.value  # No term of it is negative, so it bounds the gap too.

    def excess(gap: float) -> float:
        """Divide by the optimum's unit, which is unknown but at least `(√unit − √gap)²`."""
        share = (max(min(gap, objective_value), 0.0) + hidden) / state.unit
        return float(share / (1 - min(share**0.5, 0.5)) ** 2 + state.bias)

    state.estimated_excess, state.excess = excess(state.estimate), excess(state.bound)
    if not task.certified:
        state.excess = min(state.excess, state.estimated_excess)
    state.settled = state.delta_error <= task.rtol
    state.converged = bool(state.settled and state.excess <= task.tol)


def _unit_and_hidden_gap(problem: Problem, task: Task, state: State) -> tuple[float, float]:
    """Return the unit of the excess, and the part of the gap that rounding may hide.

    The unit is kept above what rounding lets a solver resolve in an exact fit. Any further rounding
    comes from huge terms that cancel, and that is what may hide a part of the gap.
    """
    point = state.point
    residual_size = (2 * state.unit or point.totals.squares) ** 0.5
    unavoidable = problem.unavoidable_rounding(point.theta, residual_size)
    residual_size = max(residual_size, unavoidable / max(task.tol, FINEST_TOL) ** 0.5)
    # Only an exact fit needs the floor, which gross outliers can set.
    if not point.totals.outlying:
        residual_size = problem.floored(residual_size, point.theta)
    hidden = (_TYPICAL_ROUNDING * (problem.rounding(point.theta) - unavoidable)) ** 2 / 2
    return max(residual_size**2 / 2, task.least_unit), hidden


class _Monitor:
    """Keeps the best point that a fit has reached, and tells when a solver has stalled.

    It has if it reports failure, if it takes too many passes without progress, if its steps gain
    next to nothing, or if its gap falls too slowly.
    """

    def __init__(self, theta: Array, delta: float) -> None:
        self._best_theta = theta
        self._best_delta = delta
        self._best_distance = np.inf
        self._lowest_delta = np.inf

    @property
    def best(self) -> Guess:
        return Guess(self._best_theta, self._best_delta, self._best_distance <= NEAR_DISTANCE)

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
        distance = state.distance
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


# The loop
# --------


class Descent:
    """Runs solvers in turn."""

    def __init__(
        self, problem: Problem, task: Task, solvers: Sequence[type[Solver]], start: Guess | None
    ) -> None:
        """Evaluate the first point. Without a `start`, that is the constant fit."""
        self.problem, self.task = problem, task
        self.successors = list(solvers)  # those that have not run yet
        theta, delta, near = start or Guess(problem.constant_fit(), near=False)
        self._solver = self.successors.pop(0)(problem, task)
        delta = task.rule.first(problem, theta, delta)
        self.state = self._solver.start(theta, task.goal(delta), near)
        self._search = Search(delta)
        judge(problem, task, self.state, apply_rule=start is not None)

    def resume(self, task: Task) -> None:
        """Turn to another penalty. The solver keeps what it has learnt."""
        last, self.task = self.state, task
        self.state = self._solver.resume(task, last, task.goal(last.delta, last))
        judge(self.problem, task, self.state, apply_rule=self.state.estimate < np.inf)
        delta = task.rule.first(self.problem, last.theta, 0.0 if last.at_floor else last.delta)
        self._search = self._search.restarted(delta)

    def run(self, history: History) -> Fit:
        """Step until the fit converges, the iterations run out or the last solver stalls."""
        problem, task, state = self.problem, self.task, self.state
        monitor = _Monitor(state.theta, self._search.delta)
        monitor.watch(self._solver.patience, problem.passes)
        goal = None  # the goal of the latest step, once the present solver has taken one
        while True:
            # If the estimate meets `tol` but the bound doesn't, try for a tighter bound.
            if state.settled and state.estimated_excess <= task.tol < state.excess:
                self._solver.certify(state, task.goal(state.delta, state))
                judge(problem, task, state)
            history.add(state, state.converged)
            if state.converged:
                break
            stalled = monitor.is_stalled(state, goal, problem.passes)
            iterations_left = task.max_iter - history.iterations
            if iterations_left <= 0 or (stalled and not self.successors):
                state = self._give_up(monitor.best, state)
                judge(problem, task, state)
                history.add(state, True)
                break
            if stalled:
                goal, state = None, self._hand_over(monitor.best, state)
                monitor.watch(self._solver.patience, problem.passes)
            else:
                goal, state = self._step(state, iterations_left)
            judge(problem, task, state)
        self.state = state
        return Fit.of(state, problem, task, self._solver.name, history)

    def _step(self, last: State, iterations_left: int) -> tuple[Goal, State]:
        """Move the threshold if it is off by over half its tolerance, and take a step."""
        task = self.task
        if task.rtol / 2 < last.delta_error < np.inf:
            self._search = task.rule.advance(self.problem, self._search, last)
        goal = task.goal(self._search.delta, last, iterations_left)
        state = self._solver.step(last, goal)
        if state.delta != self._search.delta:  # The solver has moved the threshold itself.
            self._search = self._search.restarted(state.delta)
        return goal, state

    def _hand_over(self, best: Guess, last: State) -> State:
        self._solver = self.successors.pop(0)(self.problem, self.task)
        self._search = self._search.restarted(best.delta)
        return self._solver.start(best.theta, self.task.goal(best.delta, last), best.near)

    def _give_up(self, best: Guess, last: State) -> State:
        """Return the point at which an unconverged fit ends, with the tightest bound at hand."""
        goal = self.task.goal(best.delta, last)
        if not self._solver.bounds_itself:
            return measure(self.problem, self.task, best.theta, goal, thorough=True)
        self._solver.certify(last, goal)
        last.iterations = 0  # The history has counted them.
        return last
