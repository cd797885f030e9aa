"""Minimise the objective by Newton's method.

`Newton` serves any loss, penalty and start. For Huber's loss, `JointNewton` is up to twice as quick
on tall data, and `fit_in_one_call` on small data. If they can't prove their result, `Newton` goes
on.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block, RowState
from .._data.problem import Problem
from .._kernels.arrays import ROUNDING, Array, dot
from .._kernels.loss import Loss
from .._kernels.operands import (
    GRADIENT,
    MEDIAN_SLOPE,
    THRESHOLD_SLOPE,
    Distribution,
    Line,
    LineSums,
    SweepQuery,
    SweepSums,
    Totals,
)
from .._kernels.small import SmallOptions
from .._linalg.direct import Accuracy
from .._linalg.hessian import (
    Curvatures,
    DiagonalHessian,
    FullHessian,
    Hessian,
    StoredHessian,
    WeightedRows,
)
from .._linalg.penalty import rows_gap, term_size
from .._linalg.subproblem import NO_HINTS, Solution, Subproblem, first_form, gram_cost
from .state import Objective, Point, Ray, State, Surrogate, block_totals, evaluate, stationary_line
from .task import Goal, Guess, Patience, Solver, Task

# The line search
# ---------------
# This is Newton's method in one variable, kept within a bracket. At the length `t` the residuals
# are `r + t · q`, so the search never reads X.

# This many trials can cross the range of a float in steps of `_MOST_GROWTH`, and then bisect.
_TRIALS = 60
# The search ends when this share of the first slope is left, as in the strong Wolfe condition.
_SLOPE_LEFT = 0.3
# A bracket narrower than this share of its lower end lies about a kink, so the search ends.
_NARROW = 0.05
# A trial that is too short is lengthened by a factor in this range.
_LEAST_GROWTH, _MOST_GROWTH = 1.2, 8.0
_BRACKET_MARGIN = 0.1  # A trial within this share of the bracket's ends would shrink it too slowly.
_RETREAT = 4.0  # A trial that is far too long is divided by this.


class Trial(NamedTuple):
    """What the residuals show at one length `t` of a step."""

    t: float
    line: LineSums
    totals: Totals
    abs_residuals: Distribution | None


TrialSums = tuple[LineSums, Totals, Distribution | None]


def _try_length(
    block: Block, line: Line, t: float, loss: Loss, expected_median: float | None
) -> TrialSums:
    """Return one block's sums for the `Trial` at the length `t`."""
    sums, r, duals = block.kernels.follow(loss, block.weights, line, t)
    return sums, *block_totals(block, r, duals, loss, expected_median)


def _line_search(
    trial: Trial, first_slope: float, ray: Ray, attempt: Callable[[float], Trial], convex: bool
) -> Trial:
    """Find a length at which the objective has fallen, and its slope at 0 has mostly gone.

    `trial` is the first length tried, `attempt` tries another, and `ray` is the rest of the
    objective. If no length is accepted, the result is the bracket's lower end, which may be 0.
    """
    low, high, longest = 0.0, np.inf, ray.penalty.longest(ray.w, ray.move)
    for _ in range(_TRIALS):
        t = trial.t
        slope = trial.line.slope + ray.slope(t)
        # Only the full step puts coefficients exactly at 0, so it may overshoot a little more.
        keeps_zeros = t == 1 and not ray.penalty.smooth and 0 <= slope <= -first_slope
        flat = abs(slope) <= -_SLOPE_LEFT * first_slope or high - low <= _NARROW * low
        fell = trial.line.difference + ray.difference(t) <= 0
        if fell and (flat or keeps_zeros):
            return trial
        # Narrow the bracket, and propose Newton's step for the length.
        low, high = (t, high) if slope < 0 and (fell or convex) else (low, t)
        curvature = trial.line.curvature + ray.curvature()
        t = t - slope / curvature if curvature > 0 else np.inf
        if high == np.inf:
            t = min(max(t, _LEAST_GROWTH * low), _MOST_GROWTH * low, longest)
            if t <= low:
                break
        elif not low + _BRACKET_MARGIN * (high - low) < t < high - _BRACKET_MARGIN * (high - low):
            t = (low * high) ** 0.5 if low else high / _RETREAT
        trial = attempt(t)
    return trial if trial.t == low else attempt(low)


