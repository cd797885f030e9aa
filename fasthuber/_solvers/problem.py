"""The data as solvers see it: blocks that hold residuals, and facts about the targets."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Block, Blocks
from .._data.median import Histogram, median
from .._kernels import residuals
from .._kernels.jit import Array
from .._kernels.residuals import State
from .penalty import dot

MAD_TO_SD = 0.6744897501960817
ROUNDING = 4 * float(np.finfo(np.float64).eps)
FLOOR = 1e-8  # the least threshold, as a share of the targets' spread
_FEW = 31  # rows that a block's centre is taken from


class Probe(NamedTuple):
    """Weighted means over the rows, at the residuals `r + t * q`."""

    rise: float  # of the loss, since t = 0
    slope: float  # its derivatives in t
    bend: float
    travel: float  # |q|
    loss: float
    squares: float  # ψ²
    beyond: float  # the share of rows beyond the threshold
    gap: float  # the rows' part of the duality gap
    t: float
    sizes: Histogram | None  # of |r + t * q|


@dataclass
class _Survey:
    weight: float
    low: float
    high: float
    centre: Array  # typical values; NaN for a sparse column that some row leaves out

    def __add__(self, other: "_Survey") -> "_Survey":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return _Survey(self.weight + other.weight, low, high, np.maximum(self.centre, other.centre))


def block_weights(block: Block, total: float = 1.0) -> Array:
    return np.full(block.X.n, 1 / total) if block.weights is None else block.weights / total


def _survey(block: Block, _: Any) -> _Survey | None:
    X, y, weights = block[:3]
    live = np.arange(X.n) if weights is None else np.flatnonzero(weights > 0)
    if not len(live):
        return None
    few = X.take(live[:: len(live) // _FEW + 1])
    count = few.shape[0]
    if X.sparse:
        columns, times = np.unique(few.indices, return_counts=True)
        columns = columns[times == count]
        if len(columns):
            columns = columns[X.presence(np.sign(block_weights(block)))[columns] == len(live)]
        centre = np.full(X.d, np.nan)
        if len(columns):
            centre[columns] = np.sort(few[:, columns].toarray(), axis=0)[count // 2]
    else:
        centre = np.sort(few, axis=0)[count // 2].astype(np.float64)
    y = y if weights is None else y[live]
    return _Survey(X.n if weights is None else float(weights.sum()), y.min(), y.max(), centre)


def _bin_targets(
    block: Block, _: Any, total: float, level: float | None, *window: float
) -> Histogram:
    weights = block_weights(block, total)
    if level is None:
        return Histogram(block.y, weights, *window)
    return Histogram(np.abs(block.y - level), weights * (block.y != level), *window)


def _bin_sizes(_: Any, state: State, t: float, *window: float) -> Histogram:
    return Histogram(np.abs(state.r + t * state.q if t else state.r), state.s, *window)


def probe_block(_: Any, state: State, t: float, delta: float, guess: float | None) -> Any:
    sums, sizes = np.empty(9), np.empty(len(state.r))
    residuals.probe(state, t, delta, sizes, sums)
    return sums, Histogram(sizes, state.s, guess / 1.35, guess * 1.35) if guess else None


def _move_to(
    block: Block, state: State | None, total: float, theta: Array, duals: Any, *probe: Any
) -> tuple[Any, State]:
    X, w, delta = block.X, theta[:-1], probe[0]
    r = X.dot(w, theta[-1]) if w.any() else np.full(X.n, theta[-1])
    r -= block.y
    zeros = np.zeros(X.n)
    if isinstance(duals, np.ndarray):
        nu = np.clip(duals[block.part], -delta, delta)
    else:
        nu = np.clip(r, -delta, delta) if duals else zeros
    s, h = (state.s, state.h) if state else (block_weights(block, total), zeros)
    state = State(s, r, zeros, nu, h)
    return probe_block(block, state, 0.0, *probe), state


def _count_misses(block: Block, state: State, t: float, level: float, margin: float) -> int:
    missed = np.abs(state.r + t * state.q) > margin + 1e-6 * np.abs(block.y - level)
    return int(np.count_nonzero(missed & (state.s > 0)))


class Problem:
    most = np.inf  # the most that the size of these targets counts for in the threshold's floor

    def __init__(self, blocks: Blocks, fit_intercept: bool) -> None:
        self.blocks, self.fit_intercept, self.d = blocks, fit_intercept, blocks.d
        survey = blocks.sum(_survey)
        if survey is None:
            raise ValueError("sample_weight is zero in every row")
        self.weight, self._low, self._high = survey.weight, float(survey.low), float(survey.high)
        if 0 < self._high - self._low < 1e-100:
            raise ValueError("y varies by less than 1e-100: rescale it")
        self.full = ~np.isnan(survey.centre)  # columns that can be centred row by row
        self.centre = np.where(self.full, survey.centre, 0.0)
        self._off_centre = np.flatnonzero(self.centre)
        self._centre_sizes = np.abs(self.centre[self._off_centre])

    def _target_median(self, level: float | None, low: float, high: float, rtol: float) -> float:
        def zoom(*window: float) -> Histogram:
            return self.blocks.sum(_bin_targets, self.weight, level, *window)

        return median(zoom(low, high), zoom, rtol)

    @cached_property
    def level(self) -> float:
        """The median target."""
        return self._target_median(None, self._low, self._high, 0.0)

    @cached_property
    def spread(self) -> float:
        """The median of the nonzero `|y − level|`, to 1%."""
        reach = self._high - self._low
        return self._target_median(self.level, reach / 4000, reach, 0.01)

    def rounding(self, theta: Array) -> float:
        """The rounding error of a typical residual."""
        size = abs(theta[-1]) + dot(np.abs(theta[self._off_centre]), self._centre_sizes)
        return max(ROUNDING * float(max(size, min(max(self._low, -self._high), self.most))), 1e-140)

    def floored(self, delta: float, theta: Array) -> float:
        """`delta`, or the least threshold where that is higher."""
        if delta < FLOOR * min(self._high - self._low, self.most):  # spares most fits `spread`
            delta = max(delta, FLOOR * min(self.spread, self.most))
        return max(delta, self.rounding(theta))

    def move_to(self, theta: Array, delta: float, guess: float | None, duals: Any = True) -> Probe:
        """Compute the residuals afresh. `duals` are an array, or true for ψ and false for 0."""
        sums, sizes = self.blocks.update(_move_to, self.weight, theta, duals, delta, guess)
        return as_probe(sums, 0.0, sizes)

    def probe(self, t: float, delta: float, guess: float | None) -> Probe:
        """`guess` asks for a histogram of the residuals' sizes, fine around that value."""
        sums, sizes = self.blocks.sum(probe_block, t, delta, guess)
        return as_probe(sums, t, sizes)

    def scale(self, probe: Probe, rtol: float, more: tuple[Array, Array] | None = None) -> float:
        """The median absolute residual at the latest probe, over 0.67449.

        `more` are the sizes and the weights of other residuals to count.
        """

        def zoom(*window: float) -> Histogram:
            own = self.blocks.sum(_bin_sizes, probe.t, *window)
            return own + Histogram(*more, *window) if more else own

        size = probe.squares**0.5
        first = zoom(size / 64, size * 2) if more or not probe.sizes else probe.sizes
        return median(first, zoom, rtol) / MAD_TO_SD

    def fits_exactly(self, probe: Probe, theta: Array) -> bool:
        """Whether every residual could be rounding, even float32's."""
        margin = 1e-6 * self.spread + 16 * self.rounding(theta)
        return not self.blocks.sum(_count_misses, probe.t, self.level, margin)


def as_probe(sums: Array, t: float, sizes: Histogram | None) -> Probe:
    """A dual value beyond its bound costs as much as its residual may yet grow. That is taken to
    be `delta` where most rows are inliers, and far more where few are.
    """
    *first, beyond, gap, overstep = sums.tolist()
    return Probe._make((*first, beyond, gap + overstep / max(1 - beyond, 1e-3) ** 2, t, sizes))
