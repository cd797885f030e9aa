"""A primal-dual semismooth Newton method, in sequential passes over the row blocks.

A step takes two passes: one for the gradient and the curvature, and one for the change `q` of the
residuals along the step. Only rows whose curvature changed are added to the Gram matrix again, and
the line search reads the residuals alone. The step also predicts dual values `ψ(r) + h·q`, which
balance the penalty; the gap to them bounds the excess.
"""

from typing import Any

import numpy as np

from .._data.blocks import Block, add
from .._kernels import residuals
from .._kernels.jit import Array
from .curvature import Curvature, Moments, Past, diagonal_of, moments
from .penalty import Penalty, dot
from .problem import ROUNDING, Probe, Problem, State, as_probe, probe_block
from .quadratic import Quadratic
from .solver import Aim, Progress, Solver


def _advance(
    block: Block, state: State, t: float, old: float, delta: float, centre: Array, *how: bool
) -> tuple[Any, State]:
    (r, h, forces, bends), (full, afresh) = (np.empty(block.X.n) for _ in range(4)), how
    residuals.reweigh(state, t, old, delta, r, h)
    new = State(state.s, r, state.q, state.nu, h)
    total = residuals.weigh(new, delta, state.h, float(not afresh), forces, bends)
    gradient = np.append(block.X.pull_back(forces), total)
    return (gradient, moments(block.X, centre, bends, full)), new


def _rebuild(block: Block, state: State, centre: Array, full: bool) -> Moments:
    return moments(block.X, centre, state.s * state.h, full)


def _few_columns(block: Block, state: State, columns: Array, centre: Array) -> Moments:
    return moments(block.X.columns(columns), centre, state.s * state.h, True)


def _times(block: Block, state: State, theta: Array) -> Array:
    return block.X.gram_times(state.s * state.h, theta)


def _aim(block: Block, state: State, move: Array, t: float, delta: float, guess: Any) -> Any:
    q, nu = block.X.dot(move[:-1], move[-1]), np.empty(block.X.n)
    residuals.predict_duals(state.r, q, state.h, delta, nu)
    state = state._replace(q=q, nu=nu)
    return probe_block(block, state, t, delta, guess), state


