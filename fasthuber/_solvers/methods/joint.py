"""Newton's method at one pass a step, for narrow data and a start near the optimum.

Each pass also shows how the optimum moves with the threshold, and the median residual with both.
So the scale rule can aim at the threshold that the next point will ask for, which makes this
Newton's method in the coefficients and the threshold together. There is no line search: where the
steps stop shrinking, it stalls, and `Newton` takes over. docs/derivations.md has the proof.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._data.blocks import State
from ..._data.design import TILE_ROWS, frozen
from ..._data.median import Histogram
from ..._kernels import sweep as kernels
from ..._kernels.jit import Array
from ..._kernels.panels import SPARE
from ..._kernels.sweep import GRADIENT, MEDIAN_SLOPE, THRESHOLD_SLOPE, Query
from ..._kernels.vectors import PANEL_COLUMNS, QUAD
from ..linalg.hessian import DiagonalHessian, FullHessian, Hessian
from ..linalg.matrix_free import WeightedRows
from ..linalg.subproblem import Solution, Subproblem
from ..linalg.system import Accuracy
from ..numerics import dot
from ..objective.objective import Objective, Surrogate
from ..objective.residuals import Point, Residuals, Totals
from .newton import CANCELLED
from .solver import Forecast, Request, Solver, Step

_MARGIN = 0.015  # of the threshold, by which core rows lie within it; it biases a step as much
_FIRST_WINDOW, _WINDOW = 0.12, 0.05  # about the median: several errors of a sample's, of a step's
_TRUST_RADIUS = 2.0  # thresholds, that a column's own step may move a typical row that has it
_PROGRESS = 0.5  # a step that leaves more of the best gap so far is a strike
_STRIKES, _MOST_STEPS = 3, 20
_NEAR = 1e-3  # of mean ψ²: a gap that rises above this calls for a line search
_FINER = 1e-3  # the subproblem's goal, over the fit's


class _Core(NamedTuple):
    h: Array  # 1 for the rows in the Gram matrix


def _sweep(block: Any, was: _Core | None, query: Query, centre: Array) -> Any:
    X, size = block.X, block.X.d + 1 + SPARE
    core, sizes = np.empty(X.n, np.uint8), Histogram.empty(query.low, query.high)
    gram, products = np.zeros((size, size)), np.zeros((size, QUAD))
    out = kernels.Sums(gram, products, np.zeros(4), sizes.bins, np.zeros(X.d))
    floats, numbers = np.empty((2, TILE_ROWS)), np.empty((2, TILE_ROWS), np.int64)
    work = kernels.Scratch(floats[0], numbers[0], numbers[1], floats[1])
    before = np.zeros(X.n, np.uint8) if was is None else was.h
    query = query._replace(theta=query.theta.copy())  # writable, as the compiled fit's is
    tile = X.tile(centre)
    kernels.sweep(X.rows, block.y, block.weights, frozen(before), core, query, tile, work, out)
    gram, products = X.complete(tile, gram)[:-SPARE, :-SPARE], products[:-SPARE, :PANEL_COLUMNS]
    return (gram, products, out.totals, sizes, _Largest(out.extents)), _Core(core)


class _Largest(NamedTuple):
    values: Array

    def __add__(self, other: Any) -> Any:
        return _Largest(np.maximum(self.values, other.values))


class _Pass(NamedTuple):
    """What one pass found."""

    delta: float
    point: Point
    hessian: Hessian  # of the core rows
    products: Array  # see `sweep.Sums`; for columns that aren't centred
    near_median: float  # the weight in the window


class JointNewton(Solver):
    name = "newton"

    def start(self, theta: Array, request: Request, near: bool) -> Step:
        self._core: State | None = None
        self._subproblem: Subproblem | None = None
        self._gram: Any = 0.0
        self._peak: Any = 0.0
        self._last = self._read(theta, request, _FIRST_WINDOW)
        return self.resume(Step(request.objective, self._last.point), request)

    def resume(self, step: Step, request: Request) -> Step:
        self._best, self._strikes, self._steps = np.inf, 0, 0
        return self._assess(request)

    def step(self, request: Request) -> Step:
        theta = self._last.point.theta
        if request.objective.penalty != self._posed.system.penalty:
            self._pose(request.objective)
        self._steps += 1
        window = _FIRST_WINDOW if self._steps == 1 else _WINDOW
        self._last = self._read(theta + self._solve(request).move, request, window)
        return self._assess(request)._replace(iterations=1)

    def _read(self, theta: Array, request: Request, window: float) -> _Pass:
        problem, centre, objective = self.problem, self.problem.centre, request.objective
        guess, first = request.guess or np.nan, self._core is None  # no size is near NaN
        level = float(theta[-1] + dot(centre, theta[:-1]))
        loss, low, high = objective.loss, guess * (1 - window), guess * (1 + window)
        query = Query(
            np.append(theta[:-1], 0.0), level, loss, loss.scaled(1 - _MARGIN), low, high, first
        )
        (gram, products, totals, sizes, extents), self._core = problem.scan_map(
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
        residuals = Residuals(problem, theta, sizes if request.guess else None)
        point = Point(theta, Totals(*totals.tolist()), residuals)
        self._gram[-1, -1] = max(self._gram[-1, -1], 1 / problem.weight / problem.shape.n)
        return _Pass(
            objective.delta, point, rows.hessian(FullHessian, self._gram), products, sizes.inside
        )

    def _pose(self, objective: Objective) -> bool:
        """Set up the subproblem. Returns whether it is undamped.

        A rare column may have next to no core rows, and a gradient that would throw it far.
        """
        problem, hessian, w = self.problem, self._last.hessian, self._last.point.theta[:-1]
        gradient, penalty = self._last.products[:, GRADIENT], objective.penalty
        reduced = gradient[:-1] - hessian.mean * gradient[-1] * problem.fit_intercept
        slope = np.where(w == 0, penalty.violation(reduced), np.abs(reduced + penalty.gradient(w)))
        typical = self._extents.copy()
        typical[problem.common] = np.where(
            problem.deviations > 0, problem.deviations, typical[problem.common]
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

    def _solve(self, request: Request) -> Solution:
        """For the request's threshold, as if no row changed sides."""
        last = self._last
        rise = request.objective.delta / last.delta - 1
        gradient = last.products[:, GRADIENT] + rise * last.products[:, THRESHOLD_SLOPE]
        size = last.point.totals.squares**0.5
        goal = _FINER * (request.goal or self.settings.tol * size**2 / 2)
        return self._posed.solve(last.point.theta, gradient, size, Accuracy(goal))

    def _assess(self, request: Request) -> Step:
        last, objective = self._last, request.objective
        theta, undamped = last.point.theta, self._pose(objective)
        move, _, dual = self._solve(request)
        squares = dot(move[:-1], self._posed.system.matvec(move[:-1]))
        squares += last.hessian.total * (move[-1] + dot(self._posed.hessian.mean, move[:-1])) ** 2
        gap = dual.gap(objective.penalty, theta[:-1], squares / 2)
        farthest = dot(np.abs(move[:-1]), self._extents)
        farthest += abs(move[-1] + dot(self.problem.centre, move[:-1]))
        same = objective.delta == last.delta and not theta[:-1][~self._posed.system.usable].any()
        proved = undamped and same and farthest <= _MARGIN * last.delta
        proved = proved and not self._posed.system.unresolved
        estimate = min(gap, squares) if squares else gap
        self._strikes += estimate > max(_PROGRESS * self._best, request.goal * _FINER)
        overshot = not estimate <= max(self._best, _NEAR * last.point.totals.squares)
        stalled = overshot or self._strikes >= _STRIKES or self._steps >= _MOST_STEPS
        self._best = min(self._best, estimate)
        model = Surrogate(theta, last.products[:, GRADIENT], last.hessian)
        forecast = self._forecast(move) if last.near_median else None
        bound = gap if proved else np.inf
        return Step(objective, last.point, 0, estimate, bound, stalled, False, model, forecast)

    def _forecast(self, move: Array) -> Forecast:
        last = self._last
        per_delta = last.products[:, THRESHOLD_SLOPE] / last.delta
        response = self._posed.response((last.point.theta + move)[:-1], per_delta)
        median_slope = last.products[:, MEDIAN_SLOPE] / last.near_median
        return Forecast(dot(median_slope, move), dot(median_slope, response))
