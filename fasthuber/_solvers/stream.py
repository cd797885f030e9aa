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

from .._data.blocks import Block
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
    steps: int


def learn(
    problem: Problem, rows: int, before: Memory | None, threshold: Threshold, penalty: Penalty
) -> Update:
    """Take in a chunk with `rows` rows of positive weight."""
    chunk = _Chunk(problem, rows, before)
    theta, delta, steps = chunk.fit(threshold, penalty)
    memory, scale = chunk.remember(theta, delta)
    if isinstance(threshold, MedianThreshold):
        delta = problem.floored(threshold.epsilon * scale, theta)
        scale *= delta == threshold.epsilon * scale
    return Update(memory, delta, scale, steps)


class _Chunk:
    def __init__(self, problem: Problem, rows: int, before: Memory | None) -> None:
        self.problem, self.full = problem, problem.d <= GRAM_COLUMNS
        self.before = before if before and before.weight > 1e-30 * problem.weight else None
        self.rows, self.share, self.boost = float(rows), 0.0, 1.0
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
        if not self.full:
            curvature = replace(curvature, scatter=curvature.scatter / 2)
            self.boost = 1 + share + share**2  # the past keeps share³ of the histogram
            weights = weights * share**2 / self.boost
        self.past, self.sizes = Past(theta, gradient * share, curvature), (sizes, weights * share)

    def fit(self, threshold: Threshold, penalty: Penalty) -> tuple[Array, float, int]:
        """The optimum with the past, its threshold, and the steps that it took."""
        problem, tol = self.problem, 1e-7 if self.full else 1e-4
        if not self.before:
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
            threshold = running if self.full else Threshold(running.delta)
        problem.move_to(theta, threshold.delta, None)
        newton = Newton(problem, theta, threshold.delta, self.full, self.past)
        while True:
            size = max(threshold.delta, 1e3 * problem.rounding(theta))
            goal = tol * max(1 - self.share, 1e-9) * size**2
            progress = newton.step(Aim(threshold.delta, penalty, goal, False, None))
            threshold.look(problem, progress.probe, newton.theta, 0.005)
            settled = threshold.mismatch <= 0.02
            if (settled and progress.estimate <= goal) or newton.iterations == 50:
                return newton.theta, threshold.delta, newton.iterations
            if not settled:
                threshold.move(progress.estimate)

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
        if self.rows < 2 * d + 20:  # so few rows can be fitted exactly, which says nothing
            weights *= sizes > 16 * problem.floored(0.0, theta)
        curvature, drift, slope = Curvature.of(sums, problem.centre), 0.0, np.zeros(d + 1)
        if self.before:
            move, slope = theta - self.past.theta, self.share * self.before.drift_gradient
            bend = self.curvature.times(move)
            drift = max(self.share * self.before.drift + dot(move, 2 * slope + bend), 0.0)
            gradient, slope = gradient + self.past.gradient_at(theta), slope + bend
            curvature += self.curvature
        weights = np.append(self.sizes[1], weights) * self.boost
        sizes = _binned(np.append(self.sizes[0], sizes), weights)
        past, moved = Past(theta, gradient, curvature), (drift / curvature.total) ** 0.5
        memory = Memory(problem.weight, self.rows, past, drift, slope, sizes)
        return memory.faded(delta / moved) if moved > delta else memory, scale