# The general method
# ------------------
# This is a primal-dual semismooth Newton method. A step takes two passes: one for the gradient and
# the Hessian, and one for the change `q` of the residuals along the step. The step also predicts
# the dual values `ψ(r) + h·q`, which balance the penalty and so give a duality gap.

# A running sum that has fallen to this share of its peak has lost four digits, and is summed
# afresh.
_CANCELLED = 1e-4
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


class _RunningSums:
    """The sums that make up a Hessian. Each pass adds only the rows whose curvature changed."""

    def __init__(self, form: type[StoredHessian]) -> None:
        self.form, self.is_empty = form, True
        self._sums = self._peak = np.zeros(())  # `_peak` is the largest that the diagonal has been.

    def add(self, change: Array, rows: WeightedRows) -> Array:
        self._sums, self.is_empty = change if self.is_empty else self._sums + change, False
        if (self.form.squares(self._sums) < _CANCELLED * self._peak).any():
            self._sums, self._peak = rows.sums(self.form), np.zeros(())
        self._peak = np.maximum(self._peak, self.form.squares(self._sums))
        return self._sums


def _advance(
    block: Block,
    line: Line,
    t: float,
    old_loss: Loss,
    loss: Loss,
    form: type[StoredHessian],
    centre: Array,
    afresh: bool,
) -> tuple[tuple[Array, Array], Line]:
    """Take the last step, and return the gradient and the Hessian's sums, or their change."""
    r, h, slopes = block.kernels.reweigh(loss, old_loss, block.weights, line, t)
    sums = form.sums(block.X, centre, block.weights * (h if afresh else h - line.h))
    return (block.X.rmatvec(slopes), sums), stationary_line(r, h)


def _try_step(
    block: Block, rows: Line, move: Array, t: float, loss: Loss, expected_median: float | None
) -> tuple[TrialSums, Line]:
    """Compute the residuals' change along `move`, and try the step at the length `t`."""
    line = Line(rows.r, block.X.matvec(move[:-1], move[-1]), rows.h)
    return _try_length(block, line, t, loss, expected_median), line


class _Direction(NamedTuple):
    hessian: Hessian
    solution: Solution
    lines: RowState
    trial: Trial
    unresolved: bool  # see `System`; if so, the step gives no bound on the gap


