"""Learning from chunks, with a state that doesn't grow.

Each chunk is fitted by Newton's method, together with a quadratic that stands for the earlier
rows, and is then added to that quadratic. Its curvature is their Gram matrix, or only the diagonal
where there are many columns. The threshold follows a histogram of their residuals.

A row joins as an inlier or as an outlier, and stays one. That is sound while the fit moves by less
than the threshold. Past that, the earlier rows are discounted, as Huber's loss would discount them.

A diagonal overstates the curvature of correlated columns, and early chunks of wide data overfit.
So there the diagonal counts half, which doubles the steps, and later residuals count for more.
"""

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block, LocalBlocks
from .._kernels.jit import Array
from .curvature import Curvature, Past, diagonal_of, moments
from .fit import Fit
from .newton import Newton
from .penalty import Penalty, dot
from .problem import Probe, Problem, State
from .solver import Aim, Settings
from .threshold import MedianThreshold, Threshold

GRAM_COLUMNS = 1024
_BIN_SHIFT = 45  # bits of a residual to drop: 128 bins for each doubling
_PRIOR = np.array([NormalDist().inv_cdf(0.5 + (k + 0.5) / 62) for k in range(31)])


@dataclass(frozen=True)
class Memory:
    """What is left of the rows so far. The loss and `sizes` are weighted means over them."""

    weight: float
    rows: float
    past: Past
    drift: float  # the curvature-weighted square of how far their residuals have since moved
    drift_gradient: Array  # half of its gradient
    sizes: tuple[Array, Array]  # absolute residuals, rounded to bins, and their weights

    @classmethod
    def of_fit(cls, problem: Problem, past: Past, scale: float) -> "Memory":
        """The fit's scale counts for as much as a few new rows, so that one can't set it."""
        total, mean, scatter = past.curvature.total, past.curvature.mean, past.curvature.scatter
        if problem.d > GRAM_COLUMNS:
            past = past._replace(curvature=Curvature(total, mean, diagonal_of(scatter).copy()))
        n = problem.blocks.n
        sizes = _PRIOR * scale, np.full(len(_PRIOR), 1 / max(n, len(_PRIOR)))
        return cls(problem.weight, float(n), past, 0.0, np.zeros(problem.d + 1), sizes)

    def faded(self, factor: float) -> "Memory":
        return replace(self, weight=self.weight * factor, rows=self.rows * factor)

    def to_state(self) -> dict[str, Any]:
        """Built-in and NumPy values: part of the pickle format."""
        theta, gradient, curvature = self.past
        return {**vars(self), "past": {"theta": theta, "gradient": gradient, **vars(curvature)}}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Memory":
        past = state["past"]
        curvature = Curvature(past["total"], past["mean"], past["scatter"])
        return cls(**{**state, "past": Past(past["theta"], past["gradient"], curvature)})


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


def _binned(sizes: Array, weights: Array) -> tuple[Array, Array]:
    keep = weights > 1e-30
    bins, places = np.unique(sizes[keep].view(np.int64) >> _BIN_SHIFT, return_inverse=True)
    middles = (bins << _BIN_SHIFT) + (bins > 0) * (1 << _BIN_SHIFT - 1)
    return middles.view(np.float64), np.bincount(places, weights[keep]).astype(np.float64)


class Update(NamedTuple):
    memory: Memory
    delta: float
    scale: float  # 0 at the threshold's floor
    floor: float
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
    memory, scale = chunk.remember(theta, delta)
    if isinstance(threshold, MedianThreshold):
        delta = chunk.problem.floored(threshold.epsilon * scale, theta)
        scale *= delta == threshold.epsilon * scale
    return Update(memory, delta, scale, chunk.problem.floored(0.0, theta), steps)


