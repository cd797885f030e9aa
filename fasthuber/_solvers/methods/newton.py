"""Minimise any loss and penalty by a primal-dual semismooth Newton method.

`r` is the residuals, ψ the derivative of the loss, and `h` each row's curvature in Newton's model.
A step takes two passes: one for the gradient and the Hessian, and one for the change `q` of the
residuals along the step. Only rows whose `h` changed are added to the Hessian again. The step also
predicts dual values `ψ(r) + h·q`, which balance the penalty. Their duality gap bounds how far the
objective is above its minimum.

The Hessian's "form" is its class. `FullHessian` stores the Gram matrix, and the others store less.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._data.blocks import Block, RowState
from ..._kernels.arrays import Array
from ..._kernels.loss import Loss
from ..._kernels.operands import Line
from ..._linalg.gap import term_size
from ..._linalg.hessian import DiagonalHessian, FullHessian, Hessian
from ..._linalg.matrix_free import WeightedRows
from ..._linalg.numerics import ROUNDING
from ..._linalg.subproblem import NO_HINTS, Solution, Subproblem, first_form, gram_cost
from ..._linalg.system import Accuracy
from ..monitor import Patience
from ..objective import Objective, Surrogate
from ..point import Point, evaluate
from ..state import State
from ..task import Goal, Task
from .line_search import Trial, search, try_length
from .solver import Solver

# A running sum that has fallen to this share of its peak has lost four digits, and is summed
# afresh.
CANCELLED = 1e-4
# Scaling the previous threshold by this factor makes the first step one of iteratively reweighted
# least squares (IRLS), which suits a start far from the optimum.
_IRLS_SCALING = 1e100
# The Newton system is solved exactly once the predicted decrease is under this many target gaps.
_NEARLY_DONE = 10
# Rounding may move the residuals by this share of the error that the goal allows them.
_HARMLESS_DRIFT = 1e-3
# Once conjugate gradients have cost as much as this many Gram matrices, one is built.
_GRAM_AFTER = 2
# A thorough `measure` bounds a point's gap at most this many times. Each check improves the dual
# values.
_CHECKS = 3


class _Rows(NamedTuple):
    """The residuals are `r + t · q` on `lines`, after a step under `loss`.

    The blocks apply that step at the start of the next pass.
    """

    lines: RowState
    t: float
    loss: Loss


def _advance(
    block: Block,
    line: Line,
    t: float,
    old_loss: Loss,
    loss: Loss,
    form: Any,
    centre: Array,
    afresh: bool,
) -> Any:
    """Take the last step, and return the gradient and the Hessian's sums, or their change."""
    r, h, slopes = block.kernels.reweigh(loss, old_loss, block.weights, line, t)
    sums = form.sums(block.X, centre, block.weights * (h if afresh else h - line.h))
    return (block.X.rmatvec(slopes), sums), _Linearised(r, h)


def _try_step(
    block: Block, rows: Any, move: Array, t: float, loss: Loss, expected_median: float | None
) -> Any:
    """Compute the residuals' change along `move`, and try the step at the length `t`."""
    line = Line(rows.r, block.X.matvec(move[:-1], move[-1]), rows.h)
    return try_length(block, line, t, loss, expected_median), line


class _Linearised(NamedTuple):
    """A block's residuals `r` and its rows' curvatures `h`, at the start of a step."""

    r: Array
    h: Array


class _Direction(NamedTuple):
    hessian: Hessian
    solution: Solution
    lines: RowState
    trial: Trial
    unresolved: bool  # see `System`; if so, the step gives no bound on the gap