class Newton(Solver):
    name = "newton"
    patience = Patience(passes=5000)
    _last_loss: Loss

    def start(self, theta: Array, goal: Goal, near: bool) -> State:
        self.problem.blocks.check()
        form = first_form(self.problem.shape, goal.objective.penalty)
        for earlier in self.task.surrogates:  # A stream keeps the form that it can store.
            form = FullHessian if earlier.hessian.complete else DiagonalHessian
        self._running = _RunningSums(form)
        self._hints = NO_HINTS
        self._cg_passes = 0.0  # the passes that iterative solves have taken
        point = self._restart(theta, goal)
        if not near:
            self._last_loss = self._last_loss.scaled(_IRLS_SCALING)
        return State(goal.objective, point)

    def _restart(self, theta: Array, goal: Goal) -> Point:
        """Compute the residuals afresh at `theta`, and forget all running sums."""
        point = evaluate(self.problem, theta, goal.objective.loss, goal.expected_median)
        self._theta = theta
        self._psi_rms = point.totals.squares**0.5
        # The residuals lie at the length `_t` on `_lines`, after a step under `_last_loss`. The
        # blocks apply that step at the start of the next pass.
        self._lines, self._t, self._last_loss = point.lines, 0.0, goal.objective.loss
        self._running = _RunningSums(self._running.form)
        self._drift = 0.0  # the rounding that the residuals have gathered
        self._compensation: Any = 0.0  # what rounding dropped from theta (Kahan summation)
        return point

    def step(self, last: State, goal: Goal) -> State:
        """Find Newton's direction, choose a length along it, and move there."""
        objective = goal.objective
        exact_below = _NEARLY_DONE * goal.gap if goal.final and self.task.certified else 0.0
        direction = self._find_direction(goal, 1.0, exact_below)
        solution, trial = direction.solution, direction.trial
        ray = objective.along(self._theta, solution.move)
        first_slope = solution.slope - objective.penalty.slope(ray.w, -ray.move)
        # Search for a length only if the direction descends and the full step misses the goal.
        bound = self._bound(objective, direction)
        if first_slope < 0 and bound > goal.gap:

            def attempt(t: float) -> Trial:
                arguments = t, objective.loss, goal.expected_median
                return Trial(t, *self.problem.sum(_try_length, direction.lines, *arguments))

            trial = _line_search(trial, first_slope, ray, attempt, objective.loss.convex)
        if trial is not direction.trial:
            direction = direction._replace(trial=trial)
            bound = self._bound(objective, direction)
        decrease = -trial.line.difference - ray.difference(trial.t)
        state = self._state_at(objective, direction, self._take(trial.t * solution.move), bound)
        self._theta = state.theta
        self._psi_rms = state.point.totals.squares**0.5
        self._t = trial.t
        if self._has_drifted(direction.hessian, solution.move, trial, goal.gap):
            state.point, state.bound = self._restart(self._theta, goal), np.inf
        # After more than half of Newton's step, less is likely to remain than the step gained.
        is_long = trial.t > 0.5 and decrease > 0
        state.estimate = min(state.bound, decrease) if is_long else state.bound
        state.iterations, state.decrease = 1, decrease
        return state

    def check(self, goal: Goal, exact_below: float = np.inf) -> State:
        """Bound the duality gap of the latest point, by a step that is not taken."""
        direction = self._find_direction(goal, 0.0, exact_below)
        bound = self._bound(goal.objective, direction)
        return self._state_at(goal.objective, direction, self._theta, bound)

    def _derivatives(self, objective: Objective) -> tuple[Array, Hessian, RowState]:
        """Return the gradient, the Hessian, and the rows' residuals and curvatures."""
        problem = self.problem
        if self._cg_passes > _GRAM_AFTER * gram_cost(problem.shape) and not self.task.surrogates:
            self._running, self._cg_passes = _RunningSums(FullHessian), 0
        form, afresh = self._running.form, self._running.is_empty
        arguments = self._t, self._last_loss, objective.loss, form, problem.centre, afresh
        (gradient, change), lines = problem.scan_map(_advance, self._lines, *arguments)
        rows = WeightedRows(problem, lines)
        hessian = rows.hessian(form, self._running.add(change, rows))
        return *objective.with_surrogates(self._theta, gradient, hessian), lines

    def _find_direction(self, goal: Goal, t: float, exact_below: float) -> _Direction:
        """Solve for Newton's step, and try it at the length `t`.

        The solve is accurate if the predicted decrease is under `exact_below`, and rough otherwise.
        """
        problem, objective = self.problem, goal.objective
        gradient, hessian, row_state = self._derivatives(objective)
        passes_before = problem.passes
        subproblem = Subproblem(
            problem, hessian, objective.penalty, self._hints, self.task.certified
        )
        self._theta = subproblem.tidy(self._theta)
        solution = subproblem.solve(
            self._theta, gradient, self._psi_rms, Accuracy(goal.gap, exact_below)
        )
        self._hints = subproblem.hints()
        if not hessian.complete:
            self._cg_passes += problem.passes - passes_before
        arguments = solution.move, t, objective.loss, goal.expected_median
        sums, lines = problem.scan_map(_try_step, row_state, *arguments)
        self._lines, self._t, self._last_loss = lines, 0.0, objective.loss
        return _Direction(hessian, solution, lines, Trial(t, *sums), subproblem.system.unresolved)

    def _point_at(self, direction: _Direction, theta: Array) -> Point:
        t, _, totals, abs_residuals = direction.trial
        return Point(self.problem, theta, totals, abs_residuals, direction.lines, t)

    def _bound(self, objective: Objective, direction: _Direction) -> float:
        """Return the duality gap at the point of the direction's trial."""
        if direction.unresolved:
            return np.inf
        (move, _, dual), t = direction.solution, direction.trial.t
        point = self._point_at(direction, self._theta + t * move)
        surrogates_gap = objective.along(self._theta, move).gap(t)
        return dual.gap(
            objective.penalty, point.theta[:-1], rows_gap(point.totals) + surrogates_gap
        )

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
        travel = max(trial.line.travel, term_size(hessian.diagonal, move[:-1]) / hessian.total**0.5)
        usual_rounding = ROUNDING * term_size(hessian.diagonal, self._theta[:-1])
        usual_rounding = max(usual_rounding, self.problem.rounding(self._theta))
        self._drift += ROUNDING * trial.t * travel
        return self._drift > max(usual_rounding, _HARMLESS_DRIFT * target_gap**0.5)


