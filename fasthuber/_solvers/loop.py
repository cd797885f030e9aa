"""Run a solver until its fit has converged."""

from collections.abc import Sequence

import numpy as np

from .newton import measure
from .state import History, State
from .task import Goal, Guess, Monitor, Solver, Task
from .threshold import FINEST_TOL, Search

# When to stop
# ------------
# Decide whether a fit is over: its threshold has settled, and its excess is within `tol`.

# The root mean square of a rounding error is about this share of its bound.
_TYPICAL_ROUNDING = 0.25


def judged(task: Task, state: State) -> State:
    """Return the state with its excess and its verdict. Apply the scale rule first."""
    unit, hidden = _unit_and_hidden_gap(task, state)
    # No term of the objective is negative, so its value bounds the gap too.
    objective_value = state.value

    def excess(gap: float) -> float:
        """Divide by the optimum's unit, which is unknown but at least `(√unit − √gap)²`."""
        share = (max(min(gap, objective_value), 0.0) + hidden) / unit
        return float(share / (1 - min(share**0.5, 0.5)) ** 2 + state.bias)

    estimate, bound = excess(state.estimate), excess(state.bound)
    if not task.options.certified:
        bound = min(bound, estimate)
    settled = state.delta_error <= task.rtol
    converged = bool(settled and bound <= task.options.tol)
    return state._replace(
        unit=unit, estimated_excess=estimate, excess=bound, settled=settled, converged=converged
    )


def _unit_and_hidden_gap(task: Task, state: State) -> tuple[float, float]:
    """Return the unit of the excess, and the part of the gap that rounding may hide.

    The unit is kept above what rounding lets a solver resolve in an exact fit. Any further rounding
    comes from huge terms that cancel, and that is what may hide a part of the gap.
    """
    problem, point = task.problem, state.point
    residual_size = (2 * state.unit or point.totals.squares) ** 0.5
    unavoidable = problem.unavoidable_rounding(point.theta, residual_size)
    residual_size = max(residual_size, unavoidable / max(task.options.tol, FINEST_TOL) ** 0.5)
    if (
        not point.totals.outlying
    ):  # Only an exact fit needs the floor, which gross outliers can set.
        residual_size = problem.floored(residual_size, point.theta)
    hidden = (_TYPICAL_ROUNDING * (problem.rounding(point.theta) - unavoidable)) ** 2 / 2
    return max(residual_size**2 / 2, task.least_unit), hidden


# The loop
# --------
# Run the loop of a fit: take a step, apply the scale rule, and judge the result.
#
# The scale rule says which threshold, `delta`, the residuals ask for. A fit has converged once the
# threshold has settled there and the excess is within `tol`.


class Descent:
    """Runs solvers in turn. A later one takes over from the best point if the one before stalls."""

    def __init__(
        self, task: Task, methods: Sequence[type[Solver]], start: Guess | None = None
    ) -> None:
        """Evaluate the first point. Without a `start`, that is the constant fit."""
        self.task = task
        self.successors = list(methods)  # the solvers that have not run yet
        theta, delta, near = start or Guess(task.problem.constant_fit(), near=False)
        delta = task.rule.first(task.problem, theta, delta)
        self._solver = self.successors.pop(0)(task)
        state = self._solver.start(theta, task.goal(delta), near)
        self._search = Search(state.delta)
        self.state = self._judge(state, apply_rule=start is not None)

    def resume(self, task: Task) -> None:
        """Turn to the same problem with another penalty. The solver keeps what it has learnt."""
        last = self.state
        self.task = task
        state = self._solver.resume(task, last, task.goal(last.delta, last))
        self.state = self._judge(state, apply_rule=state.estimate < np.inf)
        delta = task.rule.first(task.problem, last.theta, 0.0 if last.at_floor else last.delta)
        self._search = self._search.restarted(delta)

    def run(self, history: History) -> State:
        """Step until the fit converges, the iterations run out or the last solver stalls."""
        task, problem, state = self.task, self.task.problem, self.state
        monitor = Monitor(state.theta, self._search.delta)
        goal = None  # the goal of the latest step, once the present solver has taken one
        monitor.watch(self._solver.patience, problem.passes)
        while True:
            # If the estimate meets `tol` but the bound doesn't, try for a tighter bound.
            if state.settled and state.estimated_excess <= task.options.tol < state.excess:
                state = self._judge(self._solver.certify(state, task.goal(state.delta, state)))
            history.add(state, state.converged)
            if state.converged:
                break
            stalled = monitor.is_stalled(state, goal, problem.passes)
            iterations_left = task.options.max_iter - history.iterations
            if iterations_left <= 0 or (stalled and not self.successors):
                # Give up, and return the best point with the tightest bound that can be found.
                theta, delta, _ = monitor.best
                goal = task.goal(delta, state)
                last = self._solver.give_up(state, goal)
                state = self._judge(last or measure(task, theta, goal, thorough=True))
                history.add(state, True)
                break
            if stalled:
                goal = None
                state = self._hand_over(monitor.best, state)
                monitor.watch(self._solver.patience, problem.passes)
            else:
                goal, state = self._step(state, iterations_left)
        self.state = state._replace(
            solver=self._solver.name, n_iter=history.iterations, history=history.records
        )
        return self.state

    def _judge(self, state: State, apply_rule: bool = True) -> State:
        """Apply the scale rule to a state, and decide whether it has converged.

        Turn off `apply_rule` at a point whose residuals say nothing of the optimum's.
        """
        task = self.task
        if apply_rule or task.rule.fixed:
            state = task.rule.apply(task.problem, state._replace(unit=0.0), task.rtol)
        return judged(task, state)

    def _step(self, last: State, iterations_left: int) -> tuple[Goal, State]:
        """Move the threshold if it is off by over half its tolerance, and take a step."""
        task = self.task
        if task.rtol / 2 < last.delta_error < np.inf:
            self._search = task.rule.advance(task.problem, self._search, last)
        goal = task.goal(self._search.delta, last, iterations_left)
        state = self._solver.step(last, goal)
        if state.delta != self._search.delta:  # The solver has moved the threshold itself.
            self._search = self._search.restarted(state.delta)
        return goal, self._judge(state)

    def _hand_over(self, best: Guess, last: State) -> State:
        """Start the next solver at the best point so far."""
        self._solver = self.successors.pop(0)(self.task)
        self._search = self._search.restarted(best.delta)
        return self._judge(
            self._solver.start(best.theta, self.task.goal(best.delta, last), best.near)
        )