class Newton(Solver):
    name = "newton"
    patience = Patience(passes=5000)
    _rows: _Rows

    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        self.problem.blocks.check()
        self._form = first_form(self.problem.shape, goal.objective.penalty)
        for earlier in self.task.surrogates:  # A stream keeps the form that it can store.
            self._form = FullHessian if earlier.hessian.complete else DiagonalHessian
        self._hints = NO_HINTS
        self._cg_passes = 0.0  # the passes that iterative solves have taken
        point = self._restart(theta, goal)
        if not near:
            self._rows = self._rows._replace(loss=self._rows.loss.scaled(_IRLS_SCALING))
        return State(goal.objective, point)

    def _restart(self, theta: Array, goal: Goal) -> Point:
        """Compute the residuals afresh at `theta`, and forget all running sums."""
        point = evaluate(self.problem, theta, goal.objective.loss, goal.expected_median)
        self._theta = theta
        self._psi_rms = point.squares**0.5
        self._rows = _Rows(point.lines, 0.0, goal.objective.loss)
        self._sums: Array | None = None  # the running sums that make up the Hessian
        self._peak: Any = 0.0  # the largest that their diagonal has been
        self._drift = 0.0  # the rounding that the residuals have gathered
        self._compensation: Any = 0.0  # what rounding dropped from theta (Kahan summation)
        return point

    def step(self, last: State, goal: Goal) -> State:
        """Find Newton's direction, choose a length along it, and move there."""
        objective = goal.objective
        exact_below = _NEARLY_DONE * goal.gap if goal.final and self.options.certified else 0.0
        direction = self._find_direction(goal, 1.0, exact_below)
        solution, trial = direction.solution, direction.trial
        ray = objective.along(self._theta, solution.move)
        first_slope = solution.slope - objective.penalty.slope(ray.w, -ray.move)
        # Search for a length only if the direction descends and the full step misses the goal.
        bound = self._bound(objective, direction)
        if first_slope < 0 and bound > goal.gap:

            def attempt(t: float) -> Trial:
                arguments = t, objective.loss, goal.expected_median
                return Trial.of(t, self.problem.sum(try_length, *arguments, state=direction.lines))

            trial = search(trial, first_slope, ray, attempt, objective.loss.convex)
        if trial is not direction.trial:
            direction = direction._replace(trial=trial)
            bound = self._bound(objective, direction)
        decrease = -trial.difference - ray.difference(trial.t)
        state = self._state_at(objective, direction, self._take(trial.t * solution.move), bound)
        self._theta = state.theta
        self._psi_rms = state.point.squares**0.5
        self._rows = self._rows._replace(t=trial.t)
        if self._has_drifted(direction.hessian, solution.move, trial, goal.gap):
            state = state._replace(point=self._restart(self._theta, goal), bound=np.inf)
        # After more than half of Newton's step, less is likely to remain than the step gained.
        estimate = min(state.bound, decrease) if trial.t > 0.5 and decrease > 0 else state.bound
        return state._replace(iterations=1, estimate=estimate, decrease=decrease)

    def check(self, goal: Goal, exact_below: float = np.inf) -> State:
        """Bound the duality gap of the latest point, by a step that is not taken."""
        direction = self._find_direction(goal, 0.0, exact_below)
        bound = self._bound(goal.objective, direction)
        return self._state_at(goal.objective, direction, self._theta, bound)

    def _derivatives(self, objective: Objective) -> tuple[Array, Hessian, RowState]:
        """Return the gradient, the Hessian, and the rows' residuals and curvatures."""
        problem = self.problem
        lines, t, old_loss = self._rows
        if self._cg_passes > _GRAM_AFTER * gram_cost(problem.shape) and not self.task.surrogates:
            self._form = FullHessian
            self._sums, self._peak, self._cg_passes = None, 0.0, 0
        arguments = t, old_loss, objective.loss, self._form, problem.centre, self._sums is None
        (gradient, sums), row_state = problem.scan_map(_advance, *arguments, state=lines)
        rows = WeightedRows(problem, row_state)
        sums = sums if self._sums is None else sums + self._sums
        if (self._form.squares(sums) < CANCELLED * self._peak).any():
            sums, self._peak = rows.sums(self._form), 0.0
        self._sums = sums
        self._peak = np.maximum(self._peak, self._form.squares(sums))
        hessian = rows.hessian(self._form, sums)
        gradient, hessian = objective.with_surrogates(self._theta, gradient, hessian)
        return gradient, hessian, row_state

    def _find_direction(self, goal: Goal, t: float, exact_below: float) -> _Direction:
        """Solve for Newton's step, and try it at the length `t`.

        The solve is accurate if the predicted decrease is under `exact_below`, and rough otherwise.
        """
        problem, objective = self.problem, goal.objective
        gradient, hessian, row_state = self._derivatives(objective)
        passes_before = problem.passes
        subproblem = Subproblem(
            problem, hessian, objective.penalty, self._hints, self.options.certified
        )
        self._theta = subproblem.tidy(self._theta)
        solution = subproblem.solve(
            self._theta, gradient, self._psi_rms, Accuracy(goal.gap, exact_below)
        )
        self._hints = subproblem.hints()
        if not hessian.complete:
            self._cg_passes += problem.passes - passes_before
        arguments = solution.move, t, objective.loss, goal.expected_median
        sums, lines = problem.scan_map(_try_step, *arguments, state=row_state)
        self._rows = _Rows(lines, 0.0, objective.loss)
        return _Direction(hessian, solution, lines, Trial.of(t, sums), subproblem.system.unresolved)

    def _point_at(self, direction: _Direction, theta: Array) -> Point:
        totals, abs_residuals = direction.trial.summary
        return Point(self.problem, theta, totals, abs_residuals, direction.lines, direction.trial.t)

    def _bound(self, objective: Objective, direction: _Direction) -> float:
        """Return the duality gap at the point of the direction's trial."""
        if direction.unresolved:
            return np.inf
        (move, _, dual), t = direction.solution, direction.trial.t
        point = self._point_at(direction, self._theta + t * move)
        surrogates_gap = objective.along(self._theta, move).gap(t)
        return dual.gap(objective.penalty, point.theta[:-1], point.rows_gap + surrogates_gap)

    def _state_at(
        self, objective: Objective, direction: _Direction, theta: Array, bound: float
    ) -> State:
        """Return the state at `theta`, the point of the direction's trial."""
        gradient = np.append(direction.solution.dual.gradient, 0.0)
        model = Surrogate(theta, gradient, direction.hessian)
        return State(objective, self._point_at(direction, theta), 0, bound, bound, model=model)

    def _take(self, step: Array) -> Array:
        """Return theta plus `step`, by Kahan's compensated summation.

        The residuals take each step whole, so what rounding drops from theta is added to the next
        step. That correction never changes a coefficient's sign, nor moves one off zero.
        """
        old = self._theta
        step = step + self._compensation * (np.abs(old + step) > 2 * np.abs(self._compensation))
        self._compensation = step - ((old + step) - old)
        return old + step

    def _has_drifted(self, hessian: Hessian, move: Array, trial: Trial, target_gap: float) -> bool:
        """Add this step's rounding to the drift, and say whether the total now matters.

        The drift is how far the residuals, updated step by step, may be from those of theta.
        """
        travel = max(trial.travel, term_size(hessian.diagonal, move[:-1]) / hessian.total**0.5)
        usual_rounding = ROUNDING * term_size(hessian.diagonal, self._theta[:-1])
        usual_rounding = max(usual_rounding, self.problem.rounding(self._theta))
        self._drift += ROUNDING * trial.t * travel
        return self._drift > max(usual_rounding, _HARMLESS_DRIFT * target_gap**0.5)


def measure(task: Task, theta: Array, goal: Goal, thorough: bool = False) -> State:
    """Bound the duality gap of any point, with Newton's dual values, which beat ψ by far."""
    newton = Newton(task)
    newton.start(theta, goal, True)
    checks = [newton.check(goal)]
    while thorough and len(checks) < _CHECKS and checks[-1].bound > goal.gap:
        checks.append(newton.check(goal, 0.0))
    return min(checks, key=lambda check: check.bound)