def measure(
    problem: Problem, task: Task, theta: Array, goal: Goal, thorough: bool = False
) -> State:
    """Bound the duality gap of any point, with Newton's dual values, which beat ψ by far."""
    newton = Newton(problem, task)
    newton.start(theta, goal, True)
    checks = [newton.check(goal)]
    while thorough and len(checks) < _CHECKS and checks[-1].bound > goal.gap:
        checks.append(newton.check(goal, 0.0))
    return min(checks, key=lambda check: check.bound)


# One pass a step
# ---------------
# This needs a start near the optimum, and few enough columns for a Gram matrix. The Hessian is the
# Gram matrix of the "core": the rows whose residuals lie within the threshold by a margin. If a
# step moves no residual by more than that margin, they all stay inliers, and the step gives a bound
# on the duality gap.
#
# Each pass also shows how the optimum moves with the threshold, and the median residual with both.
# So a step can aim at the threshold that the next point will ask for, which makes this Newton's
# method in the coefficients and the threshold together. There is no line search. Where the steps
# stop shrinking or the core can give no bound, it fails, and `Newton` takes over.
# docs/derivations.md has the proof.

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


def _sweep(
    block: Block, last_core: Curvatures | None, centre: Array, query: SweepQuery
) -> tuple[SweepSums, Curvatures]:
    """Read a block once. A core row has the curvature 1, and any other 0."""
    was_core = np.zeros(block.X.n, np.uint8) if last_core is None else last_core.h
    sums, core = block.kernels.sweep(block.X, block.y, block.weights, centre, was_core, query)
    return sums, Curvatures(core)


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
        self._running = _RunningSums(FullHessian)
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
        return replace(self._assess(goal), iterations=1)

    def certify(self, state: State, goal: Goal) -> None:
        """Fail if further steps would bring no proof: they cycle, or a column has no core rows."""
        state.failed |= self._cannot_prove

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
        sums, self._core = problem.scan_map(_sweep, self._core, centre, query)
        if is_first:
            self._extents = np.max(sums.extents, axis=0)  # each centred column's largest magnitude
            problem.note_extents(self._extents)
        rows = WeightedRows(problem, self._core)
        gram, products = self._running.add(sums.gram_change, rows), sums.products
        # The last entry is the core's total weight, which is kept positive even with no core.
        gram[-1, -1] = max(gram[-1, -1], 1 / problem.weight / problem.shape.n)
        products[:-1] += centre[:, None] * products[-1]  # This undoes the centring.
        abs_residuals = sums.abs_residuals if goal.expected_median else None
        point = Point(problem, theta, sums.totals, abs_residuals)
        hessian = rows.hessian(FullHessian, gram)
        return _Pass(objective.delta, point, hessian, products, sums.window_weight)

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
        psi_rms = last.point.totals.squares**0.5
        gap = _SUBPROBLEM_GAP_SHARE * (goal.gap or self.task.tol * psi_rms**2 / 2)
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
        overshot = not estimate <= max(
            self._least_estimate, _OVERSHOT_GAP * last.point.totals.squares
        )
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
        implied_per_move = ratio * last.products[:, MEDIAN_SLOPE] / last.near_median
        shortfall = state.implied_delta + dot(implied_per_move, self._move) - delta
        steepness = 1 - dot(implied_per_move, move_per_delta)
        gain = 1 / min(max(steepness, 1 / _MOST_GAIN), 1 / _LEAST_GAIN)
        return max(delta + gain * shortfall, delta / _MOST_GAIN)


