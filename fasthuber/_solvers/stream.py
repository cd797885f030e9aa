"""Learning from chunks, with a state that doesn't grow.

Each chunk is fitted by Newton's method, together with a quadratic that stands for the earlier
rows, and is then added to that quadratic. Its curvature is their Gram matrix, or only the diagonal
where there are many columns. The threshold follows a histogram of their residuals.

A row joins as an inlier or as an outlier, and stays one. That is sound while the fit moves by less
than the threshold. Past that, the earlier rows are discounted, as Huber's loss would discount them.

A diagonal overstates the curvature of correlated columns, and early chunks of wide data overfit.
So there the diagonal counts half, which doubles the steps; later residuals count for more; and no
rows are discounted, since a diagonal can't tell how far their residuals have moved.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block, LocalBlocks
from .._kernels.jit import Array
from .curvature import Curvature, Past, moments
from .fit import Fit
from .memory import GRAM_COLUMNS, Memory, binned
from .newton import Newton
from .penalty import Penalty, dot
from .problem import FLOOR, Probe, Problem, State
from .solver import Aim, Settings
from .threshold import MedianThreshold, Threshold


class _RunningThreshold(MedianThreshold):
    sizes: tuple[Array, Array]

    @property
    def guess(self) -> float | None:
        return None

    def _rule(self, problem: Problem, probe: Probe, rtol: float) -> float:
        return self.epsilon * problem.scale(probe, rtol, self.sizes)


def _summarise(block: Block, state: State, delta: float, doubt: float, *how: Any) -> Any:
    s, size = state.s, np.maximum(np.abs(state.r), delta)
    forces = s * np.clip(state.r, -delta, delta)
    bend = s * np.where(size > delta, doubt * delta / size, 1.0)
    gradient = np.append(block.X.pull_back(forces), forces.sum())
    return gradient, moments(block.X, how[0], bend, how[1]), [np.abs(state.r)], [s]


class Update(NamedTuple):
    memory: Memory
    delta: float
    scale: float  # 0 at the threshold's floor
    floor: float
    inexact: bool  # at the floor, though some rows miss
    steps: int


def learn(
    blocks: LocalBlocks,
    fit_intercept: bool,
    before: Memory | None,
    threshold: Threshold,
    penalty: Penalty,
) -> Update:
    """Take in a chunk, of which some row has weight."""
    chunk = _Chunk(Problem(blocks, fit_intercept), before)
    theta, delta, steps = chunk.fit(threshold, penalty)
    trust = chunk.trust(theta, delta)
    if before and trust < 0.9:
        blocks, before = LocalBlocks(blocks.data, blocks.pool), before.faded(trust * (trust > 0.1))
        chunk = _Chunk(Problem(blocks, fit_intercept), before)
        theta, delta, steps = chunk.fit(threshold, penalty)
    problem, inexact = chunk.problem, False
    probe = problem.move_to(theta, delta, None)
    scale, memory = problem.scale(probe, 1e-3, chunk.sizes), chunk.remember(theta, delta)
    if isinstance(threshold, MedianThreshold):
        delta = problem.floored(threshold.epsilon * scale, theta)
        scale *= delta == threshold.epsilon * scale
        inexact = not (scale or chunk.young or problem.fits_exactly(probe, theta))
    return Update(memory, delta, scale, problem.floored(0.0, theta), inexact, steps)


class _Chunk:
    def __init__(self, problem: Problem, before: Memory | None) -> None:
        assert isinstance(problem.blocks, LocalBlocks)
        X, y, weights = self.data = problem.blocks.data
        live = np.ones(X.n) if weights is None else np.sign(weights)
        self.problem, self.full = problem, problem.d <= GRAM_COLUMNS
        self.before = before if before and before.weight > 1e-30 * problem.weight else None
        self.rows = float(live.sum()) + (self.before.rows if self.before else 0.0)
        self.few = live.sum() <= 2 * problem.d + 2  # too few for their residuals to set a threshold
        self.young = self.rows <= 20 * (problem.d + 1)
        self.seen = self.latest = np.empty(0)
        if not self.full:
            self.seen = X.presence(live) + (before.seen if before else 0.0)
        elif self.young:
            latest = np.append(before.latest if before else [], y[live > 0])
            self.latest = latest[:: max(len(latest) // 15, 1)][-15:].copy()
        self.share, self.boost, self.sizes = 0.0, 1.0, (np.empty(0), np.empty(0))
        if self.before:
            problem.weight += self.before.weight
            self.share = self.before.weight / problem.weight
            self.boost += 0.0 if self.full else self.share + self.share**2
            kept = self.share if self.full else self.share**3 / self.boost
            self.sizes = self.before.sizes[0], self.before.sizes[1] * kept
        self.curvature, self.past = self._past(live)

    def _past(self, live: Array) -> tuple[Curvature, Past]:
        """The earlier rows' share of the curvature, and the model to fit this chunk with."""
        zeros = np.zeros(self.problem.d)
        theta, gradient, curvature = (
            self.before.past
            if self.before
            else (np.append(zeros, self.problem.level), 0.0, Curvature(0.0, zeros, zeros))
        )
        if self.full and curvature.scatter.ndim == 1:
            curvature = replace(curvature, scatter=np.diag(curvature.scatter))
        curvature *= self.share
        scatter = curvature.scatter
        if self.full:  # a ridge, or rounding in the gradient would drive a flat direction for ever
            scatter = scatter + np.diag(1e-12 * np.diagonal(scatter))
        else:
            scatter = scatter / 2 + self._damping(live, scatter > 0)
        gradient = gradient * np.full_like(theta, self.share)
        return curvature, Past(theta, gradient, replace(curvature, scatter=scatter))

    def _damping(self, live: Array, known: Array) -> Array:
        """One more row for each column, which holds it still, or new ones would fit any residual.

        A column seen only a few times may yet turn out to be as large as most.
        """
        problem, X = self.problem, self.data.X
        squares = moments(X, problem.centre, live, False)[2] / np.maximum(X.presence(live), 1)
        usual = np.median(squares[squares > 0]) if squares.any() else 0.0
        doubtful = (self.seen < 64) & ((squares > 0) | known)
        squares = np.maximum(squares, doubtful * usual * 0.5 ** np.minimum(self.seen - 1, 64))
        return squares * (1 - self.share) / live.sum()

    def fit(self, threshold: Threshold, penalty: Penalty) -> tuple[Array, float, int]:
        """The optimum with the past, its threshold, and the steps that it took."""
        problem, tol = self.problem, 1e-7 if self.full else 1e-4
        if not self.before and isinstance(threshold, MedianThreshold):
            threshold = MedianThreshold(threshold.epsilon)
        if not self.before and self.full:
            outcome = Fit(problem, threshold, Settings("newton", tol=tol, max_iter=50)).run(penalty)
            return outcome.theta, outcome.delta, outcome.n_iter
        if self.before:  # the whole chunk may be gross outliers
            problem.most = threshold.delta / (FLOOR if threshold.at_floor else 1e-4)
        w, b = self.past.theta[:-1], self.past.theta[-1] * problem.fit_intercept
        theta = np.append(np.maximum(w, 0.0) if penalty.positive else w, b)
        if isinstance(threshold, MedianThreshold):
            running = _RunningThreshold(threshold.epsilon, threshold.delta)
            running.sizes = self.sizes
            running.begin(problem, theta)
            running.look(problem, problem.move_to(theta, running.delta, None), theta, 0.01)
            running.adopt()
            ceiling = self._ceiling()
            moving = self.full and not self.few and running.delta < ceiling
            threshold = (
                running if moving or not self.before else Threshold(min(running.delta, ceiling))
            )
        problem.move_to(theta, threshold.delta, None)
        newton = Newton(problem, theta, threshold.delta, self.full, self.past)
        while True:
            size = max(tol**0.5 * threshold.delta, 10 * problem.rounding(newton.theta))
            goal = max(1 - self.share, 1e-9) * size**2
            progress = newton.step(Aim(threshold.delta, penalty, goal, False, None))
            threshold.look(problem, progress.probe, newton.theta, 0.005)
            settled = threshold.mismatch <= 0.02
            if (settled and progress.estimate <= goal) or newton.iterations == 50:
                return newton.theta, threshold.delta, newton.iterations
            if not settled:
                threshold.move(progress.estimate)

    def _ceiling(self) -> float:
        """An outlier among the first rows spoils all residuals, but not the targets' own spread."""
        if len(self.latest) < 5:
            return np.inf
        level = np.median(self.latest) * self.problem.fit_intercept
        return 6 * float(np.median(np.abs(self.latest - level))) or np.inf

    def _drift(self, theta: Array) -> tuple[float, Array]:
        if not self.before:
            return 0.0, np.zeros_like(theta)
        move, slope = theta - self.past.theta, self.share * self.before.drift_gradient
        bend = self.curvature.times(move)
        return max(self.share * self.before.drift + dot(move, 2 * slope + bend), 0.0), slope + bend

    def trust(self, theta: Array, delta: float) -> float:
        """Below 1 where the earlier rows' residuals have typically moved by more than `delta`."""
        drift = self._drift(theta)[0]
        allowed = max(delta, 1e3 * self.problem.rounding(theta)) ** 2
        return allowed * self.curvature.total / drift if drift > 0 and self.full else 1.0

    def remember(self, theta: Array, delta: float) -> Memory:
        """The memory with this chunk in it. The problem's residuals must be those of `theta`."""
        problem, d = self.problem, self.problem.d
        # While the fit may still move far, outliers keep the curvature of a bound on their loss.
        doubt = min(1.0, 20 * (d + 1) / self.rows)
        gradient, sums, sizes, weights = problem.blocks.sum(
            _summarise, delta, doubt, problem.centre, self.full
        )
        sizes, weights = np.concatenate(sizes), np.concatenate(weights)
        inexact = sizes > 16 * problem.floored(0.0, theta)
        if self.before and self.full and self.few and self.young:
            # The fit bends to these few rows. For least squares, this mean undoes that exactly.
            X, y, _ = self.data
            sizes = np.sqrt(sizes * np.abs(X.dot(self.past.theta[:-1], self.past.theta[-1]) - y))
        if self.rows < 2 * d + 20:  # so few rows can be fitted exactly, which says nothing
            weights *= inexact
        curvature = Curvature.of(sums, problem.centre)
        gradient, curvature = gradient + self.past.gradient_at(theta), curvature + self.curvature
        weights = np.append(self.sizes[1], weights) * self.boost
        sizes = binned(np.append(self.sizes[0], sizes), weights)
        past = Past(theta, gradient, curvature)
        return Memory(
            problem.weight, self.rows, past, *self._drift(theta), sizes, self.seen, self.latest
        )