class Newton(Solver):
    """The problem's residuals must be those of `theta`, at the threshold `delta`."""

    name = "newton"

    def __init__(
        self, problem: Problem, theta: Array, delta: float, full: bool, past: Past | None = None
    ) -> None:
        self.problem, self.theta, self._full, self._past = problem, theta, full, past
        self._delta, self._t = delta, 0.0  # of the last step, which the blocks have yet to take
        self._sums: Moments | None = None
        self._peak: Any = 0.0
        self._drift = problem.rounding(theta)  # the error that residuals have gathered
        self._dropped: Any = 0.0  # of the last step, in rounding `theta`
        self._idle = 0

    def step(self, aim: Aim, most: int = 1) -> Progress:
        self._idle *= aim.delta == self._delta
        probe = self._search(aim, self._direct(aim, 1.0))
        gain, bound = -self._rise(aim, probe), self._bound(aim, probe)
        self._take(probe.t * self._move)
        self._t, self.iterations = probe.t, self.iterations + 1
        travel = max(probe.travel, self._size(self._move) / self._curvature.total**0.5)
        self._drift += ROUNDING * probe.t * travel
        self._idle = self._idle + 1 if aim.final and gain <= 1e-4 * aim.goal else 0
        self.stuck = self._idle > 6
        least = max(self.problem.rounding(self.theta), ROUNDING * self._size(self.theta))
        if self._drift > max(2 * least, 1e-3 * aim.goal**0.5):
            probe, bound = self.problem.move_to(self.theta, aim.delta, aim.guess), np.inf
            self._t = self._drift = self._dropped = 0.0
        self._drift = max(self._drift, least)
        return Progress(probe, min(bound, gain) if probe.t > 0.5 and gain > 0 else bound, bound)

    def check(self, aim: Aim, finish: float = np.inf) -> Progress:
        """Bound the excess of `theta` without moving."""
        probe = self._direct(aim, 0.0, finish)
        bound = self._bound(aim, probe)
        return Progress(probe, bound, bound)

    def leap(self, aim: Aim) -> Probe | None:
        """Go to the last model's minimum under a new penalty, which spares the gradient's pass."""
        if not self._full:
            return None
        curvature = self._curvature
        if not self.problem.fit_intercept:
            curvature = curvature.about_origin()
        model = Quadratic(curvature, self._product, None, aim.penalty, aim.goal)
        move = model.solve(self.theta[:-1], self._pull, 0.0)[0]
        move = np.append(move, -dot(curvature.mean, move))
        if dot(move, curvature.times(move)) < 30 * aim.goal:
            return None
        self.theta, self._t, self.passes = self.theta + move, 0.0, self.passes + 1
        self._dropped = 0.0
        return self.problem.move_to(self.theta, self._delta, aim.guess)

    def past(self, penalty: Penalty, probe: Probe) -> Past:
        gradient = np.append(-self._pull, 0.0)
        return Past(self.theta, gradient, self._curvature)

    def _take(self, step: Array) -> None:
        """Residuals take steps whole, so what rounding drops from one is added to the next.

        It never changes a coefficient's sign, nor moves one off zero.
        """
        old = self.theta
        step = step + self._dropped * (np.abs(old + step) > 2 * np.abs(self._dropped))
        self.theta = old + step
        self._dropped = step - (self.theta - old)

    def _measure(self, delta: float) -> tuple[Array, Curvature]:
        """The gradient and the curvature of the loss at `theta`."""
        problem, afresh = self.problem, self._sums is None
        gradient, change = problem.blocks.update(
            _advance, self._t, self._delta, delta, problem.centre, self._full, afresh
        )
        sums = add(self._sums, change)
        self._t, self._delta, self.passes = 0.0, delta, self.passes + 1
        sizes = np.append(diagonal_of(sums[2]), sums[0])
        if (sizes < 1e-4 * self._peak).any():  # subtraction has eaten four digits
            sums = problem.blocks.sum(_rebuild, problem.centre, self._full)
            sizes, self._peak = np.append(diagonal_of(sums[2]), sums[0]), 0.0
            self.passes += 1
        self._sums, self._peak = sums, np.maximum(self._peak, sizes)
        curvature = Curvature.of(sums, problem.centre)
        if self._past:
            return gradient + self._past.gradient_at(self.theta), curvature + self._past.curvature
        return gradient, curvature

    def _product(self, theta: Array) -> Array:
        self.passes += 1
        product = self.problem.blocks.sum(_times, theta)
        return product + self._past.curvature.times(theta) if self._past else product

    def _gram(self, columns: Array) -> Curvature:
        self.passes += 1
        centre = self.problem.centre[columns]
        few = Curvature.of(self.problem.blocks.sum(_few_columns, columns, centre), centre)
        return few if self.problem.fit_intercept else few.about_origin()

    def _direct(self, aim: Aim, t: float, finish: float | None = None) -> Probe:
        """Find the step, and probe it at the length `t`."""
        gradient, curvature = self._measure(aim.delta)
        self._curvature = curvature
        if not self.problem.fit_intercept:
            gradient[-1], curvature = 0.0, curvature.about_origin()
        gram = None if self._past else self._gram
        model = Quadratic(curvature, self._product, gram, aim.penalty, aim.goal)
        model.couple(self.problem.full)
        w = self.theta[:-1]
        if w[~model.usable].any():  # constant columns get 0
            idle = w * ~model.usable
            self.theta = self.theta + np.append(-idle, dot(curvature.mean, idle))
        if finish is None:
            finish = 10 * aim.goal if aim.final else 0.0
        pull = curvature.mean * gradient[-1] - gradient[:-1]
        move, self._pull = model.solve(self.theta[:-1], pull, finish)
        level = -gradient[-1] / curvature.total
        self._move = np.append(move, level - dot(curvature.mean, move))
        self._stiffness, self._slope = model.stiffness, gradient[-1] * level - dot(pull, move)
        self._past_line = (0.0, 0.0)
        if self._past:
            slope = dot(self._past.gradient_at(self.theta), self._move)
            self._past_line = slope, dot(self._past.curvature.times(self._move), self._move)
        self.passes += 1
        sums, sizes = self.problem.blocks.update(_aim, self._move, t, aim.delta, aim.guess)
        return as_probe(sums, t, sizes)

    def _size(self, theta: Array) -> float:
        """Of the terms of `X @ theta`, before they cancel."""
        w = theta[:-1]
        return dot(w * diagonal_of(self._curvature.scatter), w) ** 0.5

    def _rise(self, aim: Aim, probe: Probe) -> float:
        (slope, bend), t = self._past_line, probe.t
        penalty = aim.penalty.rise(self.theta[:-1], t * self._move[:-1])
        return probe.rise + penalty + t * (slope + t * bend / 2)

    def _bound(self, aim: Aim, probe: Probe) -> float:
        w = self.theta[:-1] + probe.t * self._move[:-1]
        past = (1 - probe.t) ** 2 * self._past_line[1] / 2
        blur = (ROUNDING / 4 * self._size(self.theta)) ** 2 / 2  # of residuals, by huge terms
        return probe.gap + past + blur + aim.penalty.gap(w, self._pull, self._stiffness)

    def _search(self, aim: Aim, probe: Probe) -> Probe:
        """Find a length at which the objective has fallen and its slope has mostly gone."""
        penalty, w, move = aim.penalty, self.theta[:-1], self._move[:-1]
        first = self._slope - penalty.slope(w, -move)
        bend = self._past_line[1] + (penalty.l2 * dot(move, move) if penalty.l2 else 0.0)
        low, high = 0.0, np.inf
        if first >= 0 or self._bound(aim, probe) <= aim.goal:
            return probe
        longest = np.inf
        if not penalty.smooth:  # no coefficient may cross zero
            longest = 0.999 * np.min(-w[w * move < 0] / move[w * move < 0], initial=np.inf)
        for _ in range(60):
            t = probe.t
            slope = probe.slope + penalty.slope(w + t * move, move)
            slope += self._past_line[0] + t * self._past_line[1]
            if self._rise(aim, probe) <= 0 and (
                abs(slope) <= -0.3 * first
                or (t == 1 and not penalty.smooth and 0 <= slope <= -first)
                or high - low <= 0.05 * low
            ):
                return probe
            low, high = (t, high) if slope < 0 else (low, t)
            t = t - slope / (probe.bend + bend) if probe.bend + bend > 0 else np.inf
            if high == np.inf:
                t = min(max(t, 1.2 * low), 8 * low, longest)
                if t <= low:
                    break
            elif not low + 0.1 * (high - low) < t < high - 0.1 * (high - low):
                t = (low * high) ** 0.5 if low else high / 4
            probe = self.problem.probe(t, aim.delta, aim.guess)
        return self.problem.probe(low, aim.delta, aim.guess)