class _Chunk:
    def __init__(self, problem: Problem, before: Memory | None) -> None:
        assert isinstance(problem.blocks, LocalBlocks)
        X, _, weights = self.data = problem.blocks.data
        rows = X.n if weights is None else np.count_nonzero(weights)
        self.problem, self.full = problem, problem.d <= GRAM_COLUMNS
        self.before = before if before and before.weight > 1e-30 * problem.weight else None
        self.rows, self.share, self.boost = float(rows), 0.0, 1.0
        self.few = rows <= 2 * problem.d + 2  # too few for their own residuals to set a threshold
        self.sizes = np.empty(0), np.empty(0)
        if not self.before:
            return
        problem.weight += self.before.weight
        self.rows += self.before.rows
        self.share = share = self.before.weight / problem.weight
        theta, gradient, curvature = self.before.past
        if self.full and curvature.scatter.ndim == 1:
            curvature = replace(curvature, scatter=np.diag(curvature.scatter))
        self.curvature = curvature = curvature * share
        sizes, weights = self.before.sizes
        if self.full:  # or rounding in the gradient would drive a flat direction without end
            ridge = np.diag(1e-12 * np.diagonal(curvature.scatter))
            curvature = replace(curvature, scatter=curvature.scatter + ridge)
        else:
            curvature = replace(curvature, scatter=curvature.scatter / 2)
            self.boost = 1 + share + share**2  # the past keeps share³ of the histogram
            weights = weights * share**2 / self.boost
        self.past, self.sizes = Past(theta, gradient * share, curvature), (sizes, weights * share)

    def fit(self, threshold: Threshold, penalty: Penalty) -> tuple[Array, float, int]:
        """The optimum with the past, its threshold, and the steps that it took."""
        problem, tol = self.problem, 1e-7 if self.full else 1e-4
        if not self.before:
            if isinstance(threshold, MedianThreshold):
                threshold = MedianThreshold(threshold.epsilon)
            outcome = Fit(problem, threshold, Settings("newton", tol=tol, max_iter=50)).run(penalty)
            return outcome.theta, outcome.delta, outcome.n_iter
        w, b = self.past.theta[:-1], self.past.theta[-1] * problem.fit_intercept
        theta = np.append(np.maximum(w, 0.0) if penalty.positive else w, b)
        if isinstance(threshold, MedianThreshold):
            running = _RunningThreshold(threshold.epsilon, threshold.delta)
            running.sizes = self.sizes
            running.begin(problem, theta)
            running.look(problem, problem.move_to(theta, running.delta, None), theta, 0.01)
            running.adopt()
            threshold = running if self.full and not self.few else Threshold(running.delta)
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
        return allowed * self.curvature.total / drift if drift > 0 else 1.0

    def remember(self, theta: Array, delta: float) -> tuple[Memory, float]:
        """The memory with this chunk in it, and the scale of all residuals so far."""
        problem, d = self.problem, self.problem.d
        scale = problem.scale(problem.move_to(theta, delta, None), 1e-3, self.sizes)
        # While the fit may still move far, outliers keep the curvature of a bound on their loss.
        doubt = min(1.0, 20 * (d + 1) / self.rows)
        gradient, sums, sizes, weights = problem.blocks.sum(
            _summarise, delta, doubt, problem.centre, self.full
        )
        sizes, weights = np.concatenate(sizes), np.concatenate(weights)
        inexact = sizes > 16 * problem.floored(0.0, theta)
        if self.before and self.full and self.few and doubt == 1:
            # The fit bends to these few rows. For least squares, this mean undoes that exactly.
            X, y, _ = self.data
            sizes = np.sqrt(sizes * np.abs(X.dot(self.past.theta[:-1], self.past.theta[-1]) - y))
        if self.rows < 2 * d + 20:  # so few rows can be fitted exactly, which says nothing
            weights *= inexact
        curvature = Curvature.of(sums, problem.centre)
        if self.before:
            gradient, curvature = (
                gradient + self.past.gradient_at(theta),
                curvature + self.curvature,
            )
        weights = np.append(self.sizes[1], weights) * self.boost
        sizes = _binned(np.append(self.sizes[0], sizes), weights)
        past = Past(theta, gradient, curvature)
        return Memory(problem.weight, self.rows, past, *self._drift(theta), sizes), scale
