"""Newton's method at one pass a step, for narrow data and a start near the optimum.

Each pass also shows how the optimum moves with the threshold, and the median residual with both.
So a step can aim at the threshold that the next point will ask for, which makes this
Newton's method in the coefficients and the threshold together. There is no line search: where the
steps stop shrinking, it fails, and `Newton` takes over. docs/derivations.md has the proof.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._data.blocks import Block, RowState
from ..._kernels.arrays import Array, dot
from ..._kernels.operands import GRADIENT, MEDIAN_SLOPE, THRESHOLD_SLOPE, SweepQuery
from ..._linalg.hessian import DiagonalHessian, FullHessian, Hessian
from ..._linalg.matrix_free import WeightedRows
from ..._linalg.subproblem import Solution, Subproblem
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
# The median is expected within these shares of its guess: several errors of a sample's fit at
# first, and later of a step.
_FIRST_WINDOW, _WINDOW = 0.12, 0.05
# At first, a column's own step may move a typical row that has it by this many thresholds.
_TRUST_RADIUS = 2.0
_OVERSHOT_GAP = 1e-3  # A gap that rises above this share of the mean ψ² calls for a line search.
_FINER = 1e-3  # The subproblem is solved to this share of the fit's own goal.
_LEAST_GAIN, _MOST_GAIN = 0.3, 3.0  # They bound Newton's change of the threshold, over the rule's.


class _Core(NamedTuple):
    h: Array  # 1 for the rows in the Gram matrix


def _sweep(block: Block, was: _Core | None, query: SweepQuery, centre: Array) -> Any:
    was_core = np.zeros(block.X.n, np.uint8) if was is None else was.h
    sums = block.kernels.sweep(block.X, block.y, block.weights, centre, was_core, query)
    return (*sums[:5], _Largest(sums.extents)), _Core(sums.core)


class _Largest(NamedTuple):
    values: Array

    def __add__(self, other: Any) -> Any:
        return _Largest(np.maximum(self.values, other.values))


class _Pass(NamedTuple):
    """What one pass found."""

    delta: float
    point: Point
    hessian: Hessian  # the Hessian of the core rows
    products: Array  # see `SweepSums`; for columns that aren't centred
    near_median: float  # the weight in the window


class JointNewton(Solver):
    name = "newton"
    patience = Patience(trial=3, budget=8)  # `Newton` takes about that many passes.

    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        self._core: RowState | None = None
        self._subproblem: Subproblem | None = None
        self._gram: Any = 0.0
        self._peak: Any = 0.0
        self._last = self._read(theta, goal, _FIRST_WINDOW)
        return self.resume(self.task, State(goal.objective, self._last.point), goal)

    def resume(self, task: Task, last: State, goal: Goal) -> State:
        self.task, self._best, self._steps = task, np.inf, 0
        return self._assess(goal)

    def step(self, last: State, goal: Goal) -> State:
        if goal.objective.penalty != self._posed.system.penalty:
            self._pose(goal.objective)
        if self.task.rule.ratio and self._last.near_median and not last.at_floor:
            goal = self.task.goal(self._next_threshold(last, self.task.rule.ratio), last)
        self._steps += 1
        window = _FIRST_WINDOW if self._steps == 1 else _WINDOW
        self._last = self._read(self._last.point.theta + self._solve(goal).move, goal, window)
        return self._assess(goal)._replace(iterations=1)

    def _read(self, theta: Array, goal: Goal, window: float) -> _Pass:
        problem, centre, objective = self.problem, self.problem.centre, goal.objective
        guess, first = goal.expected_median or np.nan, self._core is None  # No size is near NaN.
        level = float(theta[-1] + dot(centre, theta[:-1]))
        loss, low, high = objective.loss, guess * (1 - window), guess * (1 + window)
        query = SweepQuery(
            np.append(theta[:-1], 0.0), level, loss, loss.scaled(1 - _CORE_MARGIN), low, high, first
        )
        (gram, products, totals, near_median, sizes, extents), self._core = problem.scan_map(
            _sweep, query, centre, state=self._core
        )
        if first:
            self._extents = extents.values
            problem.blocks.check(self._extents + np.abs(centre))
        rows, self._gram = WeightedRows(problem, self._core), self._gram + gram
        if (self._gram.diagonal() < CANCELLED * self._peak).any():
            self._gram, self._peak = rows.sums(FullHessian), 0.0
        self._peak = np.maximum(self._peak, self._gram.diagonal())
        products[:-1] += centre[:, None] * products[-1]
        point = Point(problem, theta, totals, sizes if goal.expected_median else None)
        self._gram[-1, -1] = max(self._gram[-1, -1], 1 / problem.weight / problem.shape.n)
        return _Pass(
            objective.delta, point, rows.hessian(FullHessian, self._gram), products, near_median
        )

    def _pose(self, objective: Objective) -> bool:
        """Set up the subproblem. Returns whether it is undamped.

        A rare column may have next to no core rows, and a gradient that would throw it far.
        """
        problem, hessian, w = self.problem, self._last.hessian, self._last.point.theta[:-1]
        gradient, penalty = self._last.products[:, GRADIENT], objective.penalty
        reduced = gradient[:-1] - hessian.mean * (gradient[-1] if problem.fit_intercept else 0.0)
        slope = np.where(w == 0, penalty.violation(reduced), np.abs(reduced + penalty.gradient(w)))
        typical = self._extents.copy()
        typical[problem.dense_columns] = np.where(
            problem.column_deviations > 0, problem.column_deviations, typical[problem.dense_columns]
        )
        radius = _TRUST_RADIUS * 2**self._steps * objective.delta
        lacking = slope * typical / radius - hessian.diagonal - penalty.curvature
        lacking[problem.pinned] = 0.0
        coreless = (self._extents > 0) & ~hessian.varies
        damping = np.maximum(lacking, coreless * self._extents**2 / problem.shape.n)
        if damping.any():
            hessian += DiagonalHessian(0.0, hessian.mean, damping)
        self._posed = self._subproblem = Subproblem(problem, hessian, penalty, self._subproblem)
        return not damping.any()

    def _solve(self, goal: Goal) -> Solution:
        """Find the step for the goal's threshold, as if no row changed sides."""
        last = self._last
        rise = goal.objective.delta / last.delta - 1
        gradient = last.products[:, GRADIENT] + rise * last.products[:, THRESHOLD_SLOPE]
        size = last.point.squares**0.5
        gap = _FINER * (goal.gap or self.options.tol * size**2 / 2)
        return self._posed.solve(last.point.theta, gradient, size, Accuracy(gap))

    def _assess(self, goal: Goal) -> State:
        last, objective = self._last, goal.objective
        theta, undamped = last.point.theta, self._pose(objective)
        move, _, dual = self._solve(goal)
        squares = dot(move[:-1], self._posed.system.matvec(move[:-1]))
        squares += last.hessian.total * (move[-1] + dot(self._posed.hessian.mean, move[:-1])) ** 2
        gap = dual.gap(objective.penalty, theta[:-1], squares / 2)
        farthest = dot(np.abs(move[:-1]), self._extents)
        farthest += abs(move[-1] + dot(self.problem.centre, move[:-1]))
        same = objective.delta == last.delta and not theta[:-1][~self._posed.system.usable].any()
        proved = undamped and same and farthest <= _CORE_MARGIN * last.delta
        proved = proved and not self._posed.system.unresolved
        estimate = min(gap, squares) if squares else gap
        overshot = not estimate <= max(self._best, _OVERSHOT_GAP * last.point.squares)
        self._best, self._move = min(self._best, estimate), move
        model = Surrogate(theta, last.products[:, GRADIENT], last.hessian)
        bound = gap if proved else np.inf
        return State(objective, last.point, 0, estimate, bound, failed=overshot, model=model)

    def _next_threshold(self, state: State, ratio: float) -> float:
        """Newton's step for the threshold, whose aim is `ratio` times the next median `|r|`."""
        last, delta = self._last, state.delta
        gradient_per_delta = last.products[:, THRESHOLD_SLOPE] / delta
        move_per_delta = self._posed.response((state.theta + self._move)[:-1], gradient_per_delta)
        wanted_per_move = ratio * last.products[:, MEDIAN_SLOPE] / last.near_median
        shortfall = state.wanted + dot(wanted_per_move, self._move) - delta
        steepness = 1 - dot(wanted_per_move, move_per_delta)
        gain = 1 / min(max(steepness, 1 / _MOST_GAIN), 1 / _LEAST_GAIN)
        return max(delta + gain * shortfall, delta / _MOST_GAIN)
