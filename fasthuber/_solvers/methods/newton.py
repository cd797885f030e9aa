"""A primal-dual semismooth Newton method, for any loss, penalty and width.

A step takes two passes: one for the gradient and the Hessian, and one for the change `q` of the
residuals along the step. Only rows whose curvature `h` changed are added to the Hessian again. The
step also predicts dual values `ψ(r) + h·q`, which balance the penalty, and so bound the excess.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._data.blocks import State
from ..._kernels import residuals as kernels
from ..._kernels.jit import Array
from ..._kernels.loss import Loss
from ..._kernels.residuals import Line
from ..linalg.hessian import FullHessian, Hessian, StoredHessian
from ..linalg.matrix_free import WeightedRows
from ..linalg.subproblem import Solution, Subproblem, first_form, gram_cost
from ..linalg.system import Accuracy
from ..numerics import ROUNDING
from ..objective.gap import term_size
from ..objective.objective import Objective, Surrogate
from ..objective.residuals import Point, as_point, derivatives, evaluate
from ..problem import Problem
from .line_search import Trial, search, try_length
from .solver import Request, Settings, Solver, Step

CANCELLED = 1e-4  # a sum that has fallen to this share of its peak has lost four digits
_COLD = 1e100  # a threshold this much larger makes every dual value look free: reweighting
_NEARLY_DONE = 10  # goals: a step that gains less is solved exactly, since it may be the last
_IDLE_GAIN, _IDLE_STEPS = 1e-4, 6  # so many steps that gain under this share of the goal: a stall
_HARMLESS_DRIFT = 1e-3  # of residuals, as a share of the error that the goal allows them
_GRAM_AFTER = 2  # conjugate gradients may cost this many Gram matrices before one is built
_CHECKS = 3  # of a point that is not moved; each improves the dual values


class _Rows(NamedTuple):
    """The blocks' state after a step, which they take with the next pass."""

    lines: State
    t: float
    loss: Loss


def _advance(block: Any, line: Line, rows: Any, loss: Loss, form: Any, centre: Array) -> Any:
    t, old, afresh = rows
    r, h = np.empty(block.X.n), np.empty(block.X.n)
    line = Line(line.r, *(np.array(part) if part.base is not None else part for part in line[1:]))
    kernels.reweigh(loss, old, line, t, r, h)
    gradient = block.X.rmatvec(block.weights * derivatives(loss, r))
    sums = form.sums(block.X, centre, block.weights * (h if afresh else h - line.h))
    return (gradient, sums), _Linearised(r, h)


def _try_step(block: Any, rows: Any, move: Array, t: float, loss: Loss, guess: Any) -> Any:
    line = Line(rows.r, block.X.matvec(move[:-1], move[-1]), rows.h)
    return try_length(block, line, t, loss, guess), line


class _Linearised(NamedTuple):
    r: Array
    h: Array


class _Direction(NamedTuple):
    hessian: Hessian
    solution: Solution
    lines: State
    trial: Trial


