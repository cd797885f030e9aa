"""Fit Huber's loss by Newton's method at one pass a step, from a start near the optimum.

This serves data with few enough columns for a Gram matrix. The Hessian is the Gram matrix of the
"core": the rows whose residuals lie within the threshold by a margin. If a step moves no residual
by more than that margin, they all stay inliers, and the step gives a bound on the duality gap.

Each pass also shows how the optimum moves with the threshold, and the median residual with both. So
a step can aim at the threshold that the next point will ask for, which makes this Newton's method
in the coefficients and the threshold together. There is no line search. Where the steps stop
shrinking or the core can give no bound, it fails, and `Newton` takes over. docs/derivations.md has
the proof.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._data.blocks import Block, RowState
from ..._kernels.arrays import Array, dot
from ..._kernels.operands import GRADIENT, MEDIAN_SLOPE, THRESHOLD_SLOPE, SweepQuery
from ..._linalg.hessian import DiagonalHessian, FullHessian, Hessian
from ..._linalg.matrix_free import WeightedRows
from ..._linalg.subproblem import NO_HINTS, Solution, Subproblem
from ..._linalg.system import Accuracy
from ..monitor import Patience
from ..objective import Objective, Surrogate
from ..point import Point
from ..state import State
from ..task import Goal, Task
from .newton import CANCELLED
from .solver import Solver

# Core rows lie within the threshold by this share of it. That biases a step by as much.
_CORE_MARGIN = 0.015
# The median absolute residual is expected within these shares of its guess. The first covers
# several errors of a sample's fit, and the second several errors of a step.
_FIRST_MEDIAN_WINDOW, _MEDIAN_WINDOW = 0.12, 0.05
# One coefficient's step may move a typical row that stores its column by this many thresholds. The
# limit doubles with each step.
_TRUST_RADIUS = 2.0
_OVERSHOT_GAP = 1e-3  # A gap that rises above this share of the mean ψ² calls for a line search.
# Near the optimum, a step that is not below this share of the last shows a cycle: some rows that
# decide a rare column keep entering and leaving the core.
_CYCLING_STEP_SHARE = 0.5
_SUBPROBLEM_GAP_SHARE = 1e-3  # The subproblem is solved to this share of the fit's own goal.
# Newton's change of the threshold is kept between these multiples of the plain rule's change. One
# step also divides the threshold by at most `_MOST_GAIN`.
_LEAST_GAIN, _MOST_GAIN = 0.3, 3.0


class _Core(NamedTuple):
    h: Array  # 1 for the rows in the Gram matrix


def _sweep(block: Block, last_core: _Core | None, query: SweepQuery, centre: Array) -> Any:
    """Read a block once, for all the sums of `SweepSums` and its new core rows."""
    was_core = np.zeros(block.X.n, np.uint8) if last_core is None else last_core.h
    sums = block.kernels.sweep(block.X, block.y, block.weights, centre, was_core, query)
    return (*sums[:5], _Largest(sums.extents)), _Core(sums.core)


class _Largest(NamedTuple):
    """Adding two of these takes their maximum, so a sum over blocks finds the largest values."""

    values: Array

    def __add__(self, other: Any) -> Any:
        return _Largest(np.maximum(self.values, other.values))


class _Pass(NamedTuple):
    """What one pass found."""

    delta: float
    point: Point
    hessian: Hessian  # the Hessian of the core rows
    # The uncentred columns' products with ψ (`GRADIENT`), with the outliers' ψ (`THRESHOLD_SLOPE`)
    # and with the signs of the residuals near the median (`MEDIAN_SLOPE`). ψ is the loss's slope.
    products: Array
    near_median: float  # the weight of the rows whose `|r|` lies in the window about the median


class JointNewton(Solver):
    name = "newton"
    patience = Patience(trial=3, budget=8)  # `Newton` takes about that many passes.

    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        self._core: RowState | None = None
        self._hints = NO_HINTS
        self._gram: Any = 0.0  # a running sum, to which each pass adds the core's change
        self._peak: Any = 0.0  # the largest that its diagonal has been
        self._last = self._read(theta, goal, _FIRST_MEDIAN_WINDOW)
        return self.resume(self.task, State(goal.objective, self._last.point), goal)

    def resume(self, task: Task, last: State, goal: Goal) -> State:
        self.task, self._steps = task, 0
        self._least_estimate = self._last_change = np.inf
        return self._assess(goal)

    def step(self, last: State, goal: Goal) -> State:
        if goal.objective.penalty != self._posed.system.penalty:
            self._pose(goal.objective)
        if self.task.rule.ratio and self._last.near_median and not last.at_floor:
            goal = self.task.goal(self._next_threshold(last, self.task.rule.ratio), last)
        self._steps += 1
        window = _FIRST_MEDIAN_WINDOW if self._steps == 1 else _MEDIAN_WINDOW
        self._last = self._read(self._last.point.theta + self._solve(goal).move, goal, window)
        return self._assess(goal)._replace(iterations=1)

    def certify(self, state: State, goal: Goal) -> State:
        """Fail if further steps would bring no proof: they cycle, or a column has no core rows."""
        return state._replace(failed=state.failed or self._cannot_prove)

    def _read(self, theta: Array, goal: Goal, window: float) -> _Pass:
        """Make one pass at `theta`, and update the core's Gram matrix."""
        problem, centre, objective = self.problem, self.problem.centre, goal.objective
        is_first = self._core is None
        guess = goal.expected_median or np.nan  # NaN makes a window that holds no residual.
        low, high = guess * (1 - window), guess * (1 + window)
        fit_at_centre = float(theta[-1] + dot(centre, theta[:-1]))
        loss = objective.loss
        core_loss = loss.scaled(1 - _CORE_MARGIN)
        query = SweepQuery(
            np.append(theta[:-1], 0.0), fit_at_centre, loss, core_loss, low, high, is_first
        )
        (gram_change, products, totals, near_median, abs_residuals, extents), self._core = (
            problem.scan_map(_sweep, query, centre, state=self._core)
        )
        if is_first:
            self._extents = extents.values  # each centred column's largest magnitude
            problem.blocks.check(self._extents + np.abs(centre))
        rows = WeightedRows(problem, self._core)
        self._gram = self._gram + gram_change
        if (self._gram.diagonal() < CANCELLED * self._peak).any():
            self._gram, self._peak = rows.sums(FullHessian), 0.0
        self._peak = np.maximum(self._peak, self._gram.diagonal())
        products[:-1] += centre[:, None] * products[-1]  # This undoes the centring.
        point = Point(problem, theta, totals, abs_residuals if goal.expected_median else None)
        # The last entry is the core's total weight, which is kept positive even with no core.
        self._gram[-1, -1] = max(self._gram[-1, -1], 1 / problem.weight / problem.shape.n)
        return _Pass(
            objective.delta, point, rows.hessian(FullHessian, self._gram), products, near_median
        )

    def _pose(self, objective: Objective) -> bool:
        """Set up the quadratic subproblem of the next step, and return whether it is undamped.

        A rare column may have next to no core rows, and a gradient that would throw it far. Damping
        adds enough to the Hessian's diagonal to keep its step within the trust radius.
        """
        problem, hessian, penalty = self.problem, self._last.hessian, objective.penalty
        w = self._last.point.theta[:-1]
        gradient = self._last.products[:, GRADIENT]
        centred_gradient = gradient[:-1] - hessian.mean * (
            gradient[-1] if problem.fit_intercept else 0.0
        )
        slope = np.where(
            w == 0,
            penalty.violation(centred_gradient),
            np.abs(centred_gradient + penalty.gradient(w)),
        )
        typical_values = self._extents.copy()
        typical_values[problem.dense_columns] = np.where(
            problem.column_deviations > 0,
            problem.column_deviations,
            typical_values[problem.dense_columns],
        )
        radius = _TRUST_RADIUS * 2**self._steps * objective.delta
        # A column's step, slope / curvature, moves a row by that times its typical value.
        missing_curvature = slope * typical_values / radius - hessian.diagonal - penalty.curvature
        missing_curvature[problem.pinned] = 0.0
        coreless = (self._extents > 0) & ~hessian.varies
        if coreless.any():  # A column that varies only in rows without weight needs no damping.
            coreless &= problem.column_moments[:-1].any(axis=1)
        damping = np.maximum(missing_curvature, coreless * self._extents**2 / problem.shape.n)
        if damping.any():
            hessian += DiagonalHessian(0.0, hessian.mean, damping)
        self._posed = Subproblem(problem, hessian, penalty, self._hints)
        self._hints = self._posed.hints()
        return not damping.any()

    def _solve(self, goal: Goal) -> Solution:
        """Find the step for the goal's threshold, as if no row changed sides."""
        last = self._last
        rise = goal.objective.delta / last.delta - 1
        gradient = last.products[:, GRADIENT] + rise * last.products[:, THRESHOLD_SLOPE]
        psi_rms = last.point.squares**0.5
        gap = _SUBPROBLEM_GAP_SHARE * (goal.gap or self.options.tol * psi_rms**2 / 2)
        return self._posed.solve(last.point.theta, gradient, psi_rms, Accuracy(gap))

    def _assess(self, goal: Goal) -> State:
        """Solve for the next step without taking it, and from that bound the last point's gap."""
        last, objective = self._last, goal.objective
        theta = last.point.theta
        undamped = self._pose(objective)
        move, _, dual = self._solve(goal)
        # This is the weighted sum of the squared changes of the core's residuals.
        core_squares = dot(move[:-1], self._posed.system.matvec(move[:-1]))
        core_squares += (
            last.hessian.total * (move[-1] + dot(self._posed.hessian.mean, move[:-1])) ** 2
        )
        gap = dual.gap(objective.penalty, theta[:-1], core_squares / 2)
        # The gap is a bound only if no residual can change by enough to leave the inliers.
        largest_change = dot(np.abs(move[:-1]), self._extents)
        largest_change += abs(move[-1] + dot(self.problem.centre, move[:-1]))
        is_near = objective.delta == last.delta and largest_change <= _CORE_MARGIN * last.delta
        system = self._posed.system
        is_exact_model = undamped and not system.unresolved and not theta[:-1][~system.usable].any()
        proved = is_near and is_exact_model
        # More steps can bring a proof only by becoming short enough. They don't mend the model.
        is_shrinking = largest_change < _CYCLING_STEP_SHARE * self._last_change
        self._cannot_prove = not proved and (is_near or not is_shrinking)
        self._last_change = largest_change
        estimate = min(gap, core_squares) if core_squares else gap
        overshot = not estimate <= max(self._least_estimate, _OVERSHOT_GAP * last.point.squares)
        self._least_estimate = min(self._least_estimate, estimate)
        self._move = move
        model = Surrogate(theta, last.products[:, GRADIENT], last.hessian)
        bound = gap if proved else np.inf
        return State(objective, last.point, 0, estimate, bound, failed=overshot, model=model)

    def _next_threshold(self, state: State, ratio: float) -> float:
        """Take Newton's step for the threshold, towards `ratio` times the next median `|r|`."""
        last, delta = self._last, state.delta
        gradient_per_delta = last.products[:, THRESHOLD_SLOPE] / delta
        move_per_delta = self._posed.response((state.theta + self._move)[:-1], gradient_per_delta)
        wanted_per_move = ratio * last.products[:, MEDIAN_SLOPE] / last.near_median
        shortfall = state.wanted + dot(wanted_per_move, self._move) - delta
        steepness = 1 - dot(wanted_per_move, move_per_delta)
        gain = 1 / min(max(steepness, 1 / _MOST_GAIN), 1 / _LEAST_GAIN)
        return max(delta + gain * shortfall, delta / _MOST_GAIN)