# Rows that fit in the cache
# --------------------------
# On these, Python's calls would take most of the time, so one kernel does the whole fit.

# Data counts as small up to this many values, whose dense copy takes 8 MB.
MOST_SMALL_VALUES = 1 << 20
# The C library keeps freed memory of up to twice the largest block that it has seen. A block with
# room for NumPy's temporary vectors thus saves them page faults, which cost a third of a fit.
_SPARE_VECTORS = 20
_MOST_STEPS = 40  # This is a generous guard: a fit nearly always needs under 10 steps.
# People compare fits of up to this many rows with other programs', digit by digit. So those go on
# to the square of `tol`, which costs about one more step.
_COMPARED_ROWS = 2000
_COMPARED_TOL = 1e-16  # Rounding allows no smaller excess than this.


def small_options(task: Task, delta: float = 0.0) -> SmallOptions:
    first, ratio = task.rule.fixed or float(delta), task.rule.ratio or 0.0
    steps = min(task.max_iter, _MOST_STEPS)
    return SmallOptions(first, ratio, float(task.penalty.curvature), task.tol, task.rtol, steps)


def fit_in_one_call(problem: Problem, task: Task, start: Guess) -> State:
    """Run the kernel `fit_small`. The estimate is infinite if the threshold has collapsed."""
    theta, delta = start.theta, task.rule.first(problem, start.theta, start.delta)
    if task.certified and problem.count <= _COMPARED_ROWS:
        task = task._replace(tol=min(task.tol, max(task.tol**2, _COMPARED_TOL)))

    # The kernel takes centred targets, and the centred X, transposed, with the intercept's row.
    X, y, weights, _ = problem.local
    centre, offset = np.zeros(X.d), 0.0
    if problem.fit_intercept:
        centre, offset = problem.centre, problem.median_target
    columns = np.empty((X.d + 1 + _SPARE_VECTORS, X.n))[: X.d + 1]
    np.subtract(X.toarray().T, centre[:, None], out=columns[:-1])
    columns[-1] = problem.fit_intercept
    extents = np.maximum(columns[:-1].max(axis=1), -columns[:-1].min(axis=1))
    problem.note_extents(extents + np.abs(problem.centre - centre))
    shares = np.full(X.n, 1 / X.n) if weights is None else weights / problem.weight
    centred_theta = np.append(theta[:-1], theta[-1] - offset + dot(centre, theta[:-1]))
    kernels = problem.kernels
    fit = kernels.fit_small(columns, y - offset, shares, small_options(task, delta), centred_theta)
    problem.blocks.passes += fit.steps + 1

    # Undo the centring. A column that is all zeros once centred gets a coefficient of 0.
    if fit.steps:
        w = fit.theta[:-1] * (extents > 0)
        theta = np.append(w, fit.theta[-1] - dot(centre, w) + offset)
    objective = task.goal(fit.delta if fit.gap < np.inf else delta).objective
    totals, abs_residuals = kernels.evaluate(objective.loss, shares, fit.residuals, None)
    point = Point(problem, theta, totals, kernels.distribution(abs_residuals, shares, 0.0, np.inf))
    state = State(objective, point, fit.steps, fit.gap, fit.gap if fit.proved else np.inf)
    if fit.proved and problem.fit_intercept:
        gradient = fit.gradient + np.append(centre * fit.gradient[-1], 0.0)
        state.model = Surrogate(theta, gradient, FullHessian.of(fit.gram, centre))
    return state