class Newton(Solver):
    name = "newton"
    patience = 5000
    _rows: _Rows

    def __init__(
        self, problem: Problem, settings: Settings, form: type[StoredHessian] | None = None
    ) -> None:
        """The Hessian's stored `form` is chosen by its cost, unless it is given."""
        super().__init__(problem, settings)
        self._given_form = form

    def start(self, theta: Array, request: Request, near: bool) -> Step:
        self.problem.blocks.check()
        self._form = self._given_form or first_form(self.problem.shape, request.objective.penalty)
        self._subproblem: Subproblem | None = None
        self._products = self._idle = 0
        self._delta = request.objective.delta
        point = self._restart(theta, request)
        if not near:
            self._rows = self._rows._replace(loss=self._rows.loss.scaled(_COLD))
        return Step(request.objective, point)

    def _restart(self, theta: Array, request: Request) -> Point:
        point = evaluate(self.problem, theta, request.objective.loss, request.guess)[0]
        self._theta, self._size = theta, point.totals.squares**0.5
        self._rows = _Rows(point.residuals.lines, 0.0, request.objective.loss)
        self._sums: Array | None = None
        self._peak: Any = 0.0
        self._drift = 0.0  # the rounding that the residuals have gathered
        self._compensation: Any = 0.0  # Kahan's, for theta
        return point

    def step(self, request: Request) -> Step:
        objective, goal = request.objective, request.goal
        finish = _NEARLY_DONE * goal if request.final else 0.0
        direction = self._direct(request, 1.0, finish)
        solution, trial = direction.solution, direction.trial
        ray = objective.along(self._theta, solution.move)
        first = solution.slope - objective.penalty.slope(ray.w, -ray.move)
        if first < 0 and self._conclude(objective, direction, self._theta).bound > goal:

            def attempt(t: float) -> Trial:
                how = t, objective.loss, request.guess
                return Trial.of(t, self.problem.sum(try_length, *how, state=direction.lines))

            trial = search(trial, first, ray, attempt, objective.loss.convex)
        gain = -trial.difference - ray.difference(trial.t)
        step = self._conclude(
            objective, direction._replace(trial=trial), self._take(trial.t * solution.move)
        )
        self._theta, self._size = step.point.theta, step.point.totals.squares**0.5
        self._rows = self._rows._replace(t=trial.t)
        idle = request.final and gain <= _IDLE_GAIN * goal
        self._idle = (self._idle * (objective.delta == self._delta) + 1) * idle
        self._delta = objective.delta
        if self._has_drifted(direction.hessian, solution.move, trial, goal):
            step = step._replace(point=self._restart(self._theta, request), bound=np.inf)
        estimate = min(step.bound, gain) if trial.t > 0.5 and gain > 0 else step.bound
        stalled = self._idle > _IDLE_STEPS
        return step._replace(iterations=1, estimate=estimate, stalled=stalled, descended=True)

    def check(self, request: Request, finish: float = np.inf) -> Step:
        """Bound the excess of the latest point, by a step that is not taken."""
        return self._conclude(request.objective, self._direct(request, 0.0, finish), self._theta)

    def _measure(self, objective: Objective) -> tuple[Array, Hessian, State]:
        """The gradient and the Hessian, and the rows' residuals and curvatures."""
        problem, (lines, t, old) = self.problem, self._rows
        if self._products > _GRAM_AFTER * gram_cost(problem.shape) and not self._given_form:
            self._form, self._sums, self._peak, self._products = FullHessian, None, 0.0, 0
        how = (t, old, self._sums is None), objective.loss, self._form, problem.centre
        (gradient, sums), state = problem.scan_map(_advance, *how, state=lines)
        rows = WeightedRows(problem, state)
        sums = sums if self._sums is None else sums + self._sums
        if (self._form.squares(sums) < CANCELLED * self._peak).any():
            sums, self._peak = rows.sums(self._form), 0.0
        self._sums, self._peak = sums, np.maximum(self._peak, self._form.squares(sums))
        return *objective.with_surrogates(
            self._theta, gradient, rows.hessian(self._form, sums)
        ), state

    def _direct(self, request: Request, t: float, finish: float) -> _Direction:
        """Find the step, and try it at the length `t`."""
        problem, objective = self.problem, request.objective
        gradient, hessian, state = self._measure(objective)
        before = problem.passes
        subproblem = self._subproblem = Subproblem(
            problem, hessian, objective.penalty, self._subproblem
        )
        self._theta = subproblem.tidy(self._theta)
        solution = subproblem.solve(
            self._theta, gradient, self._size, Accuracy(request.goal, finish)
        )
        self._products += (problem.passes - before) * (not hessian.complete)
        how = solution.move, t, objective.loss, request.guess
        sums, lines = problem.scan_map(_try_step, *how, state=state)
        self._rows = _Rows(lines, 0.0, objective.loss)
        return _Direction(hessian, solution, lines, Trial.of(t, sums))

    def _conclude(self, objective: Objective, direction: _Direction, theta: Array) -> Step:
        """The step to `theta`, which is at the length of the direction's trial."""
        hessian, (move, _, dual), lines, trial = direction
        point, rows = as_point(self.problem, theta, trial.summary, lines, trial.t)
        ray = objective.along(self._theta, move)
        bound = dual.gap(objective.penalty, ray.w + trial.t * ray.move, rows + ray.gap(trial.t))
        if self._subproblem and self._subproblem.system.unresolved:
            bound = np.inf
        model = Surrogate(theta, np.append(dual.gradient, 0.0), hessian)
        return Step(objective, point, 0, bound, bound, model=model)

    def _take(self, step: Array) -> Array:
        """Residuals take steps whole, so what rounding drops from one is added to the next.

        It never changes a coefficient's sign, nor moves one off zero.
        """
        old = self._theta
        step = step + self._compensation * (np.abs(old + step) > 2 * np.abs(self._compensation))
        self._compensation = step - ((old + step) - old)
        return old + step

    def _has_drifted(self, hessian: Hessian, move: Array, trial: Trial, goal: float) -> bool:
        """Whether the residuals, updated step by step, may have left those of `theta`."""
        travel = max(trial.travel, term_size(hessian.diagonal, move[:-1]) / hessian.total**0.5)
        least = ROUNDING * term_size(hessian.diagonal, self._theta[:-1])
        least = max(least, self.problem.rounding(self._theta))
        self._drift += ROUNDING * trial.t * travel
        return self._drift > max(least, _HARMLESS_DRIFT * goal**0.5)


def measure(problem: Problem, theta: Array, request: Request, thorough: bool = False) -> Step:
    """Bound the excess of any point. Newton's dual values are far better than ψ."""
    newton = Newton(problem, Settings())
    newton.start(theta, request, True)
    checks = [newton.check(request)]
    while thorough and len(checks) < _CHECKS and checks[-1].bound > request.goal:
        checks.append(newton.check(request, 0.0))
    return min(checks, key=lambda check: check.bound)
